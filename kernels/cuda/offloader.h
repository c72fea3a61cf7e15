// Sweeps arrays that are kept in host memory, by moving them through the workspace in chunks.
#pragma once

#include <array>
#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/passes.h"
#include "kernels/cuda/workspace.h"

namespace thresher::gpu {

// Chunks take turns on three streams. So while one is swept, the next is on its way to the device
// and the last is on its way back, and the bus is busy in both directions.
class Offloader {
 public:
  // The least that Absorb needs of the workspace.
  static constexpr size_t kLeastBytes =
      size_t{3} * kTileSize * (2 * sizeof(float) + sizeof(BFloat16));

  Offloader() = default;
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;
  ~Offloader();

  absl::Status Open();

  // Does LaunchAbsorb for all of `weights`, as if on `stream`. `entries` are the host's copy of its
  // pieces. Takes what is left of the workspace.
  cudaError_t Absorb(cudaStream_t stream, Workspace& workspace,
                     std::span<const DevicePiece> entries, const DeviceGradient& weights,
                     const Sharing& sharing, const DeviceSurvey& survey);

 private:
  cudaError_t Order(cudaStream_t earlier, cudaStream_t later);

  std::array<cudaStream_t, 3> lanes_ = {};
  cudaEvent_t order_ = nullptr;
};

}  // namespace thresher::gpu
