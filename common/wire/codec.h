// How values travel: a codec for each wire type. Compiles for the host and for CUDA devices.
//
// A codec turns each block of kBlockValues floats into kBlockBytes. It has:
//   Limit(wanted)           the largest magnitude to encode, if the result should fit `wanted`
//   Encode(values, block)   for values within a Limit
//   At(block, row, column)  value number row * kRowValues + column
//   IsValid(block)          whether it is safe to decode and add; all that Encode gives is
//
// Sums within a block are of integers, so their order does not matter and compilers vectorise them.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/invariant.h"
#include "common/values.h"

namespace thresher {

// bf16 and fp32: each value stands alone.
template <typename W>
struct WideCodec {
  static constexpr uint32_t kBlockValues = 1;
  static constexpr uint32_t kRowValues = 1;
  static constexpr uint32_t kBlockBytes = sizeof(W);
  using Value = W;

  // A value of W, so that rounding cannot exceed it. GCC 12 can lose a mask of 0xffff0000 here.
  THRESHER_PORTABLE static float Limit(float wanted) {
    const float limit = Saturate(wanted, kLargest<W>);
    return std::is_same_v<W, float> ? limit : FromBits(BitsOf(limit) & 0x7fff0000);
  }
  THRESHER_PORTABLE static void Encode(const float* __restrict values, uint8_t* __restrict block) {
    *reinterpret_cast<W*>(block) = RoundTo<W>(*values);
  }
  THRESHER_PORTABLE static float At(const uint8_t* block, uint32_t /*row*/, uint32_t /*column*/) {
    return ToFloat(*reinterpret_cast<const W*>(block));
  }
  THRESHER_PORTABLE static bool IsValid(const uint8_t* block) { return IsFinite(At(block, 0, 0)); }
};

// What the narrow codecs share: 32 values of kBits, after a header of 16 bits.
template <uint32_t kBits>
struct NarrowBlock {
  static constexpr uint32_t kBlockValues = 32;
  static constexpr uint32_t kRowValues = 16;
  static constexpr uint32_t kBlockBytes = 2 + kBlockValues * kBits / 8;

  THRESHER_PORTABLE static float Limit(float wanted) { return Saturate(wanted, kMostDecoded / 2); }

 protected:
  // So that the sum over the most workers is finite.
  static constexpr float kMostDecoded = 0x1p113F;
  // A block of smaller values is sent as zeros, so that no scale or its inverse leaves the range.
  static constexpr float kLeastEncoded = 0x1p-100F;

  THRESHER_PORTABLE static uint32_t HeaderOf(const uint8_t* block) {
    return block[0] | uint32_t{block[1]} << 8;
  }
  THRESHER_PORTABLE static void SetHeader(uint32_t header, uint8_t* block) {
    block[0] = static_cast<uint8_t>(header);
    block[1] = static_cast<uint8_t>(header >> 8);
  }

  THRESHER_PORTABLE static float LargestOf(const float* values) {
    int32_t largest = 0;
    for (uint32_t i = 0; i < kBlockValues; ++i) {
      const auto bits = static_cast<int32_t>(BitsOf(values[i]) & ~kSignBit);
      largest = bits > largest ? bits : largest;
    }
    return FromBits(static_cast<uint32_t>(largest));
  }

  // Ties go to even. Floats next to 1.5 * 2^23 are 1 apart, so the addition rounds.
  THRESHER_PORTABLE static int32_t Nearest(float small) {
    return static_cast<int32_t>(BitsOf(small + 0x1.8p23F) - BitsOf(0x1.8p23F));
  }
};

// int8 and int4: whole multiples of a bf16 unit, of which the block's largest value is the most.
template <uint32_t kBits>
struct UniformCodec : NarrowBlock<kBits> {
  using Base = NarrowBlock<kBits>;
  static constexpr uint32_t kMostUnits = (1U << (kBits - 1)) - 1;

  THRESHER_PORTABLE static void Encode(const float* __restrict values, uint8_t* __restrict block) {
    const float largest = Base::LargestOf(values);
    const bool zero = largest < Base::kLeastEncoded;
    const BFloat16 unit = RoundTo<BFloat16>(zero ? 0 : largest / kMostUnits);
    const float inverse = zero ? 0 : 1 / ToFloat(unit);
    Base::SetHeader(unit.bits, block);
    for (uint32_t column = 0; column < Base::kRowValues; ++column) {
      const auto first = static_cast<uint32_t>(Base::Nearest(values[column] * inverse));
      const auto second = static_cast<uint32_t>(Base::Nearest(values[16 + column] * inverse));
      if constexpr (kBits == 8) {
        block[2 + column] = static_cast<uint8_t>(first);
        block[18 + column] = static_cast<uint8_t>(second);
      } else {
        block[2 + column] = static_cast<uint8_t>((first & 15) | second << 4);
      }
    }
  }

