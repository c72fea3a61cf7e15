// The CUDA back end on device 0, through whichever runtime is linked.
#include "tests/kernels/subjects.h"

#include "kernels/cuda/backend.h"
#include "tests/cuda/device_memory.h"

namespace thresher::test {
namespace {

std::string Obstacle() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  return error == cudaSuccess ? "" : std::string("no GPU: ") + cudaGetErrorString(error);
}

Subject WithRoomFor(const std::string& name, uint64_t selected, bool offload) {
  const auto make = [=](uint64_t size, uint32_t grain) {
    absl::StatusOr<std::unique_ptr<Backend>> backend =
        MakeCudaBackend({.num_grains = size,
                         .grain = grain,
                         .selected = std::min(selected, size),
                         .pieces = 1000,
                         .offload = offload});
    return absl::IsResourceExhausted(backend.status()) ? nullptr : std::move(backend).value();
  };
  return {name, Obstacle, make,
          [](std::span<const uint8_t> bytes) { return std::make_unique<DeviceMemory>(bytes); }};
}

}  // namespace

// In the second, large calls outgrow the scratch memory and go by windows, and the arrays are in
// host memory.
std::vector<Subject> Subjects() {
  return {WithRoomFor("Roomy", 500'000, false), WithRoomFor("Cramped", 1, true)};
}

}  // namespace thresher::test
