#include "kernels/cpu_sweep.h"

#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu_sweep.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thresher::HWY_NAMESPACE {

// Joins find(i) for each i in the range, in a loop that the compiler may vectorise.
template <typename Function>
HWY_INLINE Findings Reduce(Range range, Function find) {
  uint64_t fingerprint = 0;
  uint32_t largest = 0;
  float gaps = 0;
  float squares = 0;
  uint32_t steady = 0;
  uint32_t turned = 0;
#pragma omp simd reduction(+ : fingerprint, gaps, squares, steady, turned) reduction(max : largest)
  for (uint64_t i = range.begin; i < range.end; ++i) {
    const auto [print, bits, gap, square, is_steady, has_turned] = find(i);
    fingerprint += print;
    largest = largest > bits ? largest : bits;
    gaps += gap;
    squares += square;
    steady += is_steady;
    turned += has_turned;
  }
  return {fingerprint, largest, gaps, squares, steady, turned};
}

template <typename T>
HWY_INLINE FloatVec NearestOf(FloatVec v) {
  if constexpr (std::is_same_v<T, float>) return v;
  return AsFloats(hn::ShiftLeft<16>(ShiftRounding<16>(AsWords(v))));
}

HWY_INLINE void StoreExact(FloatVec v, float* to) { StoreRounded(v, to); }
HWY_INLINE void StoreExact(FloatVec v, BFloat16* to) {
  StoreHalves(hn::ShiftRight<16>(AsWords(v)), to);
}

HWY_INLINE FloatVec LoadFloats(const Float8* from) {
  const hn::RebindToSigned<Words> ints;
  const hn::Rebind<int8_t, Floats> bytes;
  const auto wide = hn::PromoteTo(ints, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(from)));
  const WordVec bits = hn::BitCast(Words(), hn::ShiftLeft<kFloat8Shift>(wide));
  const WordVec places = SplatWord(kSignBit | 0x7fU << kFloat8Shift);
  return hn::Mul(AsFloats(hn::And(bits, places)), Splat(kFloat8Scale));
}

HWY_INLINE void StoreExact(FloatVec v, Float8* to) {
  const hn::RebindToSigned<Words> ints;
  const hn::Rebind<int8_t, Floats> bytes;
  const auto bits = hn::BitCast(ints, hn::Mul(v, Splat(1 / kFloat8Scale)));
  // The sign fills all the upper bits, so that each lane's value fits a signed byte.
  const auto wide = hn::Or(hn::And(hn::ShiftRight<kFloat8Shift>(bits), hn::Set(ints, 0x7f)),
                           hn::And(hn::ShiftRight<24>(bits), hn::Set(ints, -0x80)));
  hn::StoreU(hn::DemoteTo(bytes, wide), bytes, reinterpret_cast<int8_t*>(to));
}

// The sweep kAbsorb of one block. Its two loops are ReplicaValue's Inspect and Absorb, for vectors.
template <typename W, typename E>
class Absorber {
 public:
  // `advance` stands for the block's part of a, which is optional in `sharing`.
  Absorber(const Sharing& sharing, const Piece& block, Float8* advance)
      : sharing_(sharing),
        first_index_(block.range.begin),
        shift_(block.shift),
        size_(block.range.size()),
        shared_(sharing.shared + first_index_),
        unsent_(static_cast<E*>(sharing.unsent) + first_index_),
        advance_(advance),
        weights_(static_cast<W*>(block.data)) {}

  HWY_FLATTEN Findings Run() const {
    const float look_ahead = sharing_.look_ahead;
    // The values before this go by vectors, in which not every target has fp16's Inf and NaN.
    size_t rest = 0;
    HWY_ALIGN float changes[kSweepBlock];
    W unused[kSweepBlock];
    W* const weights = sharing_.holds_weights ? unused : weights_;
    Findings found;
    if constexpr (kHasVectors) {
      rest = size_ - size_ % hn::Lanes(Floats());
      found = Inspect(rest, changes);
      const size_t sampled = kSignSample - std::min(kSignSample, first_index_ % kSweepBlock);
      found.Join(Reduce({0, std::min(sampled, rest)}, [&](size_t i) HWY_ATTR {
        return Findings{.num_steady = HaveOneSign(changes[i], ToFloat(advance_[i])) ? 1U : 0U,
                        .num_turned = HaveOneSign(changes[i], -ToFloat(advance_[i])) ? 1U : 0U};
      }));
    }
    found.Join(Reduce({rest, size_}, [&](size_t i) HWY_ATTR {
      return At(i).Inspect(look_ahead, first_index_ + i, shift_);
    }));
    if (found.largest_bits > BitsOf(sharing_.limit)) return found;

    if constexpr (kHasVectors) Absorb(rest, changes, weights);
    Reduce({rest, size_},
           [&, kept = sharing_.kept, rate = sharing_.advance_rate](size_t i) HWY_ATTR {
             ReplicaValue<W, E> value = At(i);
             value.Absorb(look_ahead, kept, rate);
             advance_[i] = value.advance;
             unsent_[i] = Stored<E>(value.unsent);
             weights[i] = Stored<W>(value.weight);
             return Findings();
           });
    return found;
  }

