// A replica's weights, and the arrays that tie them to the other workers'.
#pragma once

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
  // Moves the residual to the weights' device, and takes the memory for the arrays there. `config`
  // and `carried` outlive every call.
  static absl::StatusOr<std::unique_ptr<SharedWeights>> Create(const Config& config,
                                                               CarriedState& carried,
                                                               std::span<const Buffer> buffers);

  // After Create, the buffers keep their sizes, types and device.
  absl::Status Bind(std::span<const Buffer> buffers);

  const Sharing& sharing() const { return sharing_; }
  const Buffer& buffer(size_t tensor) const { return buffers_[tensor]; }
  // Of the shared weights, as they were last set.
  uint64_t fingerprint() const { return fingerprint_; }

  absl::StatusOr<uint64_t> FingerprintOfWeights();
  // Makes the weights the shared ones, with nothing unsent and no momentum.
  absl::Status Adopt();
  // The largest magnitude among the shared weights.
  absl::StatusOr<float> LargestShared();
  // Moves the weights' change into the residual, and returns its largest magnitude. If that is not
  // finite, it reverts.
  absl::StatusOr<float> Absorb();
  // Takes the place of a result, after an exchange that was skipped.
  absl::Status ApplyNothing();
  // Whether that has been done, and no result has been applied since.
  bool absorbed() const { return absorbed_; }
  // While this is on, results move the shared weights alone.
  void Hold(bool on) { sharing_.holds_weights = on; }
  bool held() const { return sharing_.holds_weights; }
  // Drops all that is unsent.
  absl::Status Revert();
  // For a step that sends the residual and applies the result. Without arrays it sends nothing.
  // `all` is read when the result is applied, and is as in ForResult.
  Worker::Unsent unsent(const wire::ReplicaStatus& all);

  absl::Status Show();
  absl::Status Hide();
  bool shown() const { return own_weights_.has_value(); }

  // The weights' bytes, with the tensors end to end. While the shared weights are shown, Read gives
  // this worker's own.
  uint64_t size_bytes() const { return offsets_.back(); }
  uint64_t offset_bytes(size_t tensor) const { return offsets_[tensor]; }
  // The longest ranges of them that have one type, in order.
  std::vector<std::pair<DType, Range>> RunsOfOneType() const;
  absl::Status Read(uint64_t offset, std::span<std::byte> out);
  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes);

  // The shared weights and their momentum, as far as it has them.
  std::vector<float*> arrays() const;
  // Sets those from host memory. The weights are still to be reverted.
  absl::Status Replace(std::span<const std::vector<float>> values, uint64_t fingerprint);

  // Revert, after the arrays have been written in place.
  absl::Status RevertToCopied();

  // After the arrays and weights have been written.
  void NoteLoaded(uint64_t fingerprint, bool absorbed);

 private:
  SharedWeights(const Config& config, Backend& backend, std::optional<int> device)
      : config_(config), backend_(backend), device_(device) {}

  absl::Status AddArrays();
  // A piece for each tensor in one of the arrays.
  std::vector<Piece> PiecesOf(float* array, bool idle) const;
  absl::StatusOr<Survey> Run(Sweep sweep);
  // Returns work(), which is ordered with the buffers' streams.
  template <typename Work>
  auto Borrowing(Work work) -> decltype(work());
  // Calls visit(address, offset in `window`, size) for each tensor's part of those bytes.
  template <typename Visitor>
  absl::Status ForEachPart(Range window, Visitor visit);

  const Config& config_;
  Backend& backend_;
  const std::optional<int> device_;
  Sharing sharing_;
  std::vector<Buffer> buffers_;
  std::vector<uint64_t> offsets_;
  std::vector<Piece> weights_;
  std::vector<Piece> residual_;
  std::vector<Piece> shared_;
  uint64_t fingerprint_ = 0;
  bool absorbed_ = false;
  std::optional<std::vector<std::byte>> own_weights_;
};

}  // namespace thresher
