// What happens to one value in a step. Every back end gives exactly these bits, so all of them are
// compiled without fused multiply-add.
#pragma once

#include <type_traits>

#include "common/values.h"

namespace thresher {

// The factors of one step.
struct Scaling {
  float in = 1;   // From the caller's gradient to the residual's units.
  float out = 1;  // From the mean back to the caller's units.
};

// a = c * g + e, kept finite if g is.
THRESHER_PORTABLE float Accumulate(float gradient, float residual, float factor) {
  return Saturate(gradient * factor + residual, kLargest<float>);
}

// The largest contribution that fits both the wire type W and, scaled back, the gradient type G.
// It is a value of W, so that rounding cannot exceed it.
template <typename G, typename W>
THRESHER_PORTABLE float ContributionLimit(Scaling scaling) {
  const float limit = Saturate(kLargest<G> / scaling.out, kLargest<W>);
  return std::is_same_v<W, float> ? limit : FromBits(BitsOf(limit) & 0xffff0000);
}

// What a worker sends for `accumulated`. The difference stays in its residual.
template <typename W>
THRESHER_PORTABLE W Contribution(float accumulated, float limit) {
  return RoundTo<W>(Saturate(accumulated, limit));
}

// What the caller's gradient becomes at a selected index.
template <typename G, typename W>
THRESHER_PORTABLE G Applied(W mean, Scaling scaling) {
  return RoundTo<G>(Saturate(ToFloat(mean) * scaling.out, kLargest<G>));
}

template <typename G>
THRESHER_PORTABLE G NotANumber() {
  if constexpr (std::is_same_v<G, float>) {
    return FromBits(0x7fc00000);
  } else {
    return G{0x7fff};
  }
}

}  // namespace thresher
