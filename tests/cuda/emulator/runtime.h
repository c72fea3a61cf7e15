// A stand-in for the CUDA runtime, with two devices, that is harsher than a GPU:
// - Device memory is unmapped except while a copy or a launch runs, so the host faults on it.
// - Queued work runs as late as the rules allow, so a missing event or a staging buffer that is
//   reused too early gives a wrong answer every time.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

#include "tests/cuda/emulator/grid.h"

namespace thresher::emulator {

struct State {
  uint64_t allocations = 0;
  uint64_t live_bytes = 0;
  uint64_t pinned_bytes = 0;  // Among those.
  uint64_t live_events = 0;
  uint64_t launches = 0;
  uint64_t copied_bytes = 0;
  uint64_t device_synchronisations = 0;
  uint32_t opened_devices = 0;  // A bit for each that has been made current, and so has a context.

  // The devices' clocks advance by these alone.
  float launch_milliseconds = 0;
  float copy_milliseconds = 0;

  // Set these to cause errors.
  uint64_t memory_limit_bytes = UINT64_MAX;
  cudaError_t launch_error = cudaSuccess;
  bool capturing = false;  // Another thread captures a graph, which forbids most queries.
  bool stalled = false;    // No work runs. A call that would block for ever is a fault.

  Schedule schedule;
};

// For use while no other thread is in the runtime.
State& GetState();

// Queues a launch in which every thread calls `kernel`.
cudaError_t Launch(const cudaLaunchConfig_t& config, std::function<void()> kernel);

// Queues `work`, which stands for a library's kernels and can reach the device's memory.
cudaError_t RunOnDevice(cudaStream_t stream, std::function<void()> work);

}  // namespace thresher::emulator
