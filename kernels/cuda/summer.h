// The host's side of gathers and commits.
#pragma once

#include <map>
#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace thresher::gpu {

// A gather decodes its selection on the device, and leaves the runs and what was sent in the
// workspace for the commit. Selections that outgrow it are decoded on the host instead, and go
// slice by slice. See Backend for the calls.
class Summer {
 public:
  explicit Summer(Device& device) : device_(device) {}

  absl::Status Gather(const Gradient& gradient, const Selection& selection, WireType wire,
                      void* out);
  absl::Status Commit(const Gradient& gradient, std::span<const Update> updates, WireType wire);
  absl::Status Share(std::span<const Piece> weights, const Sharing& sharing,
                     std::span<const Update> updates, WireType wire);

  absl::Status Scale(const Gradient& unsent, const Selection& selection, float factor);

  // Call it before anything else uses the workspace.
  void Forget();

 private:
  // Some of a selection's runs, after `first` of its values.
  struct Slice {
    std::span<const uint64_t> starts;
    uint64_t first;
    DeviceRuns runs;  // Without arrays.
  };

  using Settle = absl::FunctionRef<cudaError_t(cudaStream_t, const DeviceRuns&)>;

  DeviceRuns ShapeOf(const RunReader& reader, uint64_t num_runs, uint64_t count) const;
  size_t StartsBytes(uint64_t num_runs) const;
  void* StageStarts(std::span<const uint64_t> starts);
  // Stages the update's means and refunds for `runs`, which begin after `first` of its values.
  void StageResults(const Update& update, WireType wire, uint64_t first, DeviceRuns& runs);

  // What Decode needs of the workspace, with the starts.
  size_t DecodingBytes(const Selection& selection, const RunReader& reader) const;
  // Launches the writing of runs.starts.
  absl::Status Decode(const Selection& selection, const DeviceRuns& runs, Mirror<Counter> disorder);
  absl::Status GatherWhole(const Gradient& gradient, const Selection& selection, WireType wire,
                           void* out);
  // Launches the gather, and copies what it has encoded to `out`.
  absl::Status Encode(const Gradient& gradient, const Selection& selection, const DeviceRuns& runs,
                      WireType wire, Mirror<Counter> disorder, Mirror<uint8_t> sent, void* out);
  // Visits each with an empty workspace.
  absl::Status ForEachSlice(const Selection& selection, Stream::Account account,
                            absl::FunctionRef<absl::Status(Slice)> visit);
  // Stages the results of the updates whose runs are still in the workspace, and returns those
  // runs. The other updates go to `later`.
  std::vector<DeviceRuns> StageKept(std::span<const Update> updates, WireType wire,
                                    std::vector<const Update*>& later);
  absl::Status SettleBySlices(const Update& update, WireType wire, Settle settle);

  Device& device_;
  std::map<const void*, DeviceRuns> kept_;  // By each gather's `out`.
  size_t kept_bytes_ = 0;
};

}  // namespace thresher::gpu
