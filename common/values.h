// The floating-point formats. Compiles for the host and for CUDA devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "common/portable.h"
#include "thresher/buffer.h"

namespace thresher {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kExponentBits = 0x7f800000;

// The largest finite value of each format.
template <typename T>
inline constexpr float kLargest = 0x1.fffffep127F;
template <>
inline constexpr float kLargest<BFloat16> = 0x1.fep127F;
template <>
inline constexpr float kLargest<Float16> = 65504.0F;

THRESHER_PORTABLE uint32_t BitsOf(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

THRESHER_PORTABLE float FromBits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

THRESHER_PORTABLE float Magnitude(float value) { return FromBits(BitsOf(value) & ~kSignBit); }

THRESHER_PORTABLE bool IsFinite(float value) {
  return (BitsOf(value) & kExponentBits) != kExponentBits;
}

THRESHER_PORTABLE float Saturate(float value, float limit) {
  const float capped = value > limit ? limit : value;
  return capped < -limit ? -limit : capped;
}

THRESHER_PORTABLE float ToFloat(float value) { return value; }

THRESHER_PORTABLE float ToFloat(BFloat16 value) { return FromBits(uint32_t{value.bits} << 16); }

THRESHER_PORTABLE float ToFloat(Float16 value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t rest = value.bits & 0x7fffU;
  if (rest >= 0x7c00) return FromBits(sign | kExponentBits | (rest << 13));
  if (rest < 0x0400) return FromBits(sign | BitsOf(static_cast<float>(rest) * 0x1p-24F));
  return FromBits(sign | ((rest << 13) + ((127U - 15U) << 23)));
}

// Rounds to nearest, ties to even. |value| must be at most kLargest<T>.
template <typename T>
THRESHER_PORTABLE T RoundTo(float value) {
  return value;
}

// The bits of the nearest float whose lower 16 are zeros.
THRESHER_PORTABLE uint32_t RoundedToUpperHalf(float value) {
  const uint32_t bits = BitsOf(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
}

template <>
THRESHER_PORTABLE BFloat16 RoundTo<BFloat16>(float value) {
  return {static_cast<uint16_t>(RoundedToUpperHalf(value) >> 16)};
}

template <>
THRESHER_PORTABLE Float16 RoundTo<Float16>(float value) {
  const uint32_t sign = (BitsOf(value) & kSignBit) >> 16;
  const float magnitude = Magnitude(value);
  if (magnitude < 0x1p-14F) {
    // Floats next to 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition rounds.
    return {static_cast<uint16_t>(sign | (BitsOf(magnitude + 0.5F) - BitsOf(0.5F)))};
  }
  const uint32_t rebased = BitsOf(magnitude) - ((127U - 15U) << 23);
  return {static_cast<uint16_t>(sign | ((rebased + 0xfff + ((rebased >> 13) & 1)) >> 13))};
}

// The top 16 bits of a magnitude after its sign. Keys order as magnitudes do, 0.4% apart.
THRESHER_PORTABLE uint16_t KeyOf(float magnitude) {
  return static_cast<uint16_t>(BitsOf(magnitude) >> 15);
}
inline float FromKey(uint32_t key) { return FromBits(key << 15); }
inline constexpr uint32_t kLargestKey = 0xfeff;

// Calls `visit` with a value of the C++ type that stands for the format.
template <typename Visitor>
decltype(auto) Dispatch(DType dtype, Visitor&& visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(float{});
}

THRESHER_PORTABLE size_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

}  // namespace thresher