  THRESHER_PORTABLE static float At(const uint8_t* block, uint32_t row, uint32_t column) {
    const uint32_t field = kBits == 8 ? block[2 + 16 * row + column] : block[2 + column] >> 4 * row;
    const int32_t units = static_cast<int32_t>(field << (32 - kBits)) >> (32 - kBits);
    return static_cast<float>(units) * FromBits(Base::HeaderOf(block) << 16);
  }

  THRESHER_PORTABLE static bool IsValid(const uint8_t* block) {
    return Base::HeaderOf(block) <= BitsOf(Base::kMostDecoded / (kMostUnits + 1)) >> 16;
  }
};

// int2: a sign, and one of two levels. Gradients have heavy tails, which evenly spaced levels fit
// badly, so the header holds both: the outer in 12 bits, and the inner in sixteenths of that.
//
// In a block that holds a zero, the inner level is zero. So a weight that no worker changes, such
// as a pruned one, never moves.
struct TwoLevelCodec : NarrowBlock<2> {
  THRESHER_PORTABLE static void Encode(const float* __restrict values, uint8_t* __restrict block) {
    const float largest = LargestOf(values);
    if (largest < kLeastEncoded) {
      memset(block, 0, kBlockBytes);
      return;
    }
    const float to_units = kUnits / largest;
    int32_t sum = 0;
    int32_t squares = 0;
    uint32_t signs = 0;
    uint32_t zeros = 0;
    for (uint32_t i = 0; i < kBlockValues; ++i) {
      const int32_t units = Nearest(Magnitude(values[i]) * to_units);
      sum += units;
      squares += units * units;
      signs |= BitsOf(values[i]) >> 31 << i;
      zeros |= BitsOf(values[i]) << 1 == 0 ? 1U : 0U;
    }
    memcpy(block + 2, &signs, sizeof(signs));
    if (zeros != 0) return EncodeBesideZero(values, to_units, squares, block);
    // Outer values reach the block's RMS, and 0.4 of its largest.
    const int32_t mean_square = (squares + 31) / 32;
    const int32_t least_square = mean_square > kLeastOuter ? mean_square : kLeastOuter;
    int32_t outer_sum = 0;
    int32_t num_outer = 0;
    uint32_t outers = 0;
    for (uint32_t i = 0; i < kBlockValues; ++i) {
      const int32_t units = Nearest(Magnitude(values[i]) * to_units);
      const int32_t outer = units * units >= least_square ? 1 : 0;
      outer_sum += units & -outer;
      num_outer += outer;
      outers |= static_cast<uint32_t>(outer) << i;
    }
    const int32_t inner_sum = sum - outer_sum;
    const int32_t num_inner = num_outer < 32 ? 32 - num_outer : 1;
    const int32_t nearest = Nearest(static_cast<float>(16 * inner_sum * num_outer) /
                                    static_cast<float>(outer_sum * num_inner));
    const int32_t ratio = nearest < 15 ? nearest : 15;
    // With this level, all of the error is at right angles to the block. Each group's own mean
    // would shorten the block by a tenth, and nothing gives a mean's loss back.
    const float level = 16 * static_cast<float>(squares) /
                        (static_cast<float>(16 * outer_sum + ratio * inner_sum) * to_units);
    SetLevels(level, static_cast<uint32_t>(ratio), outers, block);
  }

  THRESHER_PORTABLE static float At(const uint8_t* block, uint32_t row, uint32_t column) {
    const uint32_t header = HeaderOf(block);
    const uint32_t negative = (HeaderOf(block + 2 + size_t{2} * row) >> column) & 1;
    const uint32_t outer = (HeaderOf(block + 6 + size_t{2} * row) >> column) & 1;
    // Without a branch, which would keep a row from being vectorised.
    const auto sixteenths = static_cast<int32_t>((header & 15 & (outer - 1)) | outer << 4);
    const float level = FromBits(header >> 4 << 19) / 16 * static_cast<float>(sixteenths);
    return FromBits(BitsOf(level) | negative << 31);
  }

