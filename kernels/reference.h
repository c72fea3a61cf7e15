// Plain scalar versions of every kernel. They define the right answer; only tests run them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/backend.h"

namespace thresher::reference {

std::unique_ptr<Backend> MakeBackend(uint64_t vector_size);

// See kernels/top.h.
Candidates Top(const Gradient& gradient, std::span<const float> residual, Range range,
               uint64_t count);

// See kernels/mean.h.
bool Mean(std::span<const void* const> inputs, uint64_t count, WireType wire, void* out);

}  // namespace thresher::reference
