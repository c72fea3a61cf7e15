// Highway loops over a gradient in host memory, for the best instruction set that this CPU has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>

#include "kernels/arithmetic.h"

namespace thresher {

// The most values that `find` takes at once, and the room that its results need.
inline constexpr size_t kFindBlock = 2048;
inline constexpr size_t kFindRoom = kFindBlock + 16;
// The most values that `contribute` and `settle` take at once.
inline constexpr size_t kRunBatch = 1024;

// Runs of the vector that all lie in one piece.
template <typename G>
struct RunsInPiece {
  // These two are at `origin` of the vector.
  G* g;
  float* e;  // For `contribute`, null stands for zeros.
  uint64_t origin;
  std::span<const uint64_t> starts;
  size_t length;
};

struct Finds {
  size_t count;
  bool finite;  // Whether all of g is.
};

template <typename G>
struct GradientPasses {
  bool (*all_finite)(const G* g, size_t size);
  // Writes the number, counting from `first`, and the magnitude of each grain that reaches the
  // threshold. The last grain may be short.
  Finds (*find)(const G* g, const float* e, size_t size, float factor, uint32_t grain,
                float threshold, uint32_t first, uint32_t* numbers, float* magnitudes);
  // e = a and g = 0.
  void (*absorb)(G* g, float* e, size_t size, float factor);
  // out = a, saturated at `limit`.
  void (*contribute)(const RunsInPiece<G>& runs, float factor, float limit, float* out);
  // With e holding a: takes what was sent out of e, and writes the means, times `factor`, into g.
  void (*settle)(const RunsInPiece<G>& runs, const float* sent, const float* means, float factor);
};

struct SimdPasses {
  static SimdPasses Best();

  template <typename G>
  const GradientPasses<G>& For() const {
    return std::get<GradientPasses<G>>(by_dtype);
  }

  std::tuple<GradientPasses<float>, GradientPasses<BFloat16>, GradientPasses<Float16>> by_dtype;
};

}  // namespace thresher
