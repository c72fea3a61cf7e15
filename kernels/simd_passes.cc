#include "kernels/simd_passes.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_passes.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thresher::HWY_NAMESPACE {

// Works on the raw bits: adding 1 to an exponent of all ones carries into the sign's place.
template <typename G>
bool AllFinite(const G* g, size_t size) {
  using Bits = hwy::UnsignedFromSize<sizeof(G)>;
  const hn::ScalableTag<Bits> tag;
  constexpr auto kSign = static_cast<Bits>(Bits{1} << (8 * sizeof(G) - 1));
  constexpr auto kExponentOne = static_cast<Bits>(std::is_same_v<G, Float16> ? 0x400 : kSign >> 8);
  const auto exponent = hn::Set(tag, static_cast<Bits>(kSign - kExponentOne));
  const auto one = hn::Set(tag, kExponentOne);
  const size_t lanes = hn::Lanes(tag);
  const auto* bits = reinterpret_cast<const Bits*>(g);
  auto carries = hn::Zero(tag);
  // One core reads memory faster from several places at once than from one.
  constexpr size_t kStreams = 4;
  const size_t stride = size / (kStreams * lanes) * lanes;
  for (size_t at = 0; at < stride; at += lanes) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const auto loaded = hn::LoadU(tag, bits + stream * stride + at);
      carries = hn::Or(carries, hn::Add(hn::And(loaded, exponent), one));
    }
  }
  size_t i = kStreams * stride;
  bool finite = hn::AllFalse(tag, hn::TestBit(carries, hn::Set(tag, kSign)));
  for (; i < size; ++i) finite &= IsFinite(ToFloat(g[i]));
  return finite;
}

template <typename G>
void Mark(const G* g, const float* e, size_t size, float factor, float threshold, uint64_t* marks) {
  const size_t lanes = hn::Lanes(Floats());
  size_t i = 0;
  for (; i + 64 <= size; i += 64) {
    uint64_t word = 0;
    HWY_UNROLL(8)
    for (size_t bit = 0; bit < 64; bit += lanes) {
      const FloatVec magnitude = hn::Abs(Accumulated(g + i + bit, e + i + bit, factor));
      word |= MaskBits(hn::Ge(magnitude, Splat(threshold))) << bit;
    }
    marks[i / 64] = word;
  }
  if (i < size) marks[i / 64] = 0;
  for (; i < size; ++i) {
    const bool marked = Magnitude(Accumulate(ToFloat(g[i]), e[i], factor)) >= threshold;
    marks[i / 64] |= static_cast<uint64_t>(marked) << (i % 64);
  }
}

template <typename G>
void Absorb(G* g, float* e, size_t size, float factor) {
  const size_t lanes = hn::Lanes(Floats());
  size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
    StoreRounded(Accumulated(g + i, e + i, factor), e + i);
    StoreRounded(Splat(0), g + i);
  }
  for (; i < size; ++i) {
    e[i] = Accumulate(ToFloat(g[i]), e[i], factor);
    g[i] = {};
  }
}

template <typename G, typename W>
void Contribute(const G* g, const float* e, size_t size, Scaling scaling, W* out) {
  const size_t lanes = hn::Lanes(Floats());
  const float limit = ContributionLimit<G, W>(scaling);
  size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
    StoreRounded(Saturated(Accumulated(g + i, e + i, scaling.in), limit), out + i);
  }
  for (; i < size; ++i) {
    out[i] = Contribution<W>(Accumulate(ToFloat(g[i]), e[i], scaling.in), limit);
  }
}

template <typename G, typename W>
void Settle(G* g, float* e, size_t size, Scaling scaling, const W* means) {
  const size_t lanes = hn::Lanes(Floats());
  const float limit = ContributionLimit<G, W>(scaling);
  size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
    const FloatVec accumulated = LoadFloats(e + i);
    StoreRounded(hn::Sub(accumulated, Rounded<W>(Saturated(accumulated, limit))), e + i);
    StoreRounded(Saturated(hn::Mul(LoadFloats(means + i), Splat(scaling.out)), kLargest<G>), g + i);
  }
  for (; i < size; ++i) {
    e[i] -= ToFloat(Contribution<W>(e[i], limit));
    g[i] = Applied<G>(means[i], scaling);
  }
}

template <typename G>
GradientPasses<G> PassesFor() {
  return {
      AllFinite<G>,
      Mark<G>,
      Absorb<G>,
      {{Contribute<G, float>, Settle<G, float>}, {Contribute<G, BFloat16>, Settle<G, BFloat16>}}};
}

SimdPasses TargetPasses() {
  return {{PassesFor<float>(), PassesFor<BFloat16>(), PassesFor<Float16>()}};
}

}  // namespace thresher::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thresher {

HWY_EXPORT(TargetPasses);

SimdPasses SimdPasses::Best() { return HWY_DYNAMIC_DISPATCH(TargetPasses)(); }

}  // namespace thresher
#endif
