#include "kernels/simd_passes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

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
      FetchAhead(bits + stream * stride + at);
      carries = hn::Or(carries, hn::Add(hn::And(loaded, exponent), one));
    }
  }
  size_t i = kStreams * stride;
  for (; i + lanes <= size; i += lanes) {
    carries = hn::Or(carries, hn::Add(hn::And(hn::LoadU(tag, bits + i), exponent), one));
  }
  bool finite = hn::AllFalse(tag, hn::TestBit(carries, hn::Set(tag, kSign)));
  for (; i < size; ++i) finite &= IsFinite(ToFloat(g[i]));
  return finite;
}

// For each byte, the places of its bits that are set, as eight fields of 16 bits.
constexpr auto kPlaces = [] {
  std::array<std::array<uint64_t, 2>, 256> places = {};
  for (uint32_t byte = 0; byte < places.size(); ++byte) {
    for (uint64_t bit = 0, count = 0; bit < 8; ++bit) {
      if ((byte >> bit & 1) == 0) continue;
      places[byte][count / 4] |= bit << (count % 4 * 16);
      ++count;
    }
  }
  return places;
}();

// Notes the places of the magnitudes that reach a threshold, without a branch: the next ones
// overwrite what does not. Highway's Compress would do, but some releases copy a table for each
// use.
struct Sieve {
  HWY_INLINE void Take(FloatVec own, size_t place) {
    StoreRounded(own, all + place);
    const uint64_t passing = MaskBits(hn::Ge(own, Splat(threshold)));
    for (size_t lane = 0; lane < hn::Lanes(Floats()); lane += 8) {
      const auto byte = static_cast<uint8_t>(passing >> lane);
      const uint64_t base = (place + lane) * 0x0001000100010001;
      const std::array<uint64_t, 2> fields = {kPlaces[byte][0] + base, kPlaces[byte][1] + base};
      std::memcpy(places + count, fields.data(), sizeof(fields));
      count += static_cast<size_t>(std::popcount(byte));
    }
  }
  HWY_INLINE void TakeOne(float own, size_t place) {
    all[place] = own;
    places[count] = static_cast<uint16_t>(place);
    count += own >= threshold ? 1 : 0;
  }

  float threshold;
  float* all;
  uint16_t* places;
  size_t count = 0;
};

template <uint32_t kGrain, typename G>
HWY_NOINLINE FloatVec Subtree(const G* g, const float* e, float factor, FloatVec& zero_if_finite);

// For a vector of grains: a itself if the grain is 1, and otherwise the sums of squares.
template <uint32_t kGrain, bool kSquared, typename G>
HWY_INLINE FloatVec Tree(const G* g, const float* e, float factor, FloatVec& zero_if_finite) {
  if constexpr (kGrain == 1) {
    FetchAhead(g);
    FetchAhead(e);
    zero_if_finite = hn::Add(zero_if_finite, hn::Sub(LoadFloats(g), LoadFloats(g)));
    const FloatVec a = Accumulated(g, e, factor);
    return kSquared ? hn::Mul(a, a) : a;
  } else {
    const size_t half = kGrain / 2 * hn::Lanes(Floats());
    FloatVec left;
    FloatVec right;
    // Inlined whole, the largest trees take clang many minutes to compile with sanitizers.
    if constexpr (kGrain > 8) {
      left = Subtree<kGrain / 2>(g, e, factor, zero_if_finite);
      right = Subtree<kGrain / 2>(g + half, e + half, factor, zero_if_finite);
    } else {
      left = Tree<kGrain / 2, true>(g, e, factor, zero_if_finite);
      right = Tree<kGrain / 2, true>(g + half, e + half, factor, zero_if_finite);
    }
#if HWY_TARGET == HWY_SCALAR
    return hn::Add(left, right);
#else
    return hn::Add(hn::ConcatEven(Floats(), right, left), hn::ConcatOdd(Floats(), right, left));
#endif
  }
}

template <uint32_t kGrain, typename G>
HWY_NOINLINE FloatVec Subtree(const G* g, const float* e, float factor, FloatVec& zero_if_finite) {
  return Tree<kGrain, true>(g, e, factor, zero_if_finite);
}

template <uint32_t kGrain, typename G>
Finds FindGrains(const G* g, const float* e, size_t size, float factor, Sieve sieve) {
  const size_t stride = kGrain * hn::Lanes(Floats());
  FloatVec zero_if_finite = Splat(0);
  size_t i = 0;
  for (; i + stride <= size; i += stride) {
    const FloatVec root = Tree<kGrain, false>(g + i, e + i, factor, zero_if_finite);
    sieve.Take(kGrain == 1 ? hn::Abs(root) : hn::Sqrt(hn::Min(root, Splat(kLargest<float>))),
               i / kGrain);
  }
  const size_t checked = std::is_same_v<G, Float16> ? 0 : i;  // See LoadFloats.
  for (; i < size; i += kGrain) {
    float values[kGrain] = {};
    for (size_t j = i; j < std::min<size_t>(i + kGrain, size); ++j) {
      values[j - i] = Accumulate(ToFloat(g[j]), e[j], factor);
    }
    sieve.TakeOne(GrainMagnitude(values, kGrain), i / kGrain);
  }
  return {sieve.count, hn::AllTrue(Floats(), hn::Eq(zero_if_finite, Splat(0))) &&
                           AllFinite(g + checked, size - checked)};
}

