// A replica's arrays, and what happens to one of their values. Every back end gives these bits.
//
// θ is the shared weights, e the unsent change, a the advance, m the outer momentum, and w the
// worker's own weights. No array records what w was at the last exchange. Instead, every exchange
// sets w to its base, θ + look_ahead · e, so whatever w differs from its base by is new change.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "kernels/arithmetic.h"
#include "kernels/vector_array.h"

namespace thresher {

// For a selected value whose mean is Δ: θ += rate · Δ + momentum_rate · m, and then m = decay · (m
// + Δ).
struct OuterStep {
  float rate = 1;
  float decay = 0;
  float momentum_rate = 0;
  // Unless it is 0, the momentum moves θ by at most this many times |Δ|.
  float reach = 0;
};

// The arrays are in the back end's memory, and have a place for each value of the vector.
struct Sharing {
  VectorArray unsent_array() const { return {unsent, ArrayTypeOf(dtype)}; }
  VectorArray advance_array() const { return {advance, ArrayType::kFloat8}; }

  float* shared = nullptr;        // θ.
  void* unsent = nullptr;         // e.
  DType dtype = DType::kFloat32;  // Of e: fp32 or bf16.
  Float8* advance = nullptr;      // a, which is optional.
  VectorArray momentum = {};      // m, which is optional.
  float look_ahead = 0;
  OuterStep step = {};
  float kept = 1;  // The share of the old e that kAbsorb keeps.
  // kAbsorb adds this many times the change to e in advance, and takes the last advance back.
  // Without a, it must be 0.
  float advance_rate = 0;
  // kAbsorb leaves a block as it is if any of its changes is larger than this, or is NaN.
  float limit = kLargest<float>;
  bool holds_weights = false;  // Whether kAbsorb and results leave w as it is.
};

// A block is the part of a tensor between two multiples of this in the vector.
inline constexpr uint64_t kSweepBlock = 4096;

// kAbsorb counts the signs of only this many values at the start of each kSweepBlock.
inline constexpr uint64_t kSignSample = 128;

// A pass over the weights.
enum class Sweep : uint8_t {
  kSurvey,  // Only looks at w, and needs no arrays.
  kAdopt,   // θ = w, and e, a and m are 0.
  kRevert,  // w = θ, and e and a are 0.
  kShow,    // w = θ.
  kAbsorb,  // Moves the new change into e, and sets w to its base.
};

// What a sweep has seen of some values. Only the sums of squares depend on their order.
struct Findings {
  THRESHER_PORTABLE void Join(const Findings& other) {
    fingerprint += other.fingerprint;
    largest_bits = largest_bits > other.largest_bits ? largest_bits : other.largest_bits;
    gap_squares += other.gap_squares;
    shared_squares += other.shared_squares;
    num_steady += other.num_steady;
    num_turned += other.num_turned;
  }

  uint64_t fingerprint = 0;  // From kAbsorb of θ, and otherwise of w.
  // The largest magnitude: from kAbsorb of the change, and otherwise of w. As bits, Inf and NaN are
  // larger than all else.
  uint32_t largest_bits = 0;
  float gap_squares = 0;     // From kAbsorb: of the old w, less θ.
  float shared_squares = 0;  // And of θ.
  // From kAbsorb: how many sampled changes have the sign of their last advance, and how many the
  // opposite.
  uint32_t num_steady = 0;
  uint32_t num_turned = 0;
};

// The findings of a whole sweep.
struct Survey {
  explicit Survey(size_t num_pieces) : largest_bits(num_pieces) {}

  void Add(size_t piece, const Findings& found) {
    fingerprint += found.fingerprint;
    // Back ends differ in the bits of a NaN, so it counts as Inf.
    largest_bits[piece] =
        std::max(largest_bits[piece], std::min(found.largest_bits, kExponentBits));
    gap_squares += found.gap_squares;
    shared_squares += found.shared_squares;
    num_steady += found.num_steady;
    num_turned += found.num_turned;
  }

  void Join(const Survey& other) {
    fingerprint += other.fingerprint;
    std::ranges::transform(largest_bits, other.largest_bits, largest_bits.begin(),
                           [](uint32_t a, uint32_t b) { return std::max(a, b); });
    gap_squares += other.gap_squares;
    shared_squares += other.shared_squares;
    num_steady += other.num_steady;
    num_turned += other.num_turned;
  }

  float largest() const { return FromBits(std::ranges::max(largest_bits)); }

