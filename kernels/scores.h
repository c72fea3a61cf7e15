// Highway passes over the scores of a piece in host memory. `residual` is the whole vector's.
#pragma once

#include <cstdint>

#include "kernels/gradient.h"

namespace thresher {

inline constexpr uint64_t kScoreBlock = 2048;

// The residual's values for a block of at most that size. A null residual stands for zeros.
inline const float* ResidualAt(const float* residual, const Piece& block) {
  static constexpr float kZeros[kScoreBlock] = {};
  return residual != nullptr ? residual + block.range.begin : kZeros;
}

// For a piece of at most kScoreBlock values. Writes its scores, and zeros up to a multiple of 64.
// Sets bit i of `marks` if value i is marked, and clears the other bits of those words. The
// threshold is the piece's.
void MarkByDraw(const Piece& block, const float* residual, float factor, uint64_t key,
                float* scores, uint64_t* marks);

// For a piece of at most kMomentChunk values. A null `residual` stands for zeros.
Moments SumChunk(const Piece& chunk, const float* residual, float factor);

}  // namespace thresher
