#include "worker/site/site_part.h"

#include <bit>
#include <cmath>
#include <limits>

#include "kernels/coding.h"
#include "kernels/streams.h"

namespace thresher {
namespace {

// Reads a result's values at ascending positions, and decodes only the batches that hold those.
class ValueReader {
 public:
  ValueReader(WireType wire, std::span<const uint8_t> bytes, uint64_t count)
      : wire_(wire), bytes_(bytes), count_(count) {}

  // The values lie within one run of the selection, and so within one batch.
  std::span<const float> Read(uint64_t position, uint64_t count) {
    const uint64_t first = position / kBatch * kBatch;
    if (std::exchange(first_, first) != first) {
      DecodeValues(wire_, &bytes_[SizeOf(wire_, first)], std::min(kBatch, count_ - first),
                   batch_.data());
    }
    return std::span(batch_).subspan(position - first, count);
  }

 private:
  static constexpr uint64_t kBatch = kMostStripeValues;

  const WireType wire_;
  const std::span<const uint8_t> bytes_;
  const uint64_t count_;
  uint64_t first_ = UINT64_MAX;
  std::array<float, kBatch> batch_ = {};
};

// An Update for this rank's vector, in fp32.
struct LocalUpdate {
  std::optional<Selection> selection;
  std::vector<float> sent;
  std::vector<float> means;
  std::vector<float> refunds;
};

absl::StatusOr<Packet> Done(const absl::Status& status) {
  THRESHER_RETURN_IF_ERROR(status);
  return Packet();
}

}  // namespace

uint64_t SitePart::CountGrains(std::span<const Segment> segments, uint32_t grain) {
  return segments.empty() ? 1 : BlockSize(segments.back().Local(segments.back().values.end), grain);
}

SitePart::SitePart(std::unique_ptr<Backend> backend, std::vector<Segment> segments)
    : backend_(std::move(backend)),
      segments_(std::move(segments)),
      arrays_{{backend_->residual()}} {}

void SitePart::Bind(SiteAddress::Region region, std::span<const Buffer> buffers) {
  buffers_.at(region).assign(buffers.begin(), buffers.end());
}

Sharing SitePart::Localize(Sharing sharing) const {
  const auto localize = [&]<typename T>(T*& array) {
    if (array == nullptr) return;
    array = static_cast<T*>(arrays_[SiteAddress::Of(array).region - SiteAddress::kResidual].data);
  };
  localize(sharing.shared);
  localize(sharing.unsent);
  localize(sharing.advance);
  localize(sharing.momentum.data);
  return sharing;
}

template <typename Visitor>
absl::StatusOr<Selection> SitePart::Localize(const Selection& selection, Visitor visit) const {
  const uint32_t grain = backend_->grain();
  const int bits = std::countr_zero(grain);
  std::vector<uint64_t> grains;
  const auto add = [&](const Segment& segment, Range values, uint64_t position) {
    const uint64_t first = segment.Local(values.begin);
    for (uint64_t i = 0; i < values.size(); i += grain) grains.push_back((first + i) >> bits);
    visit(values, position);
  };
  THRESHER_RETURN_IF_ERROR(ForEachSelected(segments_, selection, grain, add));
  return Selection::Of(grains, backend_->num_grains());
}

absl::StatusOr<Packet> SitePart::Answer(Packet& request) {
  Pass pass = {};
  THRESHER_RETURN_IF_ERROR(request.Take(pass));
  absl::StatusOr<Packet> answer = Run(pass, request);
  if (std::exchange(borrowed_, {}) != borrowed_) borrowing_.Update(backend_->GiveBack());
  THRESHER_RETURN_IF_ERROR(std::exchange(borrowing_, {}));
  return answer;
}

absl::StatusOr<Packet> SitePart::Run(Pass pass, Packet& request) {
  switch (pass) {
    case Pass::kScan: return Scan(request);
    case Pass::kSumScores: return SumScores(request);
    case Pass::kGather: return Gather(request);
    case Pass::kCommit:
    case Pass::kShare: return Done(Apply(pass, request));
    case Pass::kScale: return Done(Scale(request));
    case Pass::kSweep: return SweepWeights(request);
    case Pass::kFillWithNan: {
      THRESHER_ASSIGN_OR_RETURN(const LocalGradient gradient, TakeGradient(request));
      return Done(backend_->FillWithNan(gradient.view()));
    }
    case Pass::kTakeResidual: backend_->TakeResidual(); break;
    case Pass::kAddArray: {
      VectorArray& array = arrays_.emplace_back();
      THRESHER_RETURN_IF_ERROR(request.Take(array.type));
      THRESHER_ASSIGN_OR_RETURN(array.data, backend_->AddArray(array.type));
      break;
    }
    case Pass::kDownload:
    case Pass::kUpload: return Copy(pass, request);
  }
  return Packet();
}

absl::StatusOr<Packet> SitePart::Scan(Packet& request) {
  ScanRule rule;
  THRESHER_RETURN_IF_ERROR(request.Take(rule));
  THRESHER_ASSIGN_OR_RETURN(const LocalGradient gradient, TakeGradient(request));
  rule.range = {LocalGrain(rule.range.begin), LocalGrain(rule.range.end)};
  THRESHER_RETURN_IF_ERROR(backend_->BeginScan(rule));
  THRESHER_RETURN_IF_ERROR(backend_->Scan(gradient.view()));
  THRESHER_ASSIGN_OR_RETURN(const ScanResult result, backend_->FinishScan());
  std::vector<Found> found;
  if (!result.finite) return Packet::Of(result, found);
  THRESHER_ASSIGN_OR_RETURN(const Candidates candidates, backend_->TakeCandidates());
  found.reserve(candidates.size());
  const int bits = std::countr_zero(backend_->grain());
  auto segment = segments_.begin();
  candidates.ForEach([&](uint64_t index, float magnitude) {
    while (segment->Local(segment->values.end) <= index << bits) ++segment;
    found.push_back(
        {index + (segment->values.begin >> bits) - (segment->local >> bits), magnitude});
  });
  return Packet::Of(result, found);
}

absl::StatusOr<Packet> SitePart::SumScores(Packet& request) {
  THRESHER_ASSIGN_OR_RETURN(const LocalGradient gradient, TakeGradient(request));
  std::vector<Moments> own(gradient.pieces.size());
  THRESHER_RETURN_IF_ERROR(backend_->SumScores(gradient.view(), own));
  std::vector<Moments> sums(gradient.num_sources);
  for (size_t piece = 0; piece < own.size(); ++piece)
    sums[gradient.sources[piece]].Join(own[piece]);
  return Packet::Of(sums);
}

absl::StatusOr<Packet> SitePart::Gather(Packet& request) {
  WireType wire = {};
  THRESHER_RETURN_IF_ERROR(request.Take(wire));
  THRESHER_ASSIGN_OR_RETURN(const LocalGradient gradient, TakeGradient(request));
  THRESHER_ASSIGN_OR_RETURN(const Selection whole, TakeSelection(request));
  THRESHER_ASSIGN_OR_RETURN(const Selection own, Localize(whole, [](Range, uint64_t) {}));
  std::vector<std::byte> values(SizeOf(wire, own.size() * backend_->grain()));
  THRESHER_RETURN_IF_ERROR(backend_->Gather(gradient.view(), own, wire, values.data()));
  return Packet::Of(values);
}

absl::Status SitePart::Apply(Pass pass, Packet& request) {
  Sharing sharing;
  if (pass == Pass::kShare) THRESHER_RETURN_IF_ERROR(request.Take(sharing));
  THRESHER_ASSIGN_OR_RETURN(const LocalGradient gradient, TakeGradient(request));
  WireType wire = {};
  uint64_t num_updates = 0;
  THRESHER_RETURN_IF_ERROR(request.Take(wire, num_updates));
  const uint32_t grain = backend_->grain();
  const auto append = [grain](std::span<const float> values, std::vector<float>& out) {
    out.insert(out.end(), values.begin(), values.end());
    out.resize(out.size() + (-out.size() & (grain - 1)));
  };
  std::vector<LocalUpdate> locals(num_updates);
  std::vector<Update> updates;
  for (LocalUpdate& local : locals) {
    THRESHER_ASSIGN_OR_RETURN(const Selection whole, TakeSelection(request));
    std::span<const uint8_t> sent_bytes;
    std::span<const uint8_t> mean_bytes;
    std::span<const float> refunds;
    THRESHER_RETURN_IF_ERROR(request.Take(sent_bytes, mean_bytes, refunds));
    ValueReader sent(wire, sent_bytes, whole.size() * grain);
    ValueReader means(wire, mean_bytes, whole.size() * grain);
    const auto keep = [&](Range values, uint64_t position) {
      append(sent.Read(position, values.size()), local.sent);
      append(means.Read(position, values.size()), local.means);
      if (!refunds.empty()) append(refunds.subspan(position, values.size()), local.refunds);
    };
    THRESHER_ASSIGN_OR_RETURN(local.selection, Localize(whole, keep));
    updates.push_back({&*local.selection, local.sent.data(), local.means.data(),
                       local.refunds.empty() ? nullptr : local.refunds.data(), /*copied=*/true});
  }
  if (pass == Pass::kCommit) return backend_->Commit(gradient.view(), updates, WireType::kFloat32);
  return backend_->Share(gradient.pieces, Localize(sharing), updates, WireType::kFloat32);
}

absl::Status SitePart::Scale(Packet& request) {
  float factor = 1;
  THRESHER_RETURN_IF_ERROR(request.Take(factor));
  THRESHER_ASSIGN_OR_RETURN(const LocalGradient unsent, TakeGradient(request));
  if (unsent.pieces.empty()) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(const Selection whole, TakeSelection(request));
  THRESHER_ASSIGN_OR_RETURN(const Selection own, Localize(whole, [](Range, uint64_t) {}));
  exponent_ += std::ilogb(factor);
  return backend_->Scale(unsent.view(), own, factor);
}

absl::StatusOr<Packet> SitePart::SweepWeights(Packet& request) {
  Sweep sweep = {};
  Sharing sharing;
  THRESHER_RETURN_IF_ERROR(request.Take(sweep, sharing));
  THRESHER_ASSIGN_OR_RETURN(const LocalGradient weights, TakeGradient(request));
  THRESHER_ASSIGN_OR_RETURN(const Survey own,
                            backend_->SweepWeights(sweep, weights.pieces, Localize(sharing)));
  std::vector<uint32_t> largest_bits(weights.num_sources);
  for (size_t piece = 0; piece < weights.pieces.size(); ++piece) {
    uint32_t& largest = largest_bits[weights.sources[piece]];
    largest = std::max(largest, own.largest_bits[piece]);
  }
  return Packet::Of(own.fingerprint, largest_bits, own.gap_squares, own.shared_squares,
                    own.num_steady, own.num_turned);
}

absl::StatusOr<Packet> SitePart::Copy(Pass pass, Packet& request) {
  SiteBytes window;
  std::span<const std::byte> given;
  THRESHER_RETURN_IF_ERROR(request.Take(window));
  if (pass == Pass::kUpload) THRESHER_RETURN_IF_ERROR(request.Take(given));
  // Segments that follow each other in memory are copied at once.
  std::vector<std::span<std::byte>> spans;
  const auto add = [&](const Segment& segment, Range bytes) {
    std::byte* const first = AddressOf(window.region, segment) +
                             (bytes.begin - segment.values.begin * window.value_bytes);
    if (spans.empty() || std::to_address(spans.back().end()) != first) spans.emplace_back(first, 0);
    spans.back() = {spans.back().data(), spans.back().size() + bytes.size()};
  };
  ForEachOverlapOfBytes(segments_, window.bytes, window.value_bytes, add);
  std::vector<std::byte> read;
  for (const std::span<std::byte> span : spans) {
    if (pass == Pass::kUpload) {
      THRESHER_RETURN_IF_ERROR(backend_->Upload(given.first(span.size()), span.data()));
      given = given.subspan(span.size());
    } else {
      read.resize(read.size() + span.size());
      THRESHER_RETURN_IF_ERROR(backend_->Download(span.data(), std::span(read).last(span.size())));
    }
  }
  return Packet::Of(read);
}

absl::StatusOr<SitePart::LocalGradient> SitePart::TakeGradient(Packet& request) {
  LocalGradient local;
  std::span<const Piece> pieces;
  THRESHER_RETURN_IF_ERROR(request.Take(pieces, local.scaling, local.bare));
  for (const Piece& piece : pieces) {
    ForEachOverlap(segments_, piece.range, [&](const Segment& segment, Range values) {
      Piece own = piece;
      own.range = {segment.local, segment.Local(segment.values.end)};
      own.data = AddressOf(SiteAddress::Of(piece.data).region, segment);
      own.weights = AddressOf(SiteAddress::Of(piece.weights).region, segment);
      own.shift = static_cast<uint32_t>(segment.values.begin - segment.local);
      // Only the first rank can tell such a grain's magnitude.
      if (segment.splits_grain) own.threshold = std::numeric_limits<float>::infinity();
      local.pieces.push_back(own.Clip({segment.Local(values.begin), segment.Local(values.end)}));
      local.sources.push_back(local.num_sources);
    });
    ++local.num_sources;
  }
  return local;
}

std::byte* SitePart::AddressOf(uint8_t region, const Segment& segment) {
  if (region == SiteAddress::kNull) return nullptr;
  if (region >= SiteAddress::kResidual) {
    return static_cast<std::byte*>(arrays_[region - SiteAddress::kResidual].At(segment.local));
  }
  if (!std::exchange(borrowed_[region], true)) {
    borrowing_.Update(BorrowAll(*backend_, buffers_[region]));
  }
  const Buffer& buffer = buffers_[region][segment.tensor];
  return static_cast<std::byte*>(buffer.data) + segment.offset * SizeOf(buffer.dtype);
}

uint64_t SitePart::LocalGrain(uint64_t index) const {
  const uint64_t value = index * backend_->grain();
  const std::span<const Segment> later = SegmentsFrom(segments_, value);
  if (later.empty()) return backend_->num_grains();
  return later[0].Local(std::max(value, later[0].values.begin)) / backend_->grain();
}

}  // namespace thresher
