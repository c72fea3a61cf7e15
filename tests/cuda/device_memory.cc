#include "tests/cuda/device_memory.h"

#include "kernels/cuda/backend.h"

namespace thresher::test {

void CheckCuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

DeviceMemory::DeviceMemory(std::span<const uint8_t> bytes) : size_(bytes.size()) {
  CheckCuda(cudaMalloc(&data_, size_));
  CheckCuda(cudaMemcpyAsync(data_, bytes.data(), size_, cudaMemcpyHostToDevice, nullptr));
  CheckCuda(cudaStreamSynchronize(nullptr));
}

std::vector<uint8_t> DeviceMemory::Read() {
  std::vector<uint8_t> bytes(size_);
  CheckCuda(cudaDeviceSynchronize());
  CheckCuda(cudaMemcpyAsync(bytes.data(), data_, size_, cudaMemcpyDeviceToHost, nullptr));
  CheckCuda(cudaStreamSynchronize(nullptr));
  return bytes;
}

Subject CudaSubject(const std::string& name) {
  const auto obstacle = [] {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    return error == cudaSuccess ? "" : std::string("no GPU: ") + cudaGetErrorString(error);
  };
  const auto make = [](uint64_t size) {
    absl::StatusOr<std::unique_ptr<Backend>> backend = MakeCudaBackend(size, 0);
    return absl::IsResourceExhausted(backend.status()) ? nullptr : std::move(backend).value();
  };
  return {name, obstacle, make,
          [](std::span<const uint8_t> bytes) { return std::make_unique<DeviceMemory>(bytes); }};
}

}  // namespace thresher::test
