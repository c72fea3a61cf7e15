// One thread's share of a gather or of a commit on the CPU.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/simd_passes.h"

namespace thresher {

struct CpuSum {
  // Backend::Gather for the selection's values in `share`, which begins at a multiple of kRunBatch.
  // `out` is that of the whole selection.
  absl::Status Gather(const Selection& selection, Range share, void* out) const;

  // Backend::Commit for the vector's values in `share`.
  void Commit(std::span<const Update> updates, Range share) const;

  // Backend::Share for the vector's values in `share`. `gradient` is the weights. If `sharing`
  // holds them it may lack e, and the updates then need not say what was sent.
  void Share(const Sharing& sharing, std::span<const Update> updates, Range share) const;

  // Backend::Scale. `gradient` is the unsent change.
  void Scale(const Selection& selection, float factor) const;

  const SimdPasses& passes;
  const Gradient& gradient;
  float* residual;  // Except for Commit, null stands for zeros.
  uint32_t grain;
  WireType wire;
};

}  // namespace thresher
