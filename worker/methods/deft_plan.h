// DEFT's rules for sharing out the work (Yoon and Oh, ICPP 2023).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/range.h"
#include "worker/layout.h"

namespace thresher::deft {

// The tensors, with each that is more than a worker's share cut into n. None is empty.
std::vector<Range> Segments(const Layout& layout, uint32_t world_size);

// Shares `target` among the segments by their norms. Each gets from one value to all of its own.
std::vector<uint64_t> Quotas(std::span<const Range> segments, std::span<const float> norms,
                             uint64_t target);

struct Packing {
  std::vector<std::vector<size_t>> bins;  // One for each worker, in the order of packing.
  std::vector<size_t> common;             // The segments that are sent whole.
};

// Evens out the cost of selecting between the bins.
Packing Pack(std::span<const Range> segments, std::span<const uint64_t> quotas,
             uint32_t world_size);

}  // namespace thresher::deft
