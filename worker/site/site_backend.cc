#include "worker/site/site_backend.h"

#include <cstring>

#include "common/job/limits.h"
#include "kernels/coding.h"

namespace thresher {
namespace {

constexpr uint64_t kBytesAtOnce = uint64_t{16} << 20;

uint64_t BeginOf(const Piece& piece) { return piece.range.begin; }

// The bytes of each rank's answer, to be used up from the front.
absl::StatusOr<std::vector<std::span<const std::byte>>> BytesOf(std::vector<Packet>& answers) {
  std::vector<std::span<const std::byte>> all(answers.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    THRESHER_RETURN_IF_ERROR(answers[rank].Take(all[rank]));
  }
  return all;
}

void MergeInto(std::vector<Found>& all, std::span<const Found> more) {
  const auto middle = all.insert(all.end(), more.begin(), more.end());
  std::ranges::inplace_merge(all, middle, {}, &Found::index);
}

}  // namespace

SiteBackend::SiteBackend(const std::vector<Weights>& tensors, const Layout& layout,
                         uint64_t num_grains, uint32_t grain, std::vector<Segment> segments,
                         Ask ask)
    : HostPicker(num_grains, grain),
      segments_(std::move(segments)),
      ask_(std::move(ask)),
      residual_(static_cast<float*>(SiteAddress{SiteAddress::kResidual}.pointer())) {
  for (const Weights& tensor : tensors) {
    tensors_.push_back({layout.RangeOf(tensors_.size()), nullptr, tensor.buffer.dtype});
  }
  for (const Segment& segment : segments_) {
    const bool begins_grain = segment.values.begin % grain == 0;
    if (segment.splits_grain && begins_grain) split_grains_.push_back(segment.values.begin / grain);
  }
}

std::vector<Buffer> SiteBackend::Buffers(SiteAddress::Region region) const {
  std::vector<Buffer> buffers;
  buffers.reserve(tensors_.size());
  for (const Piece& tensor : tensors_) {
    const SiteAddress address = {region, tensor.range.begin * SiteAddress::kWidestValue};
    buffers.push_back({address.pointer(), tensor.range.size(), tensor.dtype});
  }
  return buffers;
}

absl::Status SiteBackend::BeginScan(const ScanRule& rule) {
  rule_ = rule;
  scanned_.clear();
  found() = {};
  return absl::OkStatus();
}

absl::Status SiteBackend::Scan(const Gradient& part) {
  scanned_.insert(scanned_.end(), part.pieces.begin(), part.pieces.end());
  scaling_ = part.scaling;
  return absl::OkStatus();
}

absl::StatusOr<ScanResult> SiteBackend::FinishScan() {
  if (std::ranges::all_of(scanned_, &Piece::idle)) return ScanResult();
  std::ranges::sort(scanned_, {}, BeginOf);
  Packet request = Packet::Of(Pass::kScan, rule_);
  PutGradient({scanned_, scaling_}, request);
  THRESHER_ASSIGN_OR_RETURN(std::vector<Packet> answers, AskAll(request));
  THRESHER_ASSIGN_OR_RETURN(std::vector<Found> all, ScanSplitGrains());
  ScanResult whole = {.count = all.size()};
  for (Packet& answer : answers) {
    ScanResult own;
    std::span<const Found> more;
    THRESHER_RETURN_IF_ERROR(answer.Take(own, more));
    whole = {whole.finite && own.finite, whole.count + own.count};
    if (whole.count <= rule_.capacity) MergeInto(all, more);
  }
  if (!whole.finite || whole.count > rule_.capacity) return whole;
  for (const auto& [index, magnitude] : all) found().Add(index, magnitude);
  return whole;
}

absl::StatusOr<std::vector<Found>> SiteBackend::ScanSplitGrains() {
  const Gradient gradient = {scanned_, {scaling_.in}};
  std::vector<uint64_t> grains;
  std::vector<Piece> pieces;
  const auto first = std::ranges::lower_bound(split_grains_, rule_.range.begin);
  for (auto each = first; each != split_grains_.end() && *each < rule_.range.end; ++each) {
    gradient.ForEachPart(ValuesOf({*each, *each + 1}), [&](const Piece& part) {
      if (part.idle) return;
      grains.push_back(*each);
      pieces.push_back(part);
    });
  }
  std::vector<Found> found;
  if (grains.empty()) return found;
  std::vector<float> values(grains.size() * grain());
  THRESHER_RETURN_IF_ERROR(
      Gather(gradient, Selection::Of(grains, num_grains()), WireType::kFloat32, values.data()));
  for (size_t i = 0; i < grains.size(); ++i) {
    const std::span<float> own = std::span(values).subspan(i * grain(), grain());
    // Only an unsent change is boosted, and that has no residual beside it.
    for (float& value : own) value *= pieces[i].boost;
    const float magnitude = GrainMagnitude(own.data(), own.size());
    if (magnitude >= std::max(rule_.threshold, pieces[i].threshold)) {
      found.push_back({grains[i], magnitude});
    }
  }
  return found;
}

absl::Status SiteBackend::Gather(const Gradient& gradient, const Selection& selection,
                                 WireType wire, void* out) {
  const WireType wide = GatheredAs(wire);
  Packet request = Packet::Of(Pass::kGather, wide);
  PutGradient(gradient, request);
  PutSelection(selection, request);
  THRESHER_ASSIGN_OR_RETURN(std::vector<Packet> answers, AskAll(request));
  THRESHER_ASSIGN_OR_RETURN(auto parts, BytesOf(answers));
  const uint64_t count = selection.size() * grain();
  const uint64_t width = BlockBytes(wide);
  std::vector<float> floats(wide != wire ? count + BlockValues(wire) : 0);
  auto* const whole = static_cast<std::byte*>(wide != wire ? floats.data() : out);
  std::fill_n(whole, count * width, std::byte());
  const auto place = [&](const Segment& segment, Range values, uint64_t position) {
    std::span<const std::byte>& part = parts[segment.rank];
    std::memcpy(whole + position * width, part.data(), values.size() * width);
    part = part.subspan((values.size() + -values.size() % grain()) * width);
  };
  THRESHER_RETURN_IF_ERROR(ForEachSelected(segments_, selection, grain(), place));
  if (wide == wire) return absl::OkStatus();
  const float limit = Dispatch(wire, []<typename C>(C) { return C::Limit(kLargest<float>); });
  for (float& value : floats) value = Saturate(value, limit);
  EncodeValues(wire, floats.data(), count, static_cast<uint8_t*>(out));
  return absl::OkStatus();
}

absl::Status SiteBackend::Commit(const Gradient& gradient, std::span<const Update> updates,
                                 WireType wire) {
  Packet request = Packet::Of(Pass::kCommit);
  PutGradient(gradient, request);
  return AskWithUpdates(std::move(request), updates, wire);
}

absl::Status SiteBackend::Share(std::span<const Piece> weights, const Sharing& sharing,
                                std::span<const Update> updates, WireType wire) {
  Packet request = Packet::Of(Pass::kShare, sharing);
  PutGradient({weights, {}}, request);
  return AskWithUpdates(std::move(request), updates, wire);
}

// Each rank gets all of the results, since in a narrow type they are smaller than its own in fp32.
absl::Status SiteBackend::AskWithUpdates(Packet request, std::span<const Update> updates,
                                         WireType wire) {
  request.Put(wire, uint64_t{updates.size()});
  for (const Update& update : updates) {
    const uint64_t count = update.selection->size() * grain();
    PutSelection(*update.selection, request);
    request.Put(std::span(static_cast<const uint8_t*>(update.sent), SizeOf(wire, count)),
                std::span(static_cast<const uint8_t*>(update.means), SizeOf(wire, count)),
                std::span(update.refunds, update.refunds != nullptr ? count : 0));
  }
  return AskAll(request).status();
}

float* SiteBackend::TakeResidual() {
  // If a rank has failed, the next pass says so.
  AskAll(Packet::Of(Pass::kTakeResidual)).IgnoreError();
  return std::exchange(residual_, nullptr);
}

absl::StatusOr<void*> SiteBackend::AddArray(ArrayType type) {
  THRESHER_RETURN_IF_ERROR(AskAll(Packet::Of(Pass::kAddArray, type)).status());
  arrays_.push_back(type);
  return SiteAddress{static_cast<uint8_t>(SiteAddress::kResidual + arrays_.size() - 1)}.pointer();
}

absl::StatusOr<Survey> SiteBackend::SweepWeights(Sweep sweep, std::span<const Piece> weights,
                                                 const Sharing& sharing) {
  Packet request = Packet::Of(Pass::kSweep, sweep, sharing);
  PutGradient({weights, {}}, request);
  THRESHER_ASSIGN_OR_RETURN(std::vector<Packet> answers, AskAll(request));
  Survey whole(weights.size());
  for (Packet& answer : answers) {
    Survey own(weights.size());
    std::span<uint32_t> largest_bits = own.largest_bits;
    THRESHER_RETURN_IF_ERROR(answer.Take(own.fingerprint, largest_bits, own.gap_squares,
                                         own.shared_squares, own.num_steady, own.num_turned));
    whole.Join(own);
  }
  return whole;
}

absl::Status SiteBackend::Scale(const Gradient& unsent, const Selection& selection, float factor) {
  Packet request = Packet::Of(Pass::kScale, factor);
  PutGradient(unsent, request);
  PutSelection(selection, request);
  return AskAll(request).status();
}

absl::Status SiteBackend::FillWithNan(const Gradient& gradient) {
  Packet request = Packet::Of(Pass::kFillWithNan);
  PutGradient(gradient, request);
  return AskAll(request).status();
}

absl::Status SiteBackend::SumScores(const Gradient& gradient, std::span<Moments> out) {
  Packet request = Packet::Of(Pass::kSumScores);
  PutGradient(gradient, request);
  THRESHER_ASSIGN_OR_RETURN(std::vector<Packet> answers, AskAll(request));
  std::vector<Moments> sums(gradient.pieces.size());
  std::fill_n(out.begin(), sums.size(), Moments());
  for (Packet& answer : answers) {
    std::span<Moments> own = sums;
    THRESHER_RETURN_IF_ERROR(answer.Take(own));
    for (size_t piece = 0; piece < own.size(); ++piece) out[piece].Join(own[piece]);
  }
  return absl::OkStatus();
}

absl::Status SiteBackend::Download(const void* from, std::span<std::byte> out) {
  std::ranges::fill(out, std::byte());
  return ForEachWindow(from, out.size(), [&](const SiteBytes& window, uint64_t offset) {
    THRESHER_ASSIGN_OR_RETURN(std::vector<Packet> answers,
                              AskAll(Packet::Of(Pass::kDownload, window)));
    THRESHER_ASSIGN_OR_RETURN(auto parts, BytesOf(answers));
    const auto place = [&](const Segment& segment, Range bytes) {
      std::span<const std::byte>& part = parts[segment.rank];
      std::memcpy(&out[offset + bytes.begin - window.bytes.begin], part.data(), bytes.size());
      part = part.subspan(bytes.size());
    };
    ForEachOverlapOfBytes(segments_, window.bytes, window.value_bytes, place);
    return absl::OkStatus();
  });
}

absl::Status SiteBackend::Upload(std::span<const std::byte> bytes, void* to) {
  return ForEachWindow(to, bytes.size(), [&](const SiteBytes& window, uint64_t offset) {
    absl::flat_hash_map<uint32_t, std::vector<std::byte>> parts;
    const auto deal = [&](const Segment& segment, Range range) {
      const auto part = bytes.subspan(offset + range.begin - window.bytes.begin, range.size());
      std::vector<std::byte>& own = parts[segment.rank];
      own.insert(own.end(), part.begin(), part.end());
    };
    ForEachOverlapOfBytes(segments_, window.bytes, window.value_bytes, deal);
    Packet request;
    const auto request_for = [&](uint32_t rank) -> const Packet& {
      return request = Packet::Of(Pass::kUpload, window, parts[rank]);
    };
    return ask_(request_for).status();
  });
}

absl::StatusOr<std::vector<Packet>> SiteBackend::AskAll(const Packet& request) {
  return ask_([&](uint32_t) -> const Packet& { return request; });
}

absl::Status SiteBackend::ForEachWindow(
    const void* address, uint64_t size_bytes,
    absl::FunctionRef<absl::Status(const SiteBytes&, uint64_t)> visit) {
  if (size_bytes == 0) return absl::OkStatus();
  auto [region, begin] = SiteAddress::Of(address);
  uint64_t value_bytes = 0;
  if (region >= SiteAddress::kResidual) {
    value_bytes = SizeOf(arrays_[region - SiteAddress::kResidual]);
  } else {
    const uint64_t index = begin / SiteAddress::kWidestValue;
    const Piece& tensor = *(std::ranges::upper_bound(tensors_, index, {}, BeginOf) - 1);
    value_bytes = SizeOf(tensor.dtype);
    begin -= tensor.range.begin * (SiteAddress::kWidestValue - value_bytes);
  }
  for (uint64_t offset = 0; offset < size_bytes; offset += kBytesAtOnce) {
    const Range bytes = {begin + offset, begin + std::min(size_bytes, offset + kBytesAtOnce)};
    THRESHER_RETURN_IF_ERROR(visit({region, value_bytes, bytes}, offset));
  }
  return absl::OkStatus();
}

}  // namespace thresher
