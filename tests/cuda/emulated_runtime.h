// A stand-in for the CUDA runtime, with two devices, that is harsher than a GPU:
// - Device memory is unmapped except while a copy or a launch runs, so the host faults on it.
// - Queued work runs as late as the rules allow, so a missing event or a staging buffer that is
//   reused too early gives a wrong answer every time.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace thresher::test {

struct RuntimeState {
  uint64_t allocations = 0;
  uint64_t live_bytes = 0;
  uint64_t launches = 0;
  uint64_t copied_bytes = 0;
  uint64_t device_synchronisations = 0;

  // Set these to cause errors.
  uint64_t memory_limit_bytes = UINT64_MAX;
  cudaError_t launch_error = cudaSuccess;
};

// For use while no other thread is in the runtime.
RuntimeState& EmulatedRuntime();

}  // namespace thresher::test
