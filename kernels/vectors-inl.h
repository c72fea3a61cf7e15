// Highway versions of common/values.h and kernels/arithmetic.h. Compiled once for each target.
#if defined(THRESHER_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef THRESHER_VECTORS_INL_H_
#undef THRESHER_VECTORS_INL_H_
#else
#define THRESHER_VECTORS_INL_H_
#endif

#include <hwy/highway.h>

#include "kernels/arithmetic.h"

HWY_BEFORE_NAMESPACE();
namespace thresher::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// At most 16 lanes, so that a mask fits two bytes and the lane count divides 64.
using Floats = hn::CappedTag<float, 16>;
using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;
using FloatVec = hn::Vec<Floats>;
using WordVec = hn::Vec<Words>;

HWY_INLINE FloatVec Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE WordVec SplatWord(uint32_t value) { return hn::Set(Words(), value); }
HWY_INLINE WordVec AsWords(FloatVec v) { return hn::BitCast(Words(), v); }
HWY_INLINE FloatVec AsFloats(WordVec v) { return hn::BitCast(Floats(), v); }

// The processor's own prefetching stops at the end of each page. This address may lie in none.
template <typename T>
HWY_INLINE void FetchAhead(const T* address, uintptr_t distance_bytes = 2048) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + distance_bytes;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(ahead), /*rw=*/0, /*locality=*/2);
}

HWY_INLINE uint64_t MaskBits(hn::Mask<Floats> mask) {
  uint8_t bytes[8] = {};
  hn::StoreMaskBits(Floats(), mask, bytes);
  return uint64_t{bytes[0]} | uint64_t{bytes[1]} << 8;
}

HWY_INLINE WordVec LoadHalves(const void* from) {
  return hn::PromoteTo(Words(), hn::LoadU(Halves(), static_cast<const uint16_t*>(from)));
}

HWY_INLINE void StoreHalves(WordVec v, void* to) {
  const auto as_signed = hn::BitCast(hn::RebindToSigned<Words>(), v);
  hn::StoreU(hn::DemoteTo(Halves(), as_signed), Halves(), static_cast<uint16_t*>(to));
}

HWY_INLINE FloatVec LoadFloats(const float* from) { return hn::LoadU(Floats(), from); }

HWY_INLINE FloatVec LoadFloats(const BFloat16* from) {
  return AsFloats(hn::ShiftLeft<16>(LoadHalves(from)));
}

// Exact for finite values. Not every target keeps Inf and NaN.
HWY_INLINE FloatVec LoadFloats(const Float16* from) {
  const hn::Rebind<hwy::float16_t, Floats> tag;
  return hn::PromoteTo(Floats(), hn::LoadU(tag, reinterpret_cast<const hwy::float16_t*>(from)));
}

// Drops the low kBits bits, to nearest and ties to even. Highway's own conversions truncate.
template <int kBits>
HWY_INLINE WordVec ShiftRounding(WordVec bits) {
  const WordVec odd = hn::And(hn::ShiftRight<kBits>(bits), SplatWord(1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, SplatWord((1U << (kBits - 1)) - 1)), odd));
}

HWY_INLINE void StoreRounded(FloatVec v, float* to) { hn::StoreU(v, Floats(), to); }

HWY_INLINE void StoreRounded(FloatVec v, BFloat16* to) {
  StoreHalves(ShiftRounding<16>(AsWords(v)), to);
}

HWY_INLINE void StoreRounded(FloatVec v, Float16* to) {
  const WordVec sign = hn::ShiftRight<16>(hn::And(AsWords(v), SplatWord(kSignBit)));
  const FloatVec magnitude = hn::Abs(v);
  const WordVec subnormal = hn::Sub(AsWords(hn::Add(magnitude, Splat(0.5F))), AsWords(Splat(0.5F)));
  const WordVec normal =
      ShiftRounding<13>(hn::Sub(AsWords(magnitude), SplatWord((127U - 15U) << 23)));
  const auto is_subnormal = hn::RebindMask(Words(), hn::Lt(magnitude, Splat(0x1p-14F)));
  StoreHalves(hn::Or(sign, hn::IfThenElse(is_subnormal, subnormal, normal)), to);
}

HWY_INLINE FloatVec Saturated(FloatVec v, float limit) {
  return hn::Max(hn::Min(v, Splat(limit)), Splat(-limit));
}

template <typename G>
HWY_INLINE FloatVec Accumulated(const G* gradient, const float* residual, float factor) {
  return Saturated(hn::Add(hn::Mul(LoadFloats(gradient), Splat(factor)), LoadFloats(residual)),
                   kLargest<float>);
}

}  // namespace thresher::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
