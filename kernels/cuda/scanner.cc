#include "kernels/cuda/scanner.h"

#include <algorithm>

#include "common/status.h"

namespace thresher::gpu {

absl::Status Scanner::Begin(const ScanRule& rule, uint64_t tie_end) {
  rule_ = rule;
  cut_ = {rule.threshold, tie_end};
  scanned_.clear();
  num_tiles_ = size_ = 0;
  THRESHER_RETURN_IF_ERROR(device_.Begin(Stream::Account::kWork));
  Workspace& workspace = device_.workspace();
  counters_ = workspace.Output<ScanCounters>(1);
  finds_ = workspace.Output<TileFinds>(device_.room().tiles);
  // The finds of tiles that are not searched come down with the others, so they are cleared too.
  const size_t cleared_bytes = workspace.used_bytes();
  offsets_ = workspace.Output<uint16_t>(device_.room().slots);
  magnitudes_ = workspace.Output<float>(device_.room().slots);
  size_bytes_ = workspace.used_bytes();
  return device_.stream().Zero(counters_.device, cleared_bytes);
}

absl::Status Scanner::Scan(const Gradient& part) {
  scaling_ = part.scaling;
  std::vector<Piece> pieces;
  std::ranges::remove_copy_if(part.pieces, std::back_inserter(pieces), &Piece::idle);
  THRESHER_ASSIGN_OR_RETURN(const DeviceGradient gradient,
                            device_.Describe(Device::kScanned, scanned_.size(),
                                             EntriesFor(pieces, num_tiles_), scaling_));
  for (const Piece& piece : pieces) {
    scanned_.push_back({piece, num_tiles_});
    num_tiles_ += CountTiles(piece.range);
  }
  const DeviceScan scan = {.begin = SearchedValues().begin,
                           .end = SearchedValues().end,
                           .cut = cut_,
                           .draws = rule_.draw_key.has_value(),
                           .draw_key = rule_.draw_key.value_or(0),
                           .counters = counters_.device,
                           .finds = finds_.device,
                           .num_slots = std::min(rule_.capacity, device_.room().slots),
                           .offsets = offsets_.device,
                           .magnitudes = magnitudes_.device};
  return device_.Launch("launching the scan",
                        [&](cudaStream_t stream) { return LaunchScan(stream, gradient, scan); });
}

absl::StatusOr<ScanResult> Scanner::Finish() {
  THRESHER_RETURN_IF_ERROR(device_.Fetch(counters_, 1));
  const ScanResult result = {counters_.host[0].non_finite == 0, counters_.host[0].count};
  size_ = result.finite && result.count <= rule_.capacity ? result.count : 0;
  cut_ = {};  // The scan has applied it.
  std::ranges::sort(scanned_, {}, [](const Scanned& part) { return part.piece.range.begin; });
  return result;
}

absl::StatusOr<ScanResult> Scanner::ScanRange(const Gradient& gradient, const ScanRule& rule,
                                              uint64_t tie_end) {
  THRESHER_RETURN_IF_ERROR(Begin(rule, tie_end));
  std::vector<Piece> parts;
  gradient.ForEachPart(SearchedValues(), [&](const Piece& part) { parts.push_back(part); });
  THRESHER_RETURN_IF_ERROR(Scan({parts, gradient.scaling}));
  return Finish();
}

void Scanner::Narrow(Cut cut, uint64_t size) {
  cut_ = cut;
  size_ = size;
}

absl::StatusOr<DeviceCandidates> Scanner::OnDevice() {
  std::vector<DevicePiece> entries;
  Range searched = {UINT64_MAX, 0};
  uint64_t tiles = 0;
  for (const auto& [piece, first_find] : scanned_) {
    entries.push_back({.begin = piece.range.begin,
                       .end = piece.range.end,
                       .first_block = tiles,
                       .data = nullptr,
                       .weights = nullptr,
                       .first_find = static_cast<uint32_t>(first_find),
                       .threshold = 0,
                       .boost = 1,
                       .shift = 0,
                       .dtype = {},
                       .weight_dtype = {},
                       .idle = false});
    if (const Range own = SearchedTiles(piece); !own.empty()) {
      searched = {std::min(searched.begin, tiles + own.begin), tiles + own.end};
    }
    tiles += CountTiles(piece.range);
  }
  THRESHER_ASSIGN_OR_RETURN(const DeviceGradient scanned,
                            device_.Describe(Device::kInOrder, 0, entries, scaling_));
  return DeviceCandidates{.scanned = scanned,
                          .first_tile = static_cast<uint32_t>(searched.begin),
                          .num_tiles = static_cast<uint32_t>(searched.size()),
                          .finds = finds_.device,
                          .offsets = offsets_.device,
                          .magnitudes = magnitudes_.device,
                          .num_slots = static_cast<uint32_t>(counters_.host[0].count),
                          .cut = cut_};
}

absl::StatusOr<Candidates> Scanner::Take() {
  return in_slots() ? TakeFromSlots() : TakeByWindows();
}

Range Scanner::SearchedValues() const {
  return {rule_.range.begin << device_.grain_bits(), rule_.range.end << device_.grain_bits()};
}

Range Scanner::SearchedTiles(const Piece& piece) const {
  const Range part = Intersect(piece.range, SearchedValues());
  if (part.empty()) return {};
  const uint64_t first = part.begin / kTileSize - piece.range.begin / kTileSize;
  return {first, first + CountTiles(part)};
}

absl::StatusOr<Candidates> Scanner::TakeFromSlots() {
  Candidates candidates;
  if (std::exchange(size_, 0) == 0) return candidates;
  const uint64_t count = counters_.host[0].count;
  THRESHER_RETURN_IF_ERROR(Workspace::Download(device_.stream(), finds_, num_tiles_));
  THRESHER_RETURN_IF_ERROR(Workspace::Download(device_.stream(), offsets_, count));
  THRESHER_RETURN_IF_ERROR(device_.Fetch(magnitudes_, count));
  for (const auto& [piece, first_find] : scanned_) {
    const Range tiles = SearchedTiles(piece);
    for (uint64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const uint64_t base = (piece.range.begin / kTileSize + tile) * kTileSize;
      const TileFinds finds = finds_.host[first_find + tile];
      for (uint32_t slot = finds.first_slot; slot < finds.first_slot + finds.count; ++slot) {
        const uint64_t grain = (base + offsets_.host[slot]) >> device_.grain_bits();
        if (cut_.Keeps(grain, magnitudes_.host[slot]))
          candidates.Add(grain, magnitudes_.host[slot]);
      }
    }
  }
  return candidates;
}

absl::StatusOr<Candidates> Scanner::TakeByWindows() {
  std::vector<Piece> pieces;
  for (const Scanned& part : scanned_) pieces.push_back(part.piece);
  const Range range = rule_.range;
  ScanRule rule = rule_;
  Candidates all;
  for (uint64_t begin = range.begin; begin < range.end; begin = rule.range.end) {
    rule.range = Intersect(range, {begin, begin + device_.room().slots});
    THRESHER_RETURN_IF_ERROR(ScanRange({pieces, scaling_}, rule).status());
    THRESHER_ASSIGN_OR_RETURN(Candidates some, TakeFromSlots());
    all.Add(std::move(some));
  }
  return all;
}

}  // namespace thresher::gpu
