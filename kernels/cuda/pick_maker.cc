#include "kernels/cuda/pick_maker.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "common/status.h"

namespace thresher::gpu {
namespace {

// Lays the lists out one after another, each from a whole word. Returns the number of words.
uint64_t LayOut(std::span<const ListShape> shapes, std::vector<DeviceList>& lists) {
  uint64_t words = 0;
  uint32_t first = 0;
  for (const ListShape& shape : shapes) {
    const EliasFanoLayout layout(shape.count, shape.range);
    const KeyFields keys = shape.keys.value_or(KeyFields());
    lists.push_back({.begin = shape.range.begin,
                     .low_place = 64 * words,
                     .high_place = 64 * words + 8 * layout.low_bytes,
                     .key_place = 64 * words + 8 * layout.size_bytes(),
                     .first = first,
                     .key_base = static_cast<uint16_t>(keys.base),
                     .low_bits = static_cast<uint8_t>(layout.low_bits),
                     .key_bits = static_cast<uint8_t>(keys.bits)});
    first += static_cast<uint32_t>(shape.count);
    words += (layout.size_bytes() + shape.key_bytes() + 7) / 8;
  }
  return words;
}

}  // namespace

absl::Status PickMaker::KeepLargest(uint64_t count) {
  if (count == 0) scanner_.Drop();
  if (count == scanner_.size()) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(const DeviceCandidates candidates, scanner_.OnDevice());
  THRESHER_ASSIGN_OR_RETURN(const Cut cut, FindCut(candidates, count));
  scanner_.Narrow(cut, count);
  return absl::OkStatus();
}

absl::Status PickMaker::TopUp(const Gradient& gradient, Range range, uint64_t count) {
  THRESHER_RETURN_IF_ERROR(Begin());
  THRESHER_ASSIGN_OR_RETURN(const DeviceGradient whole, device_.DescribeWhole(gradient));
  THRESHER_ASSIGN_OR_RETURN(const Cut cut,
                            FindCut(DeviceGrains{whole, range.begin, range.end}, count));
  return scanner_.ScanRange(gradient, {range, cut.magnitude, count}, cut.tie_end).status();
}

absl::StatusOr<CandidateSummary> PickMaker::Summarise() {
  THRESHER_ASSIGN_OR_RETURN(const DeviceCandidates candidates, scanner_.OnDevice());
  CandidateSummary summary = {scanner_.size(), scanner_.size()};
  THRESHER_ASSIGN_OR_RETURN(
      const Answers keys,
      RankBins(candidates, Histogram::kByKey, CandidateSummary::MagnitudeRanks(summary.count)));
  for (const RankQuery::Answer& key : keys.each) {
    summary.keys.push_back(static_cast<uint32_t>(key.item));
  }
  const auto rank_nonzero = [&] {
    return RankGrains(candidates, std::numeric_limits<float>::denorm_min(), kLargest<float>,
                      CandidateSummary::PositionRanks(summary.nonzero));
  };
  THRESHER_ASSIGN_OR_RETURN(Answers positions, rank_nonzero());
  if (positions.total < summary.count) {
    summary.nonzero = positions.total;
    THRESHER_ASSIGN_OR_RETURN(positions, rank_nonzero());
  }
  for (const RankQuery::Answer& position : positions.each) {
    summary.positions.push_back(position.item);
  }
  return summary;
}

absl::StatusOr<std::optional<std::vector<CodedList>>> PickMaker::Deal(const Dealing& dealing) {
  THRESHER_ASSIGN_OR_RETURN(const DeviceCandidates candidates, scanner_.OnDevice());
  KeyBounds bounds;
  if (dealing.key_shift) {
    THRESHER_ASSIGN_OR_RETURN(bounds, BoundsOf(candidates));
  }

  THRESHER_RETURN_IF_ERROR(Begin());
  Workspace& workspace = device_.workspace();
  const uint32_t shards = dealing.stripes.num_shards();
  const uint64_t segment_tiles = BlockSize(candidates.num_tiles, device_.room().places / shards);
  const uint64_t segments = BlockSize(candidates.num_tiles, segment_tiles);
  const DeviceDeal deal = {dealing.stripes, static_cast<uint32_t>(segment_tiles),
                           static_cast<uint32_t>(segments),
                           workspace.Output<uint32_t>(segments * shards).device};
  const Mirror<uint32_t> firsts = workspace.Output<uint32_t>(shards);
  THRESHER_RETURN_IF_ERROR(
      device_.stream().Zero(deal.places, segments * shards * sizeof(uint32_t)));
  THRESHER_RETURN_IF_ERROR(device_.Launch("dealing the picks", [&](cudaStream_t stream) {
    return LaunchCountDealt(stream, candidates, deal, device_.prefix_space(), firsts.device);
  }));
  THRESHER_RETURN_IF_ERROR(device_.Fetch(firsts, shards));

  std::vector<ListShape> shapes;
  for (uint32_t shard = 0; shard < shards; ++shard) {
    const uint64_t end = shard + 1 < shards ? firsts.host[shard + 1] : scanner_.size();
    shapes.push_back(dealing.ShapeAt(shard, end - firsts.host[shard], bounds));
  }
  std::vector<DeviceList> lists;
  const uint64_t words = LayOut(shapes, lists);
  if (!workspace.Fits(Workspace::Bytes<Counter>(words) + Workspace::Bytes<DeviceList>(shards))) {
    return std::nullopt;
  }
  const Mirror<Counter> code = workspace.Output<Counter>(words);
  const DeviceList* const staged = workspace.Stage<DeviceList>(lists);
  THRESHER_RETURN_IF_ERROR(device_.stream().Zero(code.device, code.host.size_bytes()));
  THRESHER_RETURN_IF_ERROR(device_.Launch("coding the picks", [&](cudaStream_t stream) {
    return LaunchCodeDealt(stream, candidates, deal, staged, dealing.key_shift.value_or(0),
                           code.device);
  }));
  THRESHER_RETURN_IF_ERROR(device_.Fetch(code, words));
  scanner_.Drop();

  const std::shared_ptr<uint8_t> bytes = AllocateBytes(code.host.size_bytes());
  std::memcpy(bytes.get(), code.host.data(), code.host.size_bytes());
  std::vector<CodedList> coded;
  coded.reserve(shapes.size());
  for (uint32_t shard = 0; const ListShape& shape : shapes) {
    coded.emplace_back(shape, Payload(bytes, {bytes.get() + lists[shard++].low_place / 8,
                                              shape.index_bytes() + shape.key_bytes()}));
  }
  return coded;
}

absl::Status PickMaker::Begin() {
  return device_.Begin(Stream::Account::kWork, scanner_.size_bytes());
}

absl::StatusOr<PickMaker::Answers> PickMaker::Ask(
    std::span<const uint64_t> ranks,
    absl::FunctionRef<cudaError_t(cudaStream_t, RankQuery)> launch) {
  Workspace& workspace = device_.workspace();
  // The last one's item is the total.
  const auto answers = workspace.Output<RankQuery::Answer>(ranks.size() + 1);
  const RankQuery query = {
      workspace.Stage<uint64_t>(ranks), static_cast<uint32_t>(ranks.size()), answers.device,
      reinterpret_cast<uint64_t*>(answers.device + ranks.size()), device_.prefix_space()};
  // A rank beyond the total gets no answer.
  THRESHER_RETURN_IF_ERROR(device_.stream().Zero(answers.device, answers.host.size_bytes()));
  THRESHER_RETURN_IF_ERROR(device_.Launch(
      "ranking the candidates", [&](cudaStream_t stream) { return launch(stream, query); }));
  THRESHER_RETURN_IF_ERROR(device_.Fetch(answers, answers.host.size()));
  return Answers{{answers.host.begin(), answers.host.end() - 1}, answers.host.back().item};
}

template <typename Source>
absl::StatusOr<PickMaker::Answers> PickMaker::RankBins(const Source& source, uint32_t key,
                                                       std::span<const uint64_t> ranks) {
  THRESHER_RETURN_IF_ERROR(Begin());
  Counter* const bins = device_.workspace().Output<Counter>(Histogram::kBins).device;
  THRESHER_RETURN_IF_ERROR(device_.stream().Zero(bins, Histogram::kBins * sizeof(Counter)));
  return Ask(ranks, [&](cudaStream_t stream, RankQuery query) {
    const cudaError_t error = LaunchHistogram(stream, source, {bins, key});
    return error == cudaSuccess ? LaunchRankBins(stream, bins, query) : error;
  });
}

template <typename Source>
absl::StatusOr<PickMaker::Answers> PickMaker::RankGrains(const Source& source, float least,
                                                         float most,
                                                         std::span<const uint64_t> ranks) {
  THRESHER_RETURN_IF_ERROR(Begin());
  return Ask(ranks, [&](cudaStream_t stream, RankQuery query) {
    return LaunchRankGrains(stream, source, least, most, query);
  });
}

// A radix select in two digits: the key, and then the magnitude's other bits.
template <typename Source>
absl::StatusOr<Cut> PickMaker::FindCut(const Source& source, uint64_t count) {
  THRESHER_ASSIGN_OR_RETURN(const Answers high, RankBins(source, Histogram::kByKey, {&count, 1}));
  const auto key = static_cast<uint32_t>(high.each[0].item);
  count -= high.each[0].before;
  THRESHER_ASSIGN_OR_RETURN(const Answers low, RankBins(source, key, {&count, 1}));
  Cut cut = {FromBits(BitsOf(FromKey(key)) | static_cast<uint32_t>(low.each[0].item))};
  count -= low.each[0].before;
  if (count == low.each[0].weight) return cut;
  THRESHER_ASSIGN_OR_RETURN(const Answers last,
                            RankGrains(source, cut.magnitude, cut.magnitude, {&count, 1}));
  cut.tie_end = last.each[0].item + 1;
  return cut;
}

absl::StatusOr<KeyBounds> PickMaker::BoundsOf(const DeviceCandidates& candidates) {
  const std::array<uint64_t, 2> ranks = {scanner_.size(), 1};
  THRESHER_ASSIGN_OR_RETURN(const Answers keys, RankBins(candidates, Histogram::kByKey, ranks));
  return KeyBounds{static_cast<uint16_t>(keys.each[0].item),
                   static_cast<uint16_t>(keys.each[1].item)};
}

}  // namespace thresher::gpu