template <typename G>
Finds Find(const G* g, const float* e, size_t size, float factor, uint32_t grain, float threshold,
           uint32_t first, uint32_t* numbers, float* magnitudes) {
  static constexpr std::array kByGrain = {FindGrains<1, G>, FindGrains<2, G>,  FindGrains<4, G>,
                                          FindGrains<8, G>, FindGrains<16, G>, FindGrains<32, G>,
                                          FindGrains<64, G>};
  HWY_ALIGN float all[kFindBlock];
  uint16_t places[kFindRoom];
  const Finds finds = kByGrain.at(static_cast<size_t>(std::countr_zero(grain)))(
      g, e, size, factor, {threshold, all, places});
  for (size_t i = 0; i < finds.count; ++i) {
    numbers[i] = first + places[i];
    magnitudes[i] = all[places[i]];
  }
  return finds;
}

template <typename G>
void Absorb(G* g, float* e, size_t size, float factor) {
  const size_t lanes = hn::Lanes(Floats());
  size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
    FetchAhead(g + i);
    FetchAhead(e + i);
    StoreRounded(Accumulated(g + i, e + i, factor), e + i);
    StoreRounded(Splat(0), g + i);
  }
  for (; i < size; ++i) {
    e[i] = Accumulate(ToFloat(g[i]), e[i], factor);
    g[i] = {};
  }
}

// The two below move short runs to or from one array, where whole vectors do the arithmetic. A
// kLength of 0 stands for any.
template <size_t kLength, typename G>
void ContributeRuns(const RunsInPiece<G>& runs, float factor, float limit, float* out) {
  const auto [g, e, origin, starts, any_length] = runs;
  const size_t length = kLength > 0 ? kLength : any_length;
  // Into the second cache, which can have more lines under way than the first.
  const auto fetch = [&runs](size_t run) {
    __builtin_prefetch(runs.g + (runs.starts[run] - runs.origin), /*rw=*/0, /*locality=*/2);
    if (runs.e == nullptr) return;
    __builtin_prefetch(runs.e + (runs.starts[run] - runs.origin), /*rw=*/0, /*locality=*/2);
  };
  constexpr size_t kAhead = 96;
  for (size_t run = 0; run < std::min(kAhead, starts.size()); ++run) fetch(run);
  G gradient[kRunBatch];
  for (size_t run = 0; run < starts.size(); ++run) {
    if (run + kAhead < starts.size()) fetch(run + kAhead);
    std::memcpy(gradient + run * length, g + (starts[run] - origin), length * sizeof(G));
    if (e == nullptr) continue;
    std::memcpy(out + run * length, e + (starts[run] - origin), length * sizeof(float));
  }
  const size_t size = starts.size() * length;
  if (e == nullptr) std::fill_n(out, size, 0.0F);
  const size_t lanes = hn::Lanes(Floats());
  size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
    StoreRounded(Saturated(Accumulated(gradient + i, out + i, factor), limit), out + i);
  }
  for (; i < size; ++i) out[i] = Saturate(Accumulate(ToFloat(gradient[i]), out[i], factor), limit);
}

HWY_INLINE void Subtract(float* HWY_RESTRICT e, const float* HWY_RESTRICT sent, size_t size) {
  for (size_t i = 0; i < size; ++i) e[i] -= sent[i];
}

template <size_t kLength, typename G>
void SettleRuns(const RunsInPiece<G>& runs, const float* sent, const float* means, float factor) {
  const auto [g, e, origin, starts, any_length] = runs;
  const size_t length = kLength > 0 ? kLength : any_length;
  const size_t size = starts.size() * length;
  const size_t lanes = hn::Lanes(Floats());
  G applied[kRunBatch];
  size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
    StoreRounded(Saturated(hn::Mul(LoadFloats(means + i), Splat(factor)), kLargest<G>),
                 applied + i);
  }
  for (; i < size; ++i) applied[i] = Applied<G>(means[i], {.out = factor});
  for (size_t run = 0; run < starts.size(); ++run) {
    Subtract(e + (starts[run] - origin), sent + run * length, length);
    std::memcpy(g + (starts[run] - origin), applied + run * length, length * sizeof(G));
  }
}

template <typename G>
void Contribute(const RunsInPiece<G>& runs, float factor, float limit, float* out) {
  switch (runs.length) {
    case 1: return ContributeRuns<1>(runs, factor, limit, out);
    case 4: return ContributeRuns<4>(runs, factor, limit, out);
    case 8: return ContributeRuns<8>(runs, factor, limit, out);
    default: return ContributeRuns<0>(runs, factor, limit, out);
  }
}

template <typename G>
void Settle(const RunsInPiece<G>& runs, const float* sent, const float* means, float factor) {
  switch (runs.length) {
    case 1: return SettleRuns<1>(runs, sent, means, factor);
    case 4: return SettleRuns<4>(runs, sent, means, factor);
    case 8: return SettleRuns<8>(runs, sent, means, factor);
    default: return SettleRuns<0>(runs, sent, means, factor);
  }
}

template <typename G>
GradientPasses<G> PassesFor() {
  return {AllFinite<G>, Find<G>, Absorb<G>, Contribute<G>, Settle<G>};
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
