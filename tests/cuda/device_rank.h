// One rank whose gradient is on a device and is written on a stream of its own.
#pragma once

#include <cstring>

#include "tests/cuda/device_memory.h"

namespace thresher::test {

class DeviceRank {
 public:
  DeviceRank(uint64_t size, int device) : size_(size), device_(device) {
    CheckCuda(cudaSetDevice(device));
    CheckCuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    CheckCuda(cudaMalloc(&data_, size * sizeof(float)));
    CheckCuda(cudaMallocHost(&staged_, size * sizeof(float)));
    CheckCuda(cudaSetDevice(0));
  }
  ~DeviceRank() {
    cudaStreamDestroy(stream_);
    cudaFree(data_);
    cudaFreeHost(staged_);
  }
  DeviceRank(const DeviceRank&) = delete;
  DeviceRank& operator=(const DeviceRank&) = delete;

  cudaStream_t stream() const { return stream_; }

  // Queues the write, and does not wait for it.
  Buffer Write(std::span<const float> values) {
    std::memcpy(staged_, values.data(), values.size_bytes());
    Copy(data_, staged_, cudaMemcpyHostToDevice);
    return Buffer::OnCuda(data_, size_, DType::kFloat32, device_, stream_);
  }

  // Waits for this rank's stream alone.
  std::vector<float> Read() {
    Copy(staged_, data_, cudaMemcpyDeviceToHost);
    CheckCuda(cudaStreamSynchronize(stream_));
    return {static_cast<float*>(staged_), static_cast<float*>(staged_) + size_};
  }

 private:
  void Copy(void* to, const void* from, cudaMemcpyKind kind) const {
    CheckCuda(cudaSetDevice(device_));
    CheckCuda(cudaMemcpyAsync(to, from, size_ * sizeof(float), kind, stream_));
    CheckCuda(cudaSetDevice(0));
  }

  uint64_t size_;
  int device_;
  cudaStream_t stream_ = nullptr;
  void* data_ = nullptr;
  void* staged_ = nullptr;
};

}  // namespace thresher::test
