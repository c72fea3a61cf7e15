#include "kernels/mean.h"

#include <algorithm>
#include <cmath>

#include "common/wire/codec.h"
#include "kernels/coding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/mean.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thresher::HWY_NAMESPACE {

// Sums a block at a time, so that each input is read as one stream however many there are.
template <typename W>
bool VectorMean(std::span<const void* const> inputs, uint64_t count, W* out) {
  constexpr uint64_t kBlock = 2048;
  const size_t lanes = hn::Lanes(Floats());
  const FloatVec divisor = Splat(static_cast<float>(inputs.size()));
  const uint64_t whole = count - count % lanes;
  HWY_ALIGN float sums[kBlock];
  for (uint64_t begin = 0; begin < whole; begin += kBlock) {
    const uint64_t size = std::min(kBlock, whole - begin);
    const W* first = static_cast<const W*>(inputs[0]) + begin;
    for (uint64_t i = 0; i < size; i += lanes) StoreRounded(LoadFloats(first + i), sums + i);
    for (const void* input : inputs.subspan(1)) {
      const W* values = static_cast<const W*>(input) + begin;
      for (uint64_t i = 0; i < size; i += lanes) {
        StoreRounded(hn::Add(LoadFloats(sums + i), LoadFloats(values + i)), sums + i);
      }
    }
    FloatVec zero_if_finite = Splat(0);
    for (uint64_t i = 0; i < size; i += lanes) {
      const FloatVec mean = hn::Div(LoadFloats(sums + i), divisor);
      zero_if_finite = hn::Add(zero_if_finite, hn::Sub(mean, mean));
      StoreRounded(mean, out + begin + i);
    }
    if (!hn::AllTrue(Floats(), hn::Eq(zero_if_finite, Splat(0))) &&
        !ScalarMean(inputs, {begin, begin + size}, out)) {
      return false;
    }
  }
  return ScalarMean(inputs, {whole, count}, out);
}

// These two work on whole vectors. The `first` input overwrites the sums.
void AddScaled(const float* values, uint64_t size, float factor, bool first, float* sums) {
  for (uint64_t i = 0; i < size; i += hn::Lanes(Floats())) {
    const FloatVec term = hn::Mul(LoadFloats(values + i), Splat(factor));
    StoreRounded(first ? term : hn::Add(LoadFloats(sums + i), term), sums + i);
  }
}

void AddSquares(const float* values, uint64_t size, float factor, bool first, float* sums) {
  for (uint64_t i = 0; i < size; i += hn::Lanes(Floats())) {
    const FloatVec value = LoadFloats(values + i);
    const FloatVec term = hn::Mul(hn::Mul(value, value), Splat(factor));
    StoreRounded(first ? term : hn::Add(LoadFloats(sums + i), term), sums + i);
  }
}

// Scales each block of `means`, given the inputs' mean squares. For independent inputs, those are
// `most` times the means' squares.
void Lengthen(std::span<float> means, const float* squares, float most, float most_gain) {
  constexpr size_t kBlock = 32;
  const float slope = (most_gain - 1) / (std::sqrt(most) - 1);
  for (size_t begin = 0; begin < means.size(); begin += kBlock) {
    const std::span<float> block = means.subspan(begin, std::min(kBlock, means.size() - begin));
    float of_inputs = 0;
    float of_means = 0;
    for (size_t i = 0; i < block.size(); ++i) {
      of_inputs += squares[begin + i];
      of_means += block[i] * block[i];
    }
    // It is NaN for zeros, and if the squares overflow.
    const float ratio = of_inputs / of_means;
    const float gain = ratio > 1 ? 1 + slope * (std::sqrt(std::min(ratio, most)) - 1) : 1;
    for (float& mean : block) mean *= gain;
  }
}

// How many inputs that count alike would be as independent.
float EffectiveCount(size_t num_inputs, std::span<const Term> terms) {
  float sum = 0;
  for (const Term& term : terms) sum += term.portion * term.portion;
  return terms.empty() ? static_cast<float>(num_inputs) : 1 / sum;
}

// For any wire type, by way of fp32.
bool DecodedMean(std::span<const void* const> inputs, std::span<const Term> terms, uint64_t count,
                 WireType wire, float most_gain, void* out) {
  constexpr uint64_t kBatch = 2048;
  const float most = EffectiveCount(inputs.size(), terms);
  const FloatVec divisor = Splat(terms.empty() ? most : 1);
  const float limit = TwoLevelCodec::Limit(kLargest<float>);  // Of every narrow type.
  const bool lengthens = most_gain > 0 && most > 1.001F;
  const uint64_t padded = SizeOf(wire, count) / BlockBytes(wire) * BlockValues(wire);
  HWY_ALIGN float sums[kBatch] = {};
  HWY_ALIGN float values[kBatch] = {};
  HWY_ALIGN float squares[kBatch];
  for (uint64_t begin = 0; begin < padded; begin += kBatch) {
    const uint64_t size = std::min(kBatch, padded - begin);
    const uint64_t offset = SizeOf(wire, begin);
    for (size_t rank = 0; rank < inputs.size(); ++rank) {
      const uint8_t* blocks = static_cast<const uint8_t*>(inputs[rank]) + offset;
      if (!AreValid(wire, blocks, size)) return false;
      DecodeValues(wire, blocks, size, values);
      const auto [weight, portion] = terms.empty() ? Term{1, most} : terms[rank];
      AddScaled(values, size, weight, rank == 0, sums);
      if (lengthens) AddSquares(values, size, weight * weight / portion, rank == 0, squares);
    }
    for (uint64_t i = 0; i < size; i += hn::Lanes(Floats())) {
      StoreRounded(Saturated(hn::Div(LoadFloats(sums + i), divisor), limit), sums + i);
    }
    // Means that are near the limit have squares that overflow, and so stay as they are.
    if (lengthens) Lengthen({sums, std::min(size, count - begin)}, squares, most, most_gain);
    EncodeValues(wire, sums, size, static_cast<uint8_t*>(out) + offset);
  }
  return true;
}

bool MeanOfWire(std::span<const void* const> inputs, uint64_t count, WireType wire, void* out) {
  switch (wire) {
    case WireType::kBFloat16: return VectorMean(inputs, count, static_cast<BFloat16*>(out));
    case WireType::kFloat32: return VectorMean(inputs, count, static_cast<float*>(out));
    case WireType::kInt8:
    case WireType::kInt4:
    case WireType::kInt2: return DecodedMean(inputs, {}, count, wire, /*most_gain=*/0, out);
  }
  __builtin_unreachable();
}

}  // namespace thresher::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thresher {

HWY_EXPORT(MeanOfWire);
HWY_EXPORT(DecodedMean);

bool Mean(std::span<const void* const> inputs, uint64_t count, WireType wire, void* out) {
  return HWY_DYNAMIC_DISPATCH(MeanOfWire)(inputs, count, wire, out);
}

bool WeightedMean(std::span<const void* const> inputs, std::span<const Term> terms, uint64_t count,
                  WireType wire, float most_gain, void* out) {
  if (terms.empty() && most_gain == 0) return Mean(inputs, count, wire, out);
  return HWY_DYNAMIC_DISPATCH(DecodedMean)(inputs, terms, count, wire, most_gain, out);
}

}  // namespace thresher
#endif
