// The passes of a worker's step, wherever its gradient lives.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/pairs.h"
#include "common/range.h"
#include "kernels/candidates.h"
#include "kernels/device_time.h"
#include "kernels/gradient.h"
#include "kernels/selection.h"
#include "kernels/sharing.h"

namespace thresher {

// Asks for the grains in `range` whose magnitude is at least the threshold.
struct ScanRule {
  Range range;
  float threshold = 0;
  uint64_t capacity = 0;  // Bounds the memory that the scan may use.
  // With a key, it asks instead for those where IsMarked(score, threshold, Draw(key, index)), and
  // gives their scores as magnitudes. Only for a grain of 1.
  std::optional<uint64_t> draw_key = std::nullopt;
};

struct ScanResult {
  bool finite = true;  // If not, the count and the candidates mean nothing.
  uint64_t count = 0;  // Exact, also beyond the capacity.
};

// One shard's part of a commit. The arrays are in host memory.
struct Update {
  const Selection* selection = nullptr;
  const void* sent = nullptr;   // The `out` of the selection's Gather, as that has left it.
  const void* means = nullptr;  // In the wire type, and valid.
  // Optional: for each value, what goes back into the residual.
  const float* refunds = nullptr;
  bool copied = false;  // `sent` is only a copy of that `out`, so its address says nothing.
};

// Owns the residual e, which starts at zero. Gradients, the residual and the candidates are in the
// back end's own memory. What crosses this interface is in host memory, and is what goes on the
// wire. Only Commit and Upload change the residual. Not thread-safe.
//
// Pieces and the residual are addressed in values, and all else in grains. A piece begins at a
// multiple of the grain. Values that lie in no piece count as zeros, and are never written.
class Backend {
 public:
  // `num_grains` of `grain` values each.
  Backend(uint64_t num_grains, uint32_t grain) : num_grains_(num_grains), grain_(grain) {}
  virtual ~Backend() = default;

  uint64_t num_grains() const { return num_grains_; }
  uint32_t grain() const { return grain_; }
  Range ValuesOf(Range grains) const { return {grains.begin * grain_, grains.end * grain_}; }
  Range GrainsOf(const Piece& piece) const {
    return {piece.range.begin / grain_, (piece.range.end + grain_ - 1) / grain_};
  }

  // For memory that is used asynchronously. After Borrow, the back end's work follows what is
  // already queued on the buffer's stream. After GiveBack, what is then queued on the borrowed
  // buffers' streams follows the back end's work.
  virtual absl::Status CheckBuffer(const Buffer& /*buffer*/) const { return absl::OkStatus(); }
  virtual absl::Status Borrow(const Buffer& /*buffer*/) { return absl::OkStatus(); }
  virtual absl::Status GiveBack() { return absl::OkStatus(); }
  // The time taken by the asynchronous work that has been seen to finish since the last call.
  virtual DeviceTime TakeDeviceTime() { return {}; }

  // ---- Finding candidates.

  // A scan is fed its gradient in any number of parts, in any order, each piece once and all with
  // one scaling. Scan may return before its work is done. It checks all that it is given for Inf
  // and NaN, also outside the rule's range. BeginScan drops a scan that was not finished.
  virtual absl::Status BeginScan(const ScanRule& rule) = 0;
  virtual absl::Status Scan(const Gradient& part) = 0;
  // The back end then holds all the candidates, or none if their count exceeds the capacity. Any
  // call outside this section and the next may drop them.
  virtual absl::StatusOr<ScanResult> FinishScan() = 0;

  // ---- Making picks of them, for a finite gradient.

  // Makes them the `count` largest in `range`, or all there if there are fewer. Ties go to the
  // lowest index. Looks at the gradient again if fewer are held; otherwise they must be from a scan
  // of this range with one threshold.
  virtual absl::Status KeepLargest(const Gradient& gradient, Range range, uint64_t count) = 0;
  virtual absl::StatusOr<CandidateSummary> Summarise() = 0;
  // These two give them up.
  virtual absl::StatusOr<std::vector<CodedList>> Deal(const Dealing& dealing) = 0;
  virtual absl::StatusOr<Candidates> TakeCandidates() = 0;

  // ---- Summing. Gather and Commit take the whole gradient.

  // Writes this worker's contribution at each selected value to `out`, in the wire type. Fails if
  // the selection's list does not ascend.
  virtual absl::Status Gather(const Gradient& gradient, const Selection& selection, WireType wire,
                              void* out) = 0;

  // Sets e = a and g = 0. Then, at the updates' values, which are all different, takes what was
  // sent out of e, adds any refund to e, and writes the mean into g.
  virtual absl::Status Commit(const Gradient& gradient, std::span<const Update> updates,
                              WireType wire) = 0;

  // ---- A replica's. Its weights are pieces that are not idle.

  // Gives the residual's array away, for a replica that keeps its unsent change in an array of its
  // own and sends that as its gradient. From then on the residual counts as zeros, residual() is
  // null, and Commit must not be called.
  virtual float* TakeResidual() = 0;
  // Zeros, as many as the vector has values, for as long as the back end lives.
  virtual absl::StatusOr<void*> AddArray(ArrayType type) = 0;

  virtual absl::StatusOr<Survey> SweepWeights(Sweep sweep, std::span<const Piece> weights,
                                              const Sharing& sharing) = 0;

  // In place of Commit: does ShareValue at the updates' values, and touches no others.
  // What is taken out of e is what was sent, less any refund.
  virtual absl::Status Share(std::span<const Piece> weights, const Sharing& sharing,
                             std::span<const Update> updates, WireType wire) = 0;

  // Multiplies the selected values of `unsent`, which is fp32 or bf16, by a power of two. Its
  // inverse then restores all but subnormal ones. The selection has a list, which is not checked.
  virtual absl::Status Scale(const Gradient& unsent, const Selection& selection, float factor) = 0;

  // ---- The rest.

  virtual absl::Status FillWithNan(const Gradient& gradient) = 0;

  // Sums the scores of each piece, which are finite, into `out`. An idle piece gives zeros.
  virtual absl::Status SumScores(const Gradient& gradient, std::span<Moments> out) = 0;

  // See kernels/merge.h.
  virtual absl::Status Merge(const Pairs& a, const Pairs& b, Pairs& sum) = 0;

  // In the back end's memory, as are `from` and `to` below.
  virtual float* residual() = 0;
  virtual absl::Status Download(const void* from, std::span<std::byte> out) = 0;
  virtual absl::Status Upload(std::span<const std::byte> bytes, void* to) = 0;

  absl::Status ReadResidual(uint64_t begin, std::span<float> out) {
    return Download(residual() + begin, std::as_writable_bytes(out));
  }
  absl::Status WriteResidual(uint64_t begin, std::span<const float> values) {
    return Upload(std::as_bytes(values), residual() + begin);
  }

 private:
  uint64_t num_grains_;
  uint32_t grain_;
};

}  // namespace thresher
