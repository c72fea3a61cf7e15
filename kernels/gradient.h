// A gradient as the kernels see it: pieces of the flat vector, each somewhere in memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "common/range.h"
#include "common/values.h"
#include "kernels/arithmetic.h"

namespace thresher {

struct Piece {
  // The address of the value at `index` of the vector.
  template <typename G>
  G* At(uint64_t index) const {
    return static_cast<G*>(data) + (index - range.begin);
  }

  // The part that lies in `window`, which may be empty.
  Piece Clip(Range window) const {
    Piece part = *this;
    part.range = Intersect(range, window);
    const uint64_t skipped = part.range.begin - range.begin;
    part.data = static_cast<char*>(data) + skipped * SizeOf(dtype);
    if (weights != nullptr) {
      part.weights = static_cast<const char*>(weights) + skipped * SizeOf(weight_dtype);
    }
    return part;
  }

  Range range;
  void* data = nullptr;  // In the back end's memory, which the host may be unable to read.
  DType dtype = DType::kFloat32;
  // An idle piece only receives the result. Its values are ignored, it has no candidates, it
  // contributes zeros, and its residual stays as it is.
  bool idle = false;
  // A scan uses this in place of its own threshold, if it is higher.
  float threshold = 0;
  // Optional, and in the back end's memory too. A value's score is its Importance if there are
  // weights, and otherwise |a|.
  const void* weights = nullptr;
  DType weight_dtype = DType::kFloat32;
  // Scans and KeepLargest see g multiplied by this. What is sent does not change.
  float boost = 1;
  // A fingerprint adds this to the indices, for a back end that has only a part of the vector.
  uint32_t shift = 0;
};

// Calls visit(block) for each part of `piece` between two multiples of `size`, in order.
template <typename Visitor>
void ForEachBlock(const Piece& piece, uint64_t size, Visitor visit) {
  if (piece.range.empty()) return;
  for (uint64_t begin = piece.range.begin / size * size; begin < piece.range.end; begin += size) {
    visit(piece.Clip({begin, begin + size}));
  }
}

struct Gradient {
  // Calls visit(part) for the part of each piece that lies in `window`, in order.
  template <typename Visitor>
  void ForEachPart(Range window, Visitor&& visit) const {
    if (window.empty()) return;
    auto piece = std::partition_point(pieces.begin(), pieces.end(),
                                      [&](const Piece& p) { return p.range.end <= window.begin; });
    for (; piece != pieces.end() && piece->range.begin < window.end; ++piece) {
      visit(piece->Clip(window));
    }
  }

  std::span<const Piece> pieces;  // Ascending, disjoint and not empty ones.
  Scaling scaling;
  bool bare = false;  // For SumScores, without weights: as if the residual were zero.
};

}  // namespace thresher
