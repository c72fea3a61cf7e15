// Device memory for tests, through whichever CUDA runtime is linked.
#pragma once

#include <cuda_runtime_api.h>

#include "tests/kernels/subjects.h"

namespace thresher::test {

void CheckCuda(cudaError_t error);

class DeviceMemory final : public Memory {
 public:
  // On the current device.
  explicit DeviceMemory(std::span<const uint8_t> bytes);
  ~DeviceMemory() override { cudaFree(data_); }

  void* data() override { return data_; }
  // Waits for the whole device first.
  std::vector<uint8_t> Read() override;

 private:
  size_t size_;
  void* data_ = nullptr;
};

// The CUDA back end on device 0.
Subject CudaSubject(const std::string& name);

}  // namespace thresher::test
