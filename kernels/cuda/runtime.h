// The CUDA runtime's errors and its current device.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "absl/status/status.h"

namespace thresher::gpu {

// `error` as a status. Also clears it from cudaGetLastError, where other code would find it.
absl::Status ToStatus(cudaError_t error, absl::string_view doing);

// Makes a device current, and then puts the caller's back. Meanwhile this thread's calls are
// allowed even if the program is capturing a CUDA graph, since none of them touches the captured
// stream.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  const absl::Status& status() const { return status_; }

 private:
  int previous_ = -1;  // Negative if there is nothing to put back.
  std::optional<cudaStreamCaptureMode> previous_mode_;
  absl::Status status_;
};

// Fails unless kernels on `device` can use `pointer`.
absl::Status CheckPointer(int device, const void* pointer);

}  // namespace thresher::gpu
