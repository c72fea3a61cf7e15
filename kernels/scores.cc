#include "kernels/scores.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/scores.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thresher::HWY_NAMESPACE {

template <typename G>
void Magnitudes(const void* data, const float* e, size_t size, float factor, float* out) {
  const G* g = static_cast<const G*>(data);
  const size_t lanes = hn::Lanes(Floats());
  size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
    StoreRounded(hn::Abs(Accumulated(g + i, e + i, factor)), out + i);
  }
  for (; i < size; ++i) out[i] = Magnitude(Accumulate(ToFloat(g[i]), e[i], factor));
}

template <typename T>
void Weigh(const void* data, size_t size, float* scores) {
  const T* weights = static_cast<const T*>(data);
  const size_t lanes = hn::Lanes(Floats());
  const FloatVec largest = Splat(kLargest<float>);
  size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
    const FloatVec divisor = hn::Add(hn::Abs(LoadFloats(weights + i)), Splat(kWeightFloor));
    const FloatVec ratio = hn::Div(LoadFloats(scores + i), divisor);
    StoreRounded(hn::IfThenElse(hn::Le(ratio, largest), ratio, largest), scores + i);
  }
  for (; i < size; ++i) scores[i] = Importance(scores[i], ToFloat(weights[i]));
}

// Returns how many it wrote, with the zeros that fill the last word.
size_t WriteScores(const Piece& block, const float* residual, float factor, float* scores) {
  // In the order of DType.
  constexpr decltype(&Magnitudes<float>) kMagnitudes[] = {Magnitudes<float>, Magnitudes<BFloat16>,
                                                          Magnitudes<Float16>};
  constexpr decltype(&Weigh<float>) kWeigh[] = {Weigh<float>, Weigh<BFloat16>, Weigh<Float16>};
  const size_t size = block.range.size();
  kMagnitudes[static_cast<size_t>(block.dtype)](block.data, ResidualAt(residual, block), size,
                                                factor, scores);
  if (block.weights != nullptr) {
    kWeigh[static_cast<size_t>(block.weight_dtype)](block.weights, size, scores);
  }
  const size_t padded = (size + 63) / 64 * 64;
  std::fill(scores + size, scores + padded, 0.0F);
  return padded;
}

HWY_INLINE FloatVec Draws(uint64_t key, uint64_t first_index) {
  WordVec x = hn::Add(hn::Iota(Words(), 0), SplatWord(static_cast<uint32_t>(first_index + key)));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), SplatWord(kFirstMixer));
  x = hn::Xor(x, SplatWord(static_cast<uint32_t>(key >> 32)));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), SplatWord(kSecondMixer));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), SplatWord(kFirstMixer));
  const auto whole = hn::BitCast(hn::RebindToSigned<Words>(), hn::ShiftRight<8>(x));
  return hn::Mul(hn::ConvertTo(Floats(), whole), Splat(0x1p-24F));
}

void MarkBlock(const Piece& block, const float* residual, float factor, uint64_t key, float* scores,
               uint64_t* marks) {
  const size_t size = WriteScores(block, residual, factor, scores);
  for (size_t i = 0; i < size; i += 64) {
    uint64_t word = 0;
    for (size_t bit = 0; bit < 64; bit += hn::Lanes(Floats())) {
      const FloatVec bar = hn::Mul(Draws(key, block.range.begin + i + bit), Splat(block.threshold));
      word |= MaskBits(hn::Lt(bar, LoadFloats(scores + i + bit))) << bit;
    }
    marks[i / 64] = word;
  }
}

Moments SumLanes(const Piece& chunk, const float* residual, float factor) {
  const hn::CappedTag<double, 8> doubles;
  const hn::Rebind<float, decltype(doubles)> floats;
  HWY_ALIGN double sums[kMomentLanes] = {};
  HWY_ALIGN double squares[kMomentLanes] = {};
  HWY_ALIGN float scores[kScoreBlock];
  for (uint64_t begin = chunk.range.begin; begin < chunk.range.end; begin += kScoreBlock) {
    const size_t size =
        WriteScores(chunk.Clip({begin, begin + kScoreBlock}), residual, factor, scores);
    for (size_t lane = 0; lane < kMomentLanes; lane += hn::Lanes(doubles)) {
      auto sum = hn::Load(doubles, sums + lane);
      auto square = hn::Load(doubles, squares + lane);
      for (size_t i = lane; i < size; i += kMomentLanes) {
        const auto score = hn::PromoteTo(doubles, hn::LoadU(floats, scores + i));
        sum = hn::Add(sum, score);
        square = hn::Add(square, hn::Mul(score, score));
      }
      hn::Store(sum, doubles, sums + lane);
      hn::Store(square, doubles, squares + lane);
    }
  }
  Moments total;
  for (size_t lane = 0; lane < kMomentLanes; ++lane) total.Join({sums[lane], squares[lane]});
  return total;
}

}  // namespace thresher::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thresher {

HWY_EXPORT(MarkBlock);
HWY_EXPORT(SumLanes);

void MarkByDraw(const Piece& block, const float* residual, float factor, uint64_t key,
                float* scores, uint64_t* marks) {
  HWY_DYNAMIC_DISPATCH(MarkBlock)(block, residual, factor, key, scores, marks);
}

Moments SumChunk(const Piece& chunk, const float* residual, float factor) {
  return HWY_DYNAMIC_DISPATCH(SumLanes)(chunk, residual, factor);
}

}  // namespace thresher
#endif