  uint64_t fingerprint = 0;
  std::vector<uint32_t> largest_bits;  // For each piece.
  double gap_squares = 0;
  double shared_squares = 0;
  uint64_t num_steady = 0;
  uint64_t num_turned = 0;
};

// Calls `visit` with a value of the type of e.
template <typename Visitor>
THRESHER_PORTABLE auto VisitUnsentType(DType dtype, Visitor visit) {
  return dtype == DType::kFloat32 ? visit(float{}) : visit(BFloat16{});
}

// One value's term. The factor is odd, so a change of any single value changes the sum.
THRESHER_PORTABLE uint64_t FingerprintOf(uint64_t index, float value) {
  return uint64_t{BitsOf(value)} * ((static_cast<uint32_t>(index) * kFirstMixer) | 1);
}

// The nearest value of that type. Only fp16 saturates, since only it overflows in real training.
template <typename T>
THRESHER_PORTABLE float Nearest(float value) {
  if constexpr (std::is_same_v<T, BFloat16>) return FromBits(RoundedToUpperHalf(value));
  if constexpr (std::is_same_v<T, Float16>)
    return ToFloat(RoundTo<T>(Saturate(value, kLargest<T>)));
  return value;
}

template <typename T>
THRESHER_PORTABLE float NearestFinite(float value) {
  return Nearest<T>(Saturate(value, kLargest<T>));
}

// For a value that the type holds exactly, or for Inf or NaN, which stay one or the other.
template <typename T>
THRESHER_PORTABLE T Stored(float value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(BitsOf(value) >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {IsFinite(value) ? RoundTo<T>(value).bits : NotANumber<T>().bits};
  } else {
    return value;
  }
}

// Rounds a finite value for one of a replica's arrays. Only a Float8 takes the dither.
template <typename T>
THRESHER_PORTABLE T RoundedForArray(float value, uint32_t dither = kDitherToNearest) {
  if constexpr (std::is_same_v<T, Float8>) {
    return CutToFloat8(value, dither);
  } else {
    return Stored<T>(NearestFinite<T>(value));
  }
}

// A decaying value goes to 0 below this. It would otherwise stay subnormal, which some CPUs are
// slow at.
inline constexpr float kNegligible = 0x1p-100F;

THRESHER_PORTABLE float Decayed(float value, float kept) {
  const float less = kept * value;
  return Magnitude(less) < kNegligible ? 0 : less;
}

// Returns what θ becomes by a result, and updates m.
template <typename M>
THRESHER_PORTABLE float TakeOuterStep(const OuterStep& step, float shared, M& momentum,
                                      float mean) {
  const float old = ToFloat(momentum);
  const float most = step.reach > 0 ? step.reach * Magnitude(mean) : kLargest<float>;
  shared = AddFinite(shared, step.rate * mean + Saturate(step.momentum_rate * old, most));
  // A Float8 that decays slowly would round back to itself. θ's bits make a dither that is the same
  // on all workers. They are mixed twice, since θ often moves in equal steps.
  const uint32_t mixed = BitsOf(shared) * kFirstMixer;
  const uint32_t dither = (mixed ^ (mixed >> 16)) * kSecondMixer;
  momentum = RoundedForArray<M>(Decayed(old + mean, step.decay), dither);
  return shared;
}

// An advance is at most this many times the last one: the first if the change has kept its sign,
// and the second if it has turned. So the advance dies away on a weight that swings, as one would
// that the program pushes back in each step. It can always grow again from the least Float8.
inline constexpr float kSteadyGrowth = 4;
inline constexpr float kTurnedGrowth = 0.25F;

THRESHER_PORTABLE bool HaveOneSign(float a, float b) {
  return (a > 0 && b > 0) || (a < 0 && b < 0);
}

// One value of a replica whose weights have the type W, and whose e has the type E. The
// fields hold only what those types can.
template <typename W, typename E>
struct ReplicaValue {
  // It is rounded as the weight is, so that rounding never counts as change.
  THRESHER_PORTABLE float Base(float look_ahead) const {
    return Nearest<W>(shared + look_ahead * unsent);
  }
  THRESHER_PORTABLE float Change(float look_ahead) const { return weight - Base(look_ahead); }

  // Sets e to `exact`, and w to its base plus `change`. An fp32 weight also keeps what the rounding
  // of e leaves over, so that changes far smaller than e still add up.
  THRESHER_PORTABLE void Place(float look_ahead, float exact, float change) {
    exact = Saturate(exact, kLargest<E>);
    unsent = Nearest<E>(exact);
    if constexpr (sizeof(E) < sizeof(W)) change += exact - unsent;
    weight = Nearest<W>(Base(look_ahead) + change);
  }

