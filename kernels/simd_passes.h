// Highway loops over contiguous values, for the best instruction set that this CPU has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>

#include "kernels/arithmetic.h"

namespace thresher {

// For gradients of type G and values of type W on the wire.
template <typename G, typename W>
struct WirePasses {
  // out = the contribution of a.
  void (*contribute)(const G* g, const float* e, size_t size, Scaling scaling, W* out);
  // With e holding a: takes the contribution out of e, and writes the means into g.
  void (*settle)(G* g, float* e, size_t size, Scaling scaling, const W* means);
};

template <typename G>
struct GradientPasses {
  template <typename W>
  const WirePasses<G, W>& For() const {
    return std::get<WirePasses<G, W>>(by_wire);
  }

  bool (*all_finite)(const G* g, size_t size);
  // Sets bit i of the ceil(size / 64) words at `marks` if |a[i]| >= threshold; clears the others.
  void (*mark)(const G* g, const float* e, size_t size, float factor, float threshold,
               uint64_t* marks);
  // e = a and g = 0.
  void (*absorb)(G* g, float* e, size_t size, float factor);
  std::tuple<WirePasses<G, float>, WirePasses<G, BFloat16>> by_wire;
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
