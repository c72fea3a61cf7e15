// A replica's weights, and the arrays that tie them to the other workers'.
#pragma once

#include <cmath>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/config.h"
#include "worker/state/carried_state.h"
#include "worker/worker.h"

namespace thresher {

// A replica that sends gradients has no arrays: its weights are the shared ones.
class SharedWeights {
 public:
  // Takes the memory for the arrays. The back end is on the weights' device. `config` and `carried`
  // outlive every call.
  static absl::StatusOr<std::unique_ptr<SharedWeights>> Create(const Config& config,
                                                               CarriedState& carried,
                                                               std::span<const Buffer> buffers);

  // For buffers that Holding::Bind has accepted.
  absl::Status Bind(std::span<const Buffer> buffers);

  const Sharing& sharing() const { return sharing_; }
  const Buffer& buffer(size_t tensor) const { return buffers_[tensor]; }

  // Takes a pass, unless a sweep has seen the shared weights since they last moved.
  absl::StatusOr<uint64_t> FingerprintOfShared();
  absl::StatusOr<uint64_t> FingerprintOfWeights();
  // It is 0 if nothing is unsent.
  absl::StatusOr<uint64_t> FingerprintOfUnsent();
  // Makes the weights the shared ones, with nothing unsent and no momentum.
  absl::Status Adopt();
  // The largest magnitude among the shared weights.
  absl::StatusOr<float> LargestShared();
  // Moves the weights' change into the unsent change, and returns its largest magnitude. If that is
  // not finite, it reverts. Unless the weights are held, it passes over the blocks in which a
  // change exceeds `limit`, and AbsorbTheRest takes those.
  absl::StatusOr<float> Absorb(float limit);
  absl::Status AbsorbTheRest();
  // For the next Absorb, which then sets it anew.
  void SetAdvanceRate(float rate);
  // While this is on, the weights stay as they are, and results move the shared weights alone.
  void Hold(bool on) { sharing_.holds_weights = on; }
  bool held() const { return sharing_.holds_weights; }
  // As in StepStats.
  double distance() const { return std::isfinite(distance_) ? distance_ : 0; }
  // Whether held weights have been absorbed. They then differ from their base, but have no change.
  bool detached() const { return detached_; }
  // Drops all that is unsent.
  absl::Status Revert();
  // For a step that sends the unsent change and applies the result. Without arrays it sends
  // nothing. `all` is read when the result is applied, and is as in ForResult.
  Worker::Unsent unsent(const wire::ReplicaStatus& all);
  // What that step does with its result.
  absl::Status Apply(std::span<const Update> updates, WireType wire, const wire::ReplicaStatus& all,
                     StepStats& stats);

  // Puts the shared weights in the buffers. The caller keeps the own ones, and puts them back.
  absl::Status Show(bool on);
  bool shown() const { return shown_; }

  // The weights' bytes, with the tensors end to end.
  uint64_t size_bytes() const { return offsets_.back(); }
  // The longest ranges of them that have one type, in order.
  std::vector<std::pair<DType, Range>> RunsOfOneType() const;
  absl::Status Read(uint64_t offset, std::span<std::byte> out);
  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes);

  // The shared weights and their momentum, as far as it has them.
  std::vector<VectorArray> arrays() const;
  // These two copy those to and from host memory. After Replace the weights are still to be
  // reverted.
  absl::Status CopyTo(std::span<const VectorArray> copies);
  absl::Status Replace(std::span<const VectorArray> copies);
  // Like Replace, but the weights move along and keep their change, as they do with a result.
  absl::Status MoveShared(std::span<const VectorArray> copies);

  // Call it after the arrays and the weights have been written in place.
  void NoteLoaded();

 private:
  SharedWeights(const Config& config, CarriedState& carried)
      : config_(config), backend_(carried.backend()), progress_(carried.progress()) {}

  absl::Status AddArrays();
  // A piece for each tensor in one of the arrays.
  std::vector<Piece> PiecesOf(void* data, DType dtype) const;
  absl::StatusOr<Survey> Run(Sweep sweep, const Sharing& sharing);
  absl::Status TakeChange(float limit);
  // Towards what `strength_` asks for. Returns by how much.
  float MoveLookAhead();
  void NotePeaks();
  // For one tensor of MoveShared.
  absl::Status Follow(size_t tensor, const float* moved);
  // Whether tensors with small changes are boosted. The other methods choose by rules of their own.
  bool boosts() const { return config_.spec.method() == "trim" && !config_.shape.dense(); }
  // Calls visit(address, offset in `window`, size) for each tensor's part of those bytes.
  template <typename Visitor>
  absl::Status ForEachPart(Range window, Visitor visit);

  const Config& config_;
  Backend& backend_;
  Progress& progress_;  // If it boosts, the method's state is the tensors' peaks.
  Sharing sharing_;
  float strength_ = 1;  // See StrengthOfStep.
  std::vector<Buffer> buffers_;
  std::vector<uint64_t> offsets_;
  std::vector<Piece> weights_;
  std::vector<Piece> unsent_;
  std::vector<Piece> shared_;
  std::optional<uint64_t> fingerprint_;  // Of the shared weights.
  // These are from the last sweep that took a change.
  std::vector<uint32_t> changes_;  // The bits of each tensor's largest.
  double distance_ = 0;
  float largest_change_ = 0;  // It is 0 once Absorb has returned it.
  bool detached_ = false;
  bool shown_ = false;
};

}  // namespace thresher
