// One thread's share of a scan on the CPU.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/simd_passes.h"

namespace thresher {

class alignas(64) CpuScan {
 public:
  void Reset();

  // Checks `piece` for Inf and NaN, and collects its candidates.
  void Add(const SimdPasses& passes, const ScanRule& rule, const Piece& piece,
           const float* residual, float factor);

  // Joins the shares of a scan into its result.
  static void Merge(std::span<CpuScan> shares, const ScanRule& rule, ScanResult& result);

 private:
  // Takes the set bits of the `size` bits at `marks`, which stand for the indices from `begin`.
  template <typename MagnitudeAt>
  void Take(const uint64_t* marks, uint64_t begin, uint64_t size, uint64_t capacity,
            MagnitudeAt magnitude_at);
  template <typename G>
  void Collect(const GradientPasses<G>& passes, const ScanRule& rule, const Piece& piece,
               const float* residual, float factor);

  bool finite_ = true;
  uint64_t count_ = 0;
  Candidates found_;            // Stops growing once count_ exceeds the capacity.
  std::vector<Range> batches_;  // The part of found_ that each piece gave, if any.
};

}  // namespace thresher