 private:
  static constexpr bool kHasVectors = HWY_TARGET != HWY_SCALAR && !std::is_same_v<W, Float16>;

  HWY_INLINE ReplicaValue<W, E> At(size_t i) const {
    return {shared_[i], ToFloat(unsent_[i]), ToFloat(weights_[i]), advance_[i]};
  }

  HWY_INLINE static FloatVec Base(FloatVec shared, FloatVec unsent, FloatVec look_ahead) {
    return NearestOf<W>(hn::Add(shared, hn::Mul(look_ahead, unsent)));
  }

  // Writes the changes, and counts no signs.
  HWY_INLINE Findings Inspect(size_t size, float* HWY_RESTRICT changes) const {
#if HWY_TARGET == HWY_SCALAR
    return {};
#else
    const size_t lanes = hn::Lanes(Floats());
    const hn::Repartition<uint64_t, Words> longs;
    const auto odd_lanes = [longs](WordVec v) HWY_ATTR {
      return hn::BitCast(Words(), hn::ShiftRight<32>(hn::BitCast(longs, v)));
    };
    // FingerprintOf's factors. They grow by an even number, and so stay odd.
    const WordVec indices = hn::Iota(Words(), static_cast<uint32_t>(first_index_ + shift_));
    WordVec factors = hn::Or(hn::Mul(indices, SplatWord(kFirstMixer)), SplatWord(1));
    const WordVec growth = SplatWord(static_cast<uint32_t>(lanes) * kFirstMixer);
    const FloatVec look_ahead = Splat(sharing_.look_ahead);
    auto fingerprint = hn::Zero(longs);
    WordVec largest = SplatWord(0);
    FloatVec gaps = Splat(0);
    FloatVec squares = Splat(0);
    for (size_t i = 0; i < size; i += lanes) {
      const FloatVec shared = LoadFloats(shared_ + i);
      const FloatVec weight = LoadFloats(weights_ + i);
      const FloatVec change = hn::Sub(weight, Base(shared, LoadFloats(unsent_ + i), look_ahead));
      hn::Store(change, Floats(), changes + i);
      largest = hn::Max(largest, AsWords(hn::Abs(change)));
      fingerprint = hn::Add(fingerprint,
                            hn::Add(hn::MulEven(AsWords(shared), factors),
                                    hn::MulEven(odd_lanes(AsWords(shared)), odd_lanes(factors))));
      factors = hn::Add(factors, growth);
      gaps = hn::MulAdd(hn::Sub(weight, shared), hn::Sub(weight, shared), gaps);
      squares = hn::MulAdd(shared, shared, squares);
    }
    // GCC's own sum of lanes is signed, so its overflow would be undefined.
    HWY_ALIGN uint64_t terms[hn::MaxLanes(longs)] = {};
    hn::Store(fingerprint, longs, terms);
    return {std::accumulate(std::begin(terms), std::end(terms), uint64_t{0}),
            hn::GetLane(hn::MaxOfLanes(Words(), largest)),
            hn::GetLane(hn::SumOfLanes(Floats(), gaps)),
            hn::GetLane(hn::SumOfLanes(Floats(), squares))};
#endif
  }

  HWY_INLINE static FloatVec AdvanceFor(FloatVec change, FloatVec repaid, FloatVec rate) {
    const FloatVec size = hn::Abs(change);
    const hn::RebindToSigned<Words> ints;
    const FloatVec growth =
        hn::BitCast(Floats(), hn::IfNegativeThenElse(hn::BitCast(ints, hn::Xor(change, repaid)),
                                                     hn::BitCast(ints, Splat(kTurnedGrowth)),
                                                     hn::BitCast(ints, Splat(kSteadyGrowth))));
    const FloatVec most = hn::Max(hn::Mul(hn::Abs(repaid), growth), Splat(kLeastFloat8));
    const FloatVec whole = hn::Min(hn::Min(hn::Mul(rate, size), Splat(kLargest<Float8>)), most);
    const FloatVec cut = hn::AndNot(AsFloats(SplatWord(kBelowFloat8)), whole);
    return hn::CopySignToAbs(hn::IfThenZeroElse(hn::Lt(whole, Splat(kLeastFloat8)), cut), change);
  }

