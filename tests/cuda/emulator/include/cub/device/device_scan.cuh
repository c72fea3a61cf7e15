// Takes the place of CUB's header of this name, whose blocks wait for each other.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <numeric>

namespace cub {

struct DeviceScan {
  // As in CUB, it reports an error that an earlier call has left behind, and overwrites `storage`.
  template <typename T>
  static cudaError_t InclusiveSum(void* storage, size_t& storage_bytes, const T* in, T* out,
                                  int count, cudaStream_t stream) {
    if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) return error;
    const size_t needed_bytes = 1024 + static_cast<size_t>(count) / 64;
    if (storage == nullptr) {
      storage_bytes = needed_bytes;
      return cudaSuccess;
    }
    if (storage_bytes < needed_bytes) return cudaErrorInvalidValue;
    return thresher::emulator::RunOnDevice(stream, [=] {
      std::memset(storage, 0xff, needed_bytes);
      std::inclusive_scan(in, in + count, out);
    });
  }
};

}  // namespace cub
