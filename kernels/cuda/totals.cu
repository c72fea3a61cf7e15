// Running totals of an array, by cub::DeviceScan.

// Otherwise CUB links in a profiler's hooks.
#define NVTX_DISABLE

#include <cub/device/device_scan.cuh>

#include "kernels/cuda/passes.h"

namespace thresher::gpu {
namespace {

// With a null `storage`, it only sets `storage_bytes`.
cudaError_t InclusiveSum(void* storage, size_t& storage_bytes, uint64_t* sums, uint32_t count,
                         cudaStream_t stream) {
  // CUB would report an error that other code has left behind as its own.
  cudaGetLastError();
  return cub::DeviceScan::InclusiveSum(storage, storage_bytes, sums, sums, static_cast<int>(count),
                                       stream);
}

}  // namespace

cudaError_t SizeRunningTotals(uint32_t count, size_t& storage_bytes) {
  return InclusiveSum(nullptr, storage_bytes, nullptr, count, nullptr);
}

// CUB does not name its kernels, so only running them loads them.
cudaError_t LoadRunningTotals(cudaStream_t stream, PrefixSpace space) {
  const cudaError_t error = cudaMemsetAsync(space.sums, 0, sizeof(uint64_t), stream);
  return error == cudaSuccess ? LaunchRunningTotals(stream, space, 1) : error;
}

cudaError_t LaunchRunningTotals(cudaStream_t stream, PrefixSpace space, uint32_t count) {
  return InclusiveSum(space.storage, space.storage_bytes, space.sums, count, stream);
}

}  // namespace thresher::gpu
