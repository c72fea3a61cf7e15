#include "worker/replica/shared_weights.h"

#include <algorithm>
#include <cmath>

#include "common/status.h"
#include "kernels/streams.h"
#include "worker/replica/boosts.h"
#include "worker/replica/options.h"
#include "worker/round/pushed_buffers.h"

namespace thresher {
namespace {

std::span<std::byte> BytesOf(const VectorArray& array, const Backend& backend) {
  return {static_cast<std::byte*>(array.data),
          backend.num_grains() * backend.grain() * SizeOf(array.type)};
}

}  // namespace

template <typename Visitor>
absl::Status SharedWeights::ForEachPart(Range window, Visitor visit) {
  return Borrowing(backend_, buffers_, [&] {
    auto tensor = static_cast<size_t>(std::ranges::upper_bound(offsets_, window.begin) -
                                      offsets_.begin() - 1);
    for (; tensor < buffers_.size() && offsets_[tensor] < window.end; ++tensor) {
      const Range part = Intersect({offsets_[tensor], offsets_[tensor + 1]}, window);
      if (part.empty()) continue;
      auto* const data = static_cast<std::byte*>(buffers_[tensor].data);
      THRESHER_RETURN_IF_ERROR(
          visit(data + (part.begin - offsets_[tensor]), part.begin - window.begin, part.size()));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::unique_ptr<SharedWeights>> SharedWeights::Create(
    const Config& config, CarriedState& carried, std::span<const Buffer> buffers) {
  std::unique_ptr<SharedWeights> made(new SharedWeights(config, carried));
  THRESHER_RETURN_IF_ERROR(made->Bind(buffers));
  THRESHER_RETURN_IF_ERROR(made->AddArrays());
  return made;
}

absl::Status SharedWeights::Bind(std::span<const Buffer> buffers) {
  PushedBuffers checked(config_.layout, /*written=*/true);
  THRESHER_RETURN_IF_ERROR(checked.AddAll(buffers));
  std::vector<uint64_t> offsets = {0};
  for (const Buffer& each : buffers)
    offsets.push_back(offsets.back() + each.size * SizeOf(each.dtype));
  const std::span<const Piece> pieces = *checked.Whole();
  weights_.assign(pieces.begin(), pieces.end());
  buffers_.assign(buffers.begin(), buffers.end());
  offsets_ = std::move(offsets);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> SharedWeights::FingerprintOfShared() {
  if (sharing_.shared == nullptr) return 0;
  if (fingerprint_) return *fingerprint_;
  THRESHER_ASSIGN_OR_RETURN(const Survey survey,
                            backend_.SweepWeights(Sweep::kSurvey, shared_, sharing_));
  return fingerprint_.emplace(survey.fingerprint);
}

absl::StatusOr<uint64_t> SharedWeights::FingerprintOfWeights() {
  THRESHER_ASSIGN_OR_RETURN(const Survey survey, Run(Sweep::kSurvey, sharing_));
  return survey.fingerprint;
}

absl::StatusOr<uint64_t> SharedWeights::FingerprintOfUnsent() {
  THRESHER_ASSIGN_OR_RETURN(const Survey survey,
                            backend_.SweepWeights(Sweep::kSurvey, unsent_, sharing_));
  return survey.fingerprint;
}

absl::Status SharedWeights::Adopt() {
  if (sharing_.shared == nullptr) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(const Survey survey, Run(Sweep::kAdopt, sharing_));
  NoteLoaded();
  fingerprint_ = survey.fingerprint;
  return IsFinite(survey.largest()) ? absl::OkStatus() : Invalid("the weights hold Inf or NaN");
}

absl::StatusOr<float> SharedWeights::LargestShared() {
  THRESHER_ASSIGN_OR_RETURN(const Survey survey,
                            backend_.SweepWeights(Sweep::kSurvey, shared_, sharing_));
  return survey.largest();
}

absl::StatusOr<float> SharedWeights::Absorb(float limit) {
  THRESHER_RETURN_IF_ERROR(TakeChange(limit));
  const float largest = std::exchange(largest_change_, 0);
  if (!IsFinite(largest)) THRESHER_RETURN_IF_ERROR(Revert());
  return largest;
}

absl::Status SharedWeights::TakeChange(float limit) {
  if (held() && detached_) return absl::OkStatus();
  const float moved = held() ? 0 : MoveLookAhead();
  Sharing sharing = sharing_;
  if (held()) {
    // No more change is coming, so none is advanced, and the old need not make room by decaying.
    sharing.advance_rate = 0;
  } else {
    sharing.kept = static_cast<float>(1 - strength_ * config_.spec.replication().decay()) + moved;
    sharing.advance_rate = std::min(sharing.advance_rate,
                                    std::max(strength_ * sharing.advance_rate, kLeastAdvanceRate));
    sharing.limit = limit;
  }
  THRESHER_ASSIGN_OR_RETURN(Survey survey, Run(Sweep::kAbsorb, sharing));
  detached_ = held();
  fingerprint_ = survey.fingerprint;
  distance_ = std::sqrt(survey.gap_squares / survey.shared_squares);
  largest_change_ = survey.largest();
  changes_ = std::move(survey.largest_bits);
  if (survey.num_steady + survey.num_turned > 0) {
    SetAdvanceRate(AdvanceRate(survey.num_steady, survey.num_turned));
  }
  if (!held() && largest_change_ <= limit) NotePeaks();
  return absl::OkStatus();
}

// The weights stay put while their base moves, so the next sweep finds that many times e missing
// from their change. The steps are small, or that would look like an edit.
float SharedWeights::MoveLookAhead() {
  constexpr float kStep = 1.0F / 32;
  const auto full = static_cast<float>(config_.spec.replication().look_ahead());
  const float before = sharing_.look_ahead;
  const float wanted = std::lerp(1.0F, full, strength_);
  const bool at_an_end = wanted == full || wanted == 1;
  if (at_an_end || std::abs(wanted - before) >= kStep) {
    sharing_.look_ahead = std::clamp(wanted, before - kStep, before + kStep);
  }
  return sharing_.look_ahead - before;
}

absl::Status SharedWeights::AbsorbTheRest() {
  // The other blocks have no change by now, and must keep their advances.
  Sharing sharing = sharing_;
  sharing.advance = nullptr;
  sharing.advance_rate = 0;
  THRESHER_RETURN_IF_ERROR(Run(Sweep::kAbsorb, sharing).status());
  NotePeaks();
  return absl::OkStatus();
}

void SharedWeights::SetAdvanceRate(float rate) {
  if (sharing_.advance != nullptr) sharing_.advance_rate = std::max(rate, kLeastAdvanceRate);
}

// Only for a change that is taken for training, since an edit or a fault says nothing about rates.
void SharedWeights::NotePeaks() {
  if (boosts()) UpdatePeaks(changes_, progress_.method_state);
}

absl::Status SharedWeights::Revert() {
  NoteLoaded();
  return Run(Sweep::kRevert, sharing_).status();
}

Worker::Unsent SharedWeights::unsent(const wire::ReplicaStatus& all) {
  if (sharing_.shared != nullptr && boosts()) SetBoosts(progress_.method_state, unsent_);
  const auto apply = [this, &all](std::span<const Update> updates, WireType wire,
                                  StepStats& stats) { return Apply(updates, wire, all, stats); };
  // A method that reads the weights gets the shared ones, which hold still in the background.
  return {unsent_, sharing_.shared != nullptr ? shared_ : weights_, apply};
}

absl::Status SharedWeights::Apply(std::span<const Update> updates, WireType wire,
                                  const wire::ReplicaStatus& all, StepStats& stats) {
  if (sharing_.shared == nullptr) return absl::OkStatus();
  stats.distance = distance();
  // Once the base has moved away from held weights, their change can no longer be told.
  if (held()) THRESHER_RETURN_IF_ERROR(TakeChange(/*limit=*/0));
  fingerprint_.reset();
  if (!all.waiting()) strength_ = StrengthOfStep(config_, all);
  const Sharing sharing = ForResult(sharing_, config_, stats.workers, all);
  return Borrowing(backend_, buffers_,
                   [&] { return backend_.Share(weights_, sharing, updates, wire); });
}

absl::Status SharedWeights::Show(bool on) {
  shown_ = on;
  return on && sharing_.shared != nullptr ? Run(Sweep::kShow, sharing_).status() : absl::OkStatus();
}

std::vector<std::pair<DType, Range>> SharedWeights::RunsOfOneType() const {
  std::vector<std::pair<DType, Range>> runs;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].size == 0) continue;
    if (runs.empty() || runs.back().first != buffers_[i].dtype) {
      runs.emplace_back(buffers_[i].dtype, Range{offsets_[i], offsets_[i]});
    }
    runs.back().second.end = offsets_[i + 1];
  }
  return runs;
}

absl::Status SharedWeights::Read(uint64_t offset, std::span<std::byte> out) {
  return ForEachPart({offset, offset + out.size()}, [&](void* data, size_t at, size_t size) {
    return backend_.Download(data, out.subspan(at, size));
  });
}

absl::Status SharedWeights::Write(uint64_t offset, std::span<const std::byte> bytes) {
  return ForEachPart({offset, offset + bytes.size()}, [&](void* data, size_t at, size_t size) {
    return backend_.Upload(bytes.subspan(at, size), data);
  });
}

std::vector<VectorArray> SharedWeights::arrays() const {
  std::vector<VectorArray> all = {{sharing_.shared}, sharing_.momentum};
  std::erase_if(all, [](const VectorArray& array) { return array.data == nullptr; });
  return all;
}

absl::Status SharedWeights::CopyTo(std::span<const VectorArray> copies) {
  for (size_t i = 0; const VectorArray& array : arrays()) {
    THRESHER_RETURN_IF_ERROR(backend_.Download(array.data, BytesOf(copies[i++], backend_)));
  }
  return absl::OkStatus();
}

absl::Status SharedWeights::Replace(std::span<const VectorArray> copies) {
  NoteLoaded();
  for (size_t i = 0; const VectorArray& array : arrays()) {
    THRESHER_RETURN_IF_ERROR(backend_.Upload(BytesOf(copies[i++], backend_), array.data));
  }
  return absl::OkStatus();
}

absl::Status SharedWeights::MoveShared(std::span<const VectorArray> copies) {
  if (held()) THRESHER_RETURN_IF_ERROR(TakeChange(/*limit=*/0));
  for (size_t tensor = 0; tensor < buffers_.size() && !held(); ++tensor) {
    THRESHER_RETURN_IF_ERROR(Follow(tensor, static_cast<const float*>(copies[0].data)));
  }
  const float largest_change = largest_change_;
  THRESHER_RETURN_IF_ERROR(Replace(copies));
  largest_change_ = largest_change;
  detached_ = held();
  return absl::OkStatus();
}

// It works on the host, whatever the back end, since it is needed only after a long pause.
absl::Status SharedWeights::Follow(size_t tensor, const float* moved) {
  constexpr uint64_t kValuesAtOnce = uint64_t{1} << 18;
  const Range range = config_.layout.RangeOf(tensor);
  const auto follow = [&]<typename W, typename E>(W, E) {
    for (uint64_t begin = range.begin; begin < range.end; begin += kValuesAtOnce) {
      const uint64_t count = std::min(kValuesAtOnce, range.end - begin);
      const uint64_t offset = offsets_[tensor] + (begin - range.begin) * sizeof(W);
      std::vector<float> shared(count);
      std::vector<E> unsent(count);
      std::vector<W> own(count);
      const auto bytes = [](auto& values) { return std::as_writable_bytes(std::span(values)); };
      THRESHER_RETURN_IF_ERROR(backend_.Download(sharing_.shared + begin, bytes(shared)));
      THRESHER_RETURN_IF_ERROR(backend_.Download(sharing_.unsent_array().At(begin), bytes(unsent)));
      THRESHER_RETURN_IF_ERROR(Read(offset, bytes(own)));
      for (uint64_t i = 0; i < count; ++i) {
        ReplicaValue<W, E> value = {shared[i], ToFloat(unsent[i]), ToFloat(own[i])};
        value.Share(sharing_.look_ahead, moved[begin + i], /*taken=*/0);
        own[i] = Stored<W>(value.weight);
      }
      THRESHER_RETURN_IF_ERROR(Write(offset, bytes(own)));
    }
    return absl::OkStatus();
  };
  return Dispatch(buffers_[tensor].dtype, [&](auto weight) {
    return VisitUnsentType(sharing_.dtype, [&](auto unsent) { return follow(weight, unsent); });
  });
}

void SharedWeights::NoteLoaded() {
  fingerprint_.reset();
  largest_change_ = 0;
  detached_ = false;
}

absl::Status SharedWeights::AddArrays() {
  const wire::Replication& options = config_.spec.replication();
  if (options.sends_gradients()) {
    unsent_ = PiecesOf(backend_.residual(), DType::kFloat32);
    for (Piece& piece : unsent_) piece.idle = true;
    return absl::OkStatus();
  }
  sharing_.look_ahead = static_cast<float>(options.look_ahead());
  sharing_.dtype = UnsentType(config_);
  sharing_.shared = backend_.TakeResidual();
  THRESHER_ASSIGN_OR_RETURN(sharing_.unsent, backend_.AddArray(ArrayTypeOf(sharing_.dtype)));
  if (options.automatic()) {
    THRESHER_ASSIGN_OR_RETURN(void* const advance, backend_.AddArray(ArrayType::kFloat8));
    sharing_.advance = static_cast<Float8*>(advance);
    SetAdvanceRate(0);
  }
  if (HasMomentum(options)) {
    sharing_.momentum.type = MomentumType(config_);
    THRESHER_ASSIGN_OR_RETURN(sharing_.momentum.data, backend_.AddArray(sharing_.momentum.type));
  }
  shared_ = PiecesOf(sharing_.shared, DType::kFloat32);
  unsent_ = PiecesOf(sharing_.unsent, sharing_.dtype);
  return absl::OkStatus();
}

std::vector<Piece> SharedWeights::PiecesOf(void* data, DType dtype) const {
  const VectorArray array = {data, ArrayTypeOf(dtype)};
  std::vector<Piece> pieces;
  pieces.reserve(weights_.size());
  for (const Piece& piece : weights_) {
    pieces.push_back({piece.range, array.At(piece.range.begin), dtype});
  }
  return pieces;
}

absl::StatusOr<Survey> SharedWeights::Run(Sweep sweep, const Sharing& sharing) {
  return Borrowing(backend_, buffers_,
                   [&] { return backend_.SweepWeights(sweep, weights_, sharing); });
}

}  // namespace thresher