  // What kAbsorb finds at that index, in a piece with that shift.
  THRESHER_PORTABLE Findings Inspect(float look_ahead, uint64_t index, uint32_t shift) const {
    const float change = Change(look_ahead);
    const float last = index % kSweepBlock < kSignSample ? ToFloat(advance) : 0;
    return {FingerprintOf(index + shift, shared),  BitsOf(Magnitude(change)),
            (weight - shared) * (weight - shared), shared * shared,
            HaveOneSign(change, last) ? 1U : 0U,   HaveOneSign(change, -last) ? 1U : 0U};
  }

  // Adding -0 changes no bit, so it costs nothing.
  THRESHER_PORTABLE void Absorb(float look_ahead, float kept, float advance_rate) {
    const float change = Change(look_ahead);
    const float repaid = ToFloat(advance);
    const uint32_t sign = BitsOf(change) & kSignBit;
    const bool turned = sign != (BitsOf(repaid) & kSignBit);
    const float grown = Magnitude(repaid) * (turned ? kTurnedGrowth : kSteadyGrowth);
    const float size =
        Saturate(advance_rate * Magnitude(change), grown > kLeastFloat8 ? grown : kLeastFloat8);
    // So few bits do no harm, since an advance is taken back just as it was given.
    advance = CutToFloat8(FromBits(BitsOf(size) | sign));
    const float old = kept == 1 ? unsent : Decayed(unsent, kept);
    Place(look_ahead, old + change + (ToFloat(advance) - repaid), -0.0F);
  }

  // Applies a result. θ becomes `moved`, `taken` leaves e, and the weight keeps its change.
  THRESHER_PORTABLE void Share(float look_ahead, float moved, float taken) {
    const float change = Change(look_ahead);
    shared = moved;
    Place(look_ahead, unsent - taken, change);
    // Inf and NaN stay in the weight, for the next sweep to find.
    weight = IsFinite(change) ? weight : NotANumber<float>();
  }

  float shared;
  float unsent;
  float weight;
  Float8 advance = {};
};

// Applies a result to the value at `i` of the vector.
template <typename W>
THRESHER_PORTABLE void ShareValue(const Sharing& sharing, uint64_t i, W& weight, float taken,
                                  float mean) {
  const float moved = Dispatch(sharing.momentum.type, [&]<typename M>(M momentum) {
    M* const array = static_cast<M*>(sharing.momentum.data);
    if (array != nullptr) momentum = array[i];
    const float shared = TakeOuterStep(sharing.step, sharing.shared[i], momentum, mean);
    if (array != nullptr) array[i] = momentum;
    return shared;
  });
  VisitUnsentType(sharing.dtype, [&]<typename E>(E) {
    E& unsent = static_cast<E*>(sharing.unsent)[i];
    ReplicaValue<W, E> value = {sharing.shared[i], ToFloat(unsent), ToFloat(weight)};
    value.Share(sharing.look_ahead, moved, taken);
    sharing.shared[i] = moved;
    unsent = Stored<E>(value.unsent);
    if (!sharing.holds_weights) weight = Stored<W>(value.weight);
  });
}

// For Backend::Scale.
template <typename E>
THRESHER_PORTABLE void ScaleValue(E& value, float factor) {
  value = Stored<E>(ToFloat(value) * factor);
}

// Any sweep but kAbsorb, for the value at `i` of the vector.
template <typename W>
THRESHER_PORTABLE Findings SweepValue(Sweep sweep, const Sharing& sharing, uint64_t i,
                                      uint32_t shift, W& weight) {
  if (sweep == Sweep::kRevert || sweep == Sweep::kShow)
    weight = Stored<W>(NearestFinite<W>(sharing.shared[i]));
  const float w = ToFloat(weight);
  if (sweep == Sweep::kAdopt) sharing.shared[i] = w;
  const auto clear = [i]<typename T>(T* array) {
    if (array != nullptr) array[i] = {};
  };
  if (sweep == Sweep::kAdopt || sweep == Sweep::kRevert) {
    VisitUnsentType(sharing.dtype, [&]<typename E>(E) { clear(static_cast<E*>(sharing.unsent)); });
    clear(sharing.advance);
  }
  if (sweep == Sweep::kAdopt) {
    Dispatch(sharing.momentum.type,
             [&]<typename M>(M) { clear(static_cast<M*>(sharing.momentum.data)); });
  }
  return {FingerprintOf(i + shift, w), BitsOf(Magnitude(w))};
}

}  // namespace thresher
