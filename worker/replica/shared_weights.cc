#include "worker/replica/shared_weights.h"

#include <algorithm>
#include <cmath>

#include "common/status.h"
#include "worker/replica/options.h"
#include "worker/round/pushed_buffers.h"

namespace thresher {

template <typename Work>
auto SharedWeights::Borrowing(Work work) -> decltype(work()) {
  std::optional<void*> stream;
  for (const Buffer& buffer : buffers_) {
    if (buffer.size == 0 || std::exchange(stream, buffer.stream) == buffer.stream) continue;
    THRESHER_RETURN_IF_ERROR(backend_.Borrow(buffer));
  }
  auto result = work();
  THRESHER_RETURN_IF_ERROR(backend_.GiveBack());
  return result;
}

template <typename Visitor>
absl::Status SharedWeights::ForEachPart(Range window, Visitor visit) {
  return Borrowing([&] {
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
  const auto first = std::ranges::find_if(buffers, &Buffer::size);
  THRESHER_RETURN_IF_ERROR(carried.MoveTo(first->cuda_device));
  std::unique_ptr<SharedWeights> made(
      new SharedWeights(config, carried.backend(), carried.device()));
  THRESHER_RETURN_IF_ERROR(made->Bind(buffers));
  THRESHER_RETURN_IF_ERROR(made->AddArrays());
  return made;
}

absl::Status SharedWeights::Bind(std::span<const Buffer> buffers) {
  const std::vector<Tensor>& tensors = config_.layout.tensors();
  if (buffers.size() != tensors.size()) {
    return Invalid("there are %d buffers; expected one for each of the %d tensors", buffers.size(),
                   tensors.size());
  }
  PushedBuffers checked(config_.layout, /*written=*/true);
  THRESHER_RETURN_IF_ERROR(checked.AddAll(buffers));
  std::vector<uint64_t> offsets = {0};
  for (size_t i = 0; i < buffers.size(); ++i) {
    offsets.push_back(offsets.back() + buffers[i].size * SizeOf(buffers[i].dtype));
    if (buffers[i].size == 0) continue;
    if (buffers[i].cuda_device != device_) {
      return Invalid("tensor %s is %s and the replica is %s", Quote(tensors[i].name),
                     DescribeDevice(buffers[i].cuda_device), DescribeDevice(device_));
    }
    if (!buffers_.empty() && buffers[i].dtype != buffers_[i].dtype) {
      return Invalid("tensor %s has changed its type", Quote(tensors[i].name));
    }
    THRESHER_RETURN_IF_ERROR(backend_.CheckBuffer(buffers[i]));
  }
  const std::span<const Piece> pieces = *checked.Whole();
  weights_.assign(pieces.begin(), pieces.end());
  buffers_.assign(buffers.begin(), buffers.end());
  offsets_ = std::move(offsets);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> SharedWeights::FingerprintOfWeights() {
  THRESHER_ASSIGN_OR_RETURN(const Survey survey, Run(Sweep::kSurvey));
  return survey.fingerprint;
}

absl::Status SharedWeights::Adopt() {
  if (sharing_.shared == nullptr) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(const Survey survey, Run(Sweep::kAdopt));
  fingerprint_ = survey.fingerprint;
  return IsFinite(survey.largest()) ? absl::OkStatus() : Invalid("the weights hold Inf or NaN");
}

absl::StatusOr<float> SharedWeights::Absorb() {
  THRESHER_ASSIGN_OR_RETURN(const Survey survey, Run(Sweep::kAbsorb));
  if (!IsFinite(survey.largest())) THRESHER_RETURN_IF_ERROR(Revert());
  absorbed_ = true;
  return survey.largest();
}

absl::StatusOr<float> SharedWeights::LargestShared() {
  THRESHER_ASSIGN_OR_RETURN(const Survey survey,
                            backend_.SweepWeights(Sweep::kSurvey, shared_, sharing_));
  return survey.largest();
}

absl::Status SharedWeights::ApplyNothing() {
  Sharing still = sharing_;
  still.momentum = nullptr;
  absorbed_ &= held();
  return Borrowing([&] { return backend_.SweepWeights(Sweep::kRebase, weights_, still); }).status();
}

absl::Status SharedWeights::Revert() { return Run(Sweep::kRevert).status(); }

Worker::Unsent SharedWeights::unsent(const wire::ReplicaStatus& all) {
  const auto apply = [this, &all](std::span<const Update> updates, WireType wire,
                                  StepStats& stats) {
    if (sharing_.shared == nullptr) return absl::OkStatus();
    const Sharing sharing = ForResult(sharing_, config_, stats.workers, all);
    THRESHER_ASSIGN_OR_RETURN(const Survey survey, Borrowing([&] {
                                return backend_.Share(weights_, sharing, updates, wire);
                              }));
    fingerprint_ = survey.fingerprint;
    absorbed_ &= held();
    const double distance = std::sqrt(survey.gap_squares / survey.shared_squares);
    stats.distance = std::isfinite(distance) ? distance : 0;
    return absl::OkStatus();
  };
  // A method that reads the weights gets the shared ones, which hold still in the background.
  return {residual_, sharing_.shared != nullptr ? shared_ : weights_, apply};
}

absl::Status SharedWeights::Show() {
  if (shown()) return Precondition("the shared weights are already being shown");
  std::vector<std::byte> own(sharing_.shared != nullptr ? size_bytes() : 0);
  THRESHER_RETURN_IF_ERROR(Read(0, own));
  own_weights_ = std::move(own);
  return sharing_.shared != nullptr ? Run(Sweep::kShow).status() : absl::OkStatus();
}

absl::Status SharedWeights::Hide() {
  if (!shown()) return Precondition("the shared weights are not being shown");
  THRESHER_RETURN_IF_ERROR(Write(0, *own_weights_));
  own_weights_.reset();
  return absl::OkStatus();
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
  if (shown() && !own_weights_->empty()) {
    std::copy_n(own_weights_->data() + offset, out.size(), out.begin());
    return absl::OkStatus();
  }
  return ForEachPart({offset, offset + out.size()}, [&](void* data, size_t at, size_t size) {
    return backend_.Download(data, out.subspan(at, size));
  });
}

absl::Status SharedWeights::Write(uint64_t offset, std::span<const std::byte> bytes) {
  return ForEachPart({offset, offset + bytes.size()}, [&](void* data, size_t at, size_t size) {
    return backend_.Upload(bytes.subspan(at, size), data);
  });
}

std::vector<float*> SharedWeights::arrays() const {
  std::vector<float*> all = {sharing_.shared, sharing_.momentum};
  std::erase(all, nullptr);
  return all;
}

absl::Status SharedWeights::Replace(std::span<const std::vector<float>> values,
                                    uint64_t fingerprint) {
  for (size_t i = 0; float* const array : arrays()) {
    for (const Piece& piece : weights_) {
      const auto part = std::span(values[i]).subspan(piece.range.begin, piece.range.size());
      THRESHER_RETURN_IF_ERROR(backend_.Upload(std::as_bytes(part), array + piece.range.begin));
    }
    ++i;
  }
  NoteLoaded(fingerprint, /*absorbed=*/false);
  return absl::OkStatus();
}

absl::Status SharedWeights::RevertToCopied() {
  THRESHER_ASSIGN_OR_RETURN(const Survey survey,
                            backend_.SweepWeights(Sweep::kSurvey, shared_, sharing_));
  NoteLoaded(survey.fingerprint, /*absorbed=*/false);
  return Revert();
}

void SharedWeights::NoteLoaded(uint64_t fingerprint, bool absorbed) {
  fingerprint_ = fingerprint;
  absorbed_ = absorbed;
}

absl::Status SharedWeights::AddArrays() {
  const wire::Replication& options = config_.spec.replication();
  residual_ = PiecesOf(backend_.residual(), /*idle=*/options.sends_gradients());
  if (options.sends_gradients()) return absl::OkStatus();
  sharing_.look_ahead = static_cast<float>(options.look_ahead());
  THRESHER_ASSIGN_OR_RETURN(sharing_.shared, backend_.AddArray());
  shared_ = PiecesOf(sharing_.shared, /*idle=*/false);
  if (HasMomentum(options)) {
    THRESHER_ASSIGN_OR_RETURN(sharing_.momentum, backend_.AddArray());
  }
  if (options.delay() > 0) {
    THRESHER_ASSIGN_OR_RETURN(sharing_.base, backend_.AddArray());
  }
  return absl::OkStatus();
}

std::vector<Piece> SharedWeights::PiecesOf(float* array, bool idle) const {
  std::vector<Piece> pieces;
  pieces.reserve(weights_.size());
  for (const Piece& piece : weights_) {
    pieces.push_back({piece.range, array + piece.range.begin, DType::kFloat32, idle});
  }
  return pieces;
}

absl::StatusOr<Survey> SharedWeights::Run(Sweep sweep) {
  return Borrowing([&] { return backend_.SweepWeights(sweep, weights_, sharing_); });
}

}  // namespace thresher
