// One thread's share of a scan on the CPU.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/backend.h"
#include "kernels/simd_passes.h"

namespace thresher {

class alignas(64) CpuScan {
 public:
  // `passes` outlives this.
  CpuScan(const SimdPasses& passes, uint32_t grain) : passes_(passes), grain_(grain) {}

  // A null residual stands for zeros.
  void Reset(const ScanRule& rule, const float* residual);

  // Checks `piece` for Inf and NaN, and collects its candidates.
  void Add(const Piece& piece, float factor);

  // Joins the shares of a scan, and moves their candidates to `found`.
  static ScanResult Merge(std::span<CpuScan> shares, Candidates& found);

 private:
  // For at most kFindBlock values, all in the rule's range.
  template <typename G>
  void Collect(const Piece& block, float factor);
  void CloseGroup();

  const SimdPasses& passes_;
  const float* residual_ = nullptr;
  uint32_t grain_;
  ScanRule rule_;
  ScanResult result_;
  Candidates found_;        // Stops growing once the count exceeds the capacity.
  Candidates::Group open_;  // Keeps its memory. Groups are copies of it, which have none to spare.
  uint64_t open_end_ = 0;   // The grain after those that it has seen.
};

}  // namespace thresher