  // This block is in the cache by now, which leaves the memory free to bring the next one.
  HWY_INLINE void Absorb(size_t size, const float* changes, W* weights) const {
    const FloatVec look_ahead = Splat(sharing_.look_ahead);
    const FloatVec kept = Splat(sharing_.kept);
    const FloatVec negligible = Splat(sharing_.kept == 1 ? 0 : kNegligible);
    const FloatVec rate = Splat(sharing_.advance_rate);
    const float* const shared = shared_;
    E* const unsent = unsent_;
    Float8* const advances = advance_;
    for (size_t i = 0; i < size; i += hn::Lanes(Floats())) {
      FetchAhead(shared + i, size * sizeof(float));
      FetchAhead(unsent + i, size * sizeof(E));
      FetchAhead(advances + i, size * sizeof(Float8));
      FetchAhead(weights + i, size * sizeof(W));
      const FloatVec change = hn::Load(Floats(), changes + i);
      const FloatVec repaid = LoadFloats(advances + i);
      const FloatVec advance = AdvanceFor(change, repaid, rate);
      StoreExact(advance, advances + i);
      FloatVec old = hn::Mul(kept, LoadFloats(unsent + i));
      old = hn::IfThenZeroElse(hn::Lt(hn::Abs(old), negligible), old);
      const FloatVec whole =
          Saturated(hn::Add(hn::Add(old, change), hn::Sub(advance, repaid)), kLargest<E>);
      const FloatVec rounded = NearestOf<E>(whole);
      FloatVec weight = Base(LoadFloats(shared + i), rounded, look_ahead);
      if constexpr (sizeof(E) < sizeof(W)) weight = hn::Add(weight, hn::Sub(whole, rounded));
      StoreExact(rounded, unsent + i);
      StoreExact(weight, weights + i);
    }
  }

  const Sharing sharing_;
  const uint64_t first_index_;
  const uint32_t shift_;
  const size_t size_;
  const float* const shared_;
  E* const unsent_;
  Float8* const advance_;
  W* const weights_;
};

template <typename W>
HWY_FLATTEN Findings SweepAs(Sweep sweep, const Sharing sharing, const Piece& block) {
  W* const weights = static_cast<W*>(block.data);
  const uint64_t begin = block.range.begin;
  const uint32_t shift = block.shift;
  // It comes more often than the others, so it gets a loop without branches.
  if (sweep == Sweep::kSurvey) {
    return Reduce(block.range, [&](uint64_t i) {
      return SweepValue(Sweep::kSurvey, {}, i, shift, weights[i - begin]);
    });
  }
  return Reduce(block.range, [&](uint64_t i) {
    return SweepValue(sweep, sharing, i, shift, weights[i - begin]);
  });
}

template <typename W>
Findings SweepBlockAs(Sweep sweep, const Sharing& sharing, const Piece& block) {
  if (sweep != Sweep::kAbsorb) return SweepAs<W>(sweep, sharing, block);
  Float8 none[kSweepBlock];
  Float8* const advance = sharing.advance != nullptr ? sharing.advance + block.range.begin : none;
  if (advance == none) std::fill_n(none, block.range.size(), Float8{});
  return sharing.dtype == DType::kFloat32 ? Absorber<W, float>(sharing, block, advance).Run()
                                          : Absorber<W, BFloat16>(sharing, block, advance).Run();
}

Findings SweepBlock(Sweep sweep, const Sharing& sharing, const Piece& block) {
  if (block.dtype == DType::kFloat32) return SweepBlockAs<float>(sweep, sharing, block);
  if (block.dtype == DType::kBFloat16) return SweepBlockAs<BFloat16>(sweep, sharing, block);
  return SweepBlockAs<Float16>(sweep, sharing, block);
}

}  // namespace thresher::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thresher {

HWY_EXPORT(SweepBlock);

Survey SweepRange(Sweep sweep, const Sharing& sharing, std::span<const Piece> weights,
                  Range share) {
  Survey survey(weights.size());
  for (size_t piece = 0; piece < weights.size(); ++piece) {
    ForEachBlock(weights[piece].Clip(share), kSweepBlock, [&](const Piece& block) {
      survey.Add(piece, HWY_DYNAMIC_DISPATCH(SweepBlock)(sweep, sharing, block));
    });
  }
  return survey;
}

}  // namespace thresher
#endif
