// The arrays that a back end keeps beside the program's own, and the types of their values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/values.h"

namespace thresher {

// A sign, five bits of exponent and two of mantissa. It holds 0, and the magnitudes from
// kLeastFloat8 to kLargest<Float8>, which span the changes of a weight in training. It is only for
// what speeds training up, where a value that is cut off does no harm.
struct Float8 {
  uint8_t bits;
};

inline constexpr float kLeastFloat8 = 0x1p-27F;
template <>
inline constexpr float kLargest<Float8> = 14;
// Divided by this, a Float8's magnitude has its bits right above kBelowFloat8 in a float.
inline constexpr float kFloat8Scale = 0x1p99F;
inline constexpr int kFloat8Shift = 21;
inline constexpr uint32_t kBelowFloat8 = (1U << kFloat8Shift) - 1;

THRESHER_PORTABLE float ToFloat(Float8 value) {
  return FromBits((value.bits & 0x80U) << 24 | (value.bits & 0x7fU) << kFloat8Shift) * kFloat8Scale;
}

inline constexpr uint32_t kDitherToNearest = uint32_t{1} << 31;

// Rounds a finite value towards 0, after it has added `dither` / 2^32 of the last place. With a
// random dither, the result is right on average.
THRESHER_PORTABLE Float8 CutToFloat8(float value, uint32_t dither = 0) {
  const float size = Saturate(Magnitude(value), kLargest<Float8>);
  const float scaled = (size < kLeastFloat8 ? 0 : size) * (1 / kFloat8Scale);
  const uint32_t rest = (BitsOf(scaled) + (dither >> (32 - kFloat8Shift))) >> kFloat8Shift;
  return {static_cast<uint8_t>((BitsOf(value) & kSignBit) >> 24 | rest)};
}

// Each has the number of its bytes.
enum class ArrayType : uint8_t { kFloat8 = 1, kBFloat16 = 2, kFloat32 = 4 };

THRESHER_PORTABLE size_t SizeOf(ArrayType type) { return static_cast<size_t>(type); }

// For fp32 or bf16.
THRESHER_PORTABLE ArrayType ArrayTypeOf(DType dtype) {
  return dtype == DType::kFloat32 ? ArrayType::kFloat32 : ArrayType::kBFloat16;
}

// Calls `visit` with a value of the C++ type that stands for the format.
template <typename Visitor>
THRESHER_PORTABLE auto Dispatch(ArrayType type, Visitor visit) {
  if (type == ArrayType::kFloat8) return visit(Float8{});
  if (type == ArrayType::kBFloat16) return visit(BFloat16{});
  return visit(float{});
}

// An array with a place for each value of the vector.
struct VectorArray {
  THRESHER_PORTABLE void* At(uint64_t index) const {
    return static_cast<char*>(data) + index * SizeOf(type);
  }

  void* data = nullptr;
  ArrayType type = ArrayType::kFloat32;
};

}  // namespace thresher
