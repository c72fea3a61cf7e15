// What a worker carries from step to step: its residual and its progress.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/options.h"
#include "thresher/state.h"
#include "worker/config.h"
#include "worker/step/step.h"

namespace thresher {

// As in "the buffer is ...".
std::string DescribeDevice(std::optional<int> device);

// That of the first which has any values.
std::optional<int> DeviceOf(std::span<const Buffer> buffers);

// What the job's back end needs on a CUDA device, but for the number of that.
CudaOptions CudaOptionsFor(const Config& config);
// On that device, or else on the host.
absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::optional<int> device, CudaOptions options,
                                                     int threads);

// The state without what ties it to one rank of a job of one size.
ClientState WithoutOwner(ClientState state);

class CarriedState {
 public:
  // At step 0, with the zero residual of `backend`, which is the host's. `config` outlives this.
  CarriedState(const Config& config, std::unique_ptr<Backend> backend, Plan first_plan);

  Backend& backend() { return *backend_; }
  Progress& progress() { return progress_; }

  // Where the residual is: on this CUDA device, or else in host memory.
  std::optional<int> device() const { return device_; }
  // Moves the residual to that device, or to the host, between steps. On error, it stays put.
  absl::Status MoveTo(std::optional<int> device);

  // Does nothing once a replica has taken the residual.
  absl::Status ClearResidual();

  // These two count `started`, a finite gradient or none, as part of the residual.
  absl::StatusOr<std::vector<float>> Residual(size_t tensor, const Gradient& started = {});
  absl::StatusOr<ClientState> Save(const Gradient& started = {});
  // Checks all of `state` before it changes anything.
  absl::Status Load(const ClientState& state);

  // The same without the residuals, for a caller that keeps those in another form.
  ClientState SaveProgress() const;
  absl::Status Check(const ClientState& state,
                     absl::FunctionRef<absl::Status()> check_tensors) const;
  void LoadProgress(const ClientState& state);

 private:
  Assignment AssignmentAfter(const ClientState& state) const;

  const Config& config_;
  const Plan first_plan_;
  std::unique_ptr<Backend> backend_;
  std::optional<int> device_;
  Progress progress_;
  bool loaded_ = false;
};

}  // namespace thresher
