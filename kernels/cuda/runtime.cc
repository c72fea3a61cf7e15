#include "kernels/cuda/runtime.h"

#include "common/process.h"
#include "common/status.h"

namespace thresher::gpu {

absl::Status ToStatus(cudaError_t error, absl::string_view doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  absl::StatusCode code = absl::StatusCode::kInternal;
  if (error == cudaErrorMemoryAllocation) code = absl::StatusCode::kResourceExhausted;
  if (error == cudaErrorInvalidDevice) code = absl::StatusCode::kInvalidArgument;
  if (error == cudaErrorInsufficientDriver || error == cudaErrorNoDevice) {
    code = absl::StatusCode::kFailedPrecondition;
  }
  return {code, absl::StrFormat("CUDA failed while %s: %s", doing, cudaGetErrorString(error))};
}

DeviceScope::DeviceScope(int device) {
  int current = 0;
  cudaError_t error = cudaGetDevice(&current);
  if (error == cudaSuccess && current != device) {
    error = cudaSetDevice(device);
    // A new thread starts on device 0, and going back there would open a context on it.
    if (error == cudaSuccess && !on_own_thread) previous_ = current;
  }
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  if (error == cudaSuccess) error = cudaThreadExchangeStreamCaptureMode(&mode);
  if (error == cudaSuccess) previous_mode_ = mode;
  if (error != cudaSuccess) status_ = ToStatus(error, absl::StrCat("opening device ", device));
}

DeviceScope::~DeviceScope() {
  if (previous_mode_) cudaThreadExchangeStreamCaptureMode(&*previous_mode_);
  if (previous_ >= 0) cudaSetDevice(previous_);
}

absl::Status CheckPointer(int device, const void* pointer) {
  cudaPointerAttributes attributes{};
  THRESHER_RETURN_IF_ERROR(
      ToStatus(cudaPointerGetAttributes(&attributes, pointer), "looking up a buffer"));
  if (attributes.type == cudaMemoryTypeManaged) return absl::OkStatus();
  if (attributes.type != cudaMemoryTypeDevice) {
    return Invalid("the buffer is said to be on CUDA device %d, but is in host memory", device);
  }
  if (attributes.device != device) {
    return Invalid("the buffer is said to be on CUDA device %d, but is on device %d", device,
                   attributes.device);
  }
  return absl::OkStatus();
}

}  // namespace thresher::gpu