  THRESHER_PORTABLE static bool IsValid(const uint8_t* block) {
    return HeaderOf(block) >> 4 <= BitsOf(kMostDecoded) >> 19;
  }

 private:
  static constexpr float kUnits = 1024;  // In the largest value.
  static constexpr int32_t kLeastOuter = 410 * 410;

  THRESHER_PORTABLE static void SetLevels(float outer, uint32_t sixteenths, uint32_t outers,
                                          uint8_t* block) {
    const uint32_t rounded = (BitsOf(Saturate(outer, kMostDecoded)) + (1U << 18)) >> 19;
    SetHeader(rounded << 4 | sixteenths, block);
    memcpy(block + 6, &outers, sizeof(outers));
  }

  // The outer values are those from an eighth, a quarter or a half of the largest, whichever fits
  // best. `squares` is the block's sum of them, in units.
  THRESHER_PORTABLE static void EncodeBesideZero(const float* __restrict values, float to_units,
                                                 int32_t squares, uint8_t* __restrict block) {
    int32_t best_sum = 0;
    int32_t best_count = 1;
    uint32_t best_outers = 0;
    for (int32_t least = 128; least <= 512; least *= 2) {
      int32_t sum = 0;
      int32_t count = 0;
      uint32_t outers = 0;
      for (uint32_t i = 0; i < kBlockValues; ++i) {
        const int32_t units = Nearest(Magnitude(values[i]) * to_units);
        const int32_t outer = units >= least ? 1 : 0;
        sum += units & -outer;
        count += outer;
        outers |= static_cast<uint32_t>(outer) << i;
      }
      if (int64_t{sum} * sum * best_count <= int64_t{best_sum} * best_sum * count) continue;
      best_sum = sum;
      best_count = count;
      best_outers = outers;
    }
    // The level that keeps the block's length, unless that is so far above the outer values' mean
    // that the error would near the size of the block.
    const float whole = static_cast<float>(squares) / static_cast<float>(best_sum);
    const float most = static_cast<float>(4 * best_sum) / static_cast<float>(3 * best_count);
    SetLevels((whole < most ? whole : most) / to_units, 0, best_outers, block);
  }
};

// Value number `position` of a run of blocks.
template <typename Codec>
THRESHER_PORTABLE float ValueAt(const uint8_t* blocks, uint64_t position) {
  const auto place = static_cast<uint32_t>(position % Codec::kBlockValues);
  return Codec::At(blocks + position / Codec::kBlockValues * Codec::kBlockBytes,
                   place / Codec::kRowValues, place % Codec::kRowValues);
}

// Calls `visit` with the wire type's codec.
template <typename Visitor>
decltype(auto) Dispatch(WireType wire, Visitor&& visit) {
  switch (wire) {
    case WireType::kBFloat16: return visit(WideCodec<BFloat16>{});
    case WireType::kInt8: return visit(UniformCodec<8>{});
    case WireType::kInt4: return visit(UniformCodec<4>{});
    case WireType::kInt2: return visit(TwoLevelCodec{});
    case WireType::kFloat32: break;
  }
  return visit(WideCodec<float>{});
}

// For code that takes only bf16 and fp32: calls `visit` with a value of that C++ type.
template <typename Visitor>
decltype(auto) DispatchWide(WireType wire, Visitor&& visit) {
  switch (wire) {
    case WireType::kBFloat16: return visit(BFloat16{});
    case WireType::kFloat32: break;
    case WireType::kInt8:
    case WireType::kInt4:
    case WireType::kInt2: AbortOnBug("the wire type is wide", __FILE__, __LINE__);
  }
  return visit(float{});
}

inline uint64_t BlockValues(WireType wire) {
  return Dispatch(wire, []<typename Codec>(Codec) { return Codec::kBlockValues; });
}
inline uint64_t BlockBytes(WireType wire) {
  return Dispatch(wire, []<typename Codec>(Codec) { return Codec::kBlockBytes; });
}
inline bool IsNarrow(WireType wire) { return BlockValues(wire) > 1; }

// The bytes of `count` values. The last block is filled up with zeros.
inline uint64_t SizeOf(WireType wire, uint64_t count) {
  return (count + BlockValues(wire) - 1) / BlockValues(wire) * BlockBytes(wire);
}

}  // namespace thresher
