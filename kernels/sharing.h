// A replica's arrays, and what happens to one of their values. Every back end gives these bits.
#pragma once

#include <cstdint>

#include "kernels/arithmetic.h"

namespace thresher {

// For a result Δ: m = decay · (m + Δ), and θ += rate · Δ + momentum_rate · m.
struct OuterStep {
  float rate = 1;
  float decay = 0;
  float momentum_rate = 0;
};

// Arrays in the back end's memory, laid out as the residual e is. Below, w stands for the weights.
struct Sharing {
  float* shared = nullptr;  // θ.
  // Optional. The outer momentum, already multiplied by `step.decay` for the next result.
  float* momentum = nullptr;
  // What w would be, had it not changed since the last kAbsorb. Only a delay needs the array:
  // without one, that follows from θ and e.
  float* base = nullptr;
  float look_ahead = 0;
  OuterStep step = {};
  float kept = 1;              // The share of e that kRebase keeps.
  bool holds_weights = false;  // Whether kRebase leaves w and the base as they are.
};

// A pass over the weights.
enum class Sweep : uint8_t {
  kSurvey,  // Takes the fingerprint of w, and needs no arrays.
  kAdopt,   // θ = w, and e and the momentum are 0. Takes the fingerprint.
  kAbsorb,  // Moves the change of w into e.
  kRebase,  // Steps θ by the momentum, decays e, and sets w from both. Takes θ's fingerprint.
  kRevert,  // w = θ, and e = 0.
  kShow,    // w = θ.
};

// What a sweep has seen. Only the sums of squares depend on the order of the values.
template <typename Real>
struct Findings {
  template <typename Other>
  THRESHER_PORTABLE void Join(const Findings<Other>& other) {
    fingerprint += other.fingerprint;
    largest_bits = largest_bits > other.largest_bits ? largest_bits : other.largest_bits;
    gap_squares += other.gap_squares;
    shared_squares += other.shared_squares;
  }

  float largest() const { return FromBits(largest_bits); }

  uint64_t fingerprint = 0;
  // The largest magnitude: from kAbsorb of the change, and from kAdopt and kSurvey of w. As bits,
  // Inf and NaN are larger than all else.
  uint32_t largest_bits = 0;
  Real gap_squares = 0;     // From kRebase: of the old w, less the new θ.
  Real shared_squares = 0;  // And of the new θ.
};
using Survey = Findings<double>;

// One value's term. The factor is odd, so a change of any single value changes the sum.
THRESHER_PORTABLE uint64_t FingerprintOf(uint64_t index, float value) {
  return uint64_t{BitsOf(value)} * ((static_cast<uint32_t>(index) * kFirstMixer) | 1);
}

template <typename W>
THRESHER_PORTABLE W AsWeight(float value) {
  return RoundTo<W>(Saturate(value, kLargest<W>));
}

// Where a replica stands, apart from its latest change.
THRESHER_PORTABLE float LookAhead(float shared, float residual, float look_ahead) {
  return shared + look_ahead * residual;
}

// For a selected value, before kRebase.
THRESHER_PORTABLE void AddMean(const Sharing& sharing, uint64_t i, float mean) {
  sharing.shared[i] = AddFinite(sharing.shared[i], sharing.step.rate * mean);
  if (sharing.momentum != nullptr) sharing.momentum[i] = AddFinite(sharing.momentum[i], mean);
}

// Ends at 0. A value that nothing adds to would otherwise stay subnormal, which some CPUs are slow
// at.
THRESHER_PORTABLE float Decayed(float value, float kept) {
  const float less = kept * value;
  return less < 0x1p-100F && less > -0x1p-100F ? 0 : less;
}

THRESHER_PORTABLE void StepByMomentum(const Sharing& sharing, uint64_t i) {
  const float momentum = sharing.momentum[i] = Decayed(sharing.momentum[i], sharing.step.decay);
  sharing.shared[i] = AddFinite(sharing.shared[i], sharing.step.momentum_rate * momentum);
}

template <typename W>
THRESHER_PORTABLE Findings<float> Absorb(const Sharing& sharing, float* e, uint64_t i, float w) {
  float base = 0;
  if (sharing.base != nullptr) {
    base = sharing.base[i];
    sharing.base[i] = w;
  } else {
    base = ToFloat(AsWeight<W>(LookAhead(sharing.shared[i], e[i], sharing.look_ahead)));
  }
  e[i] = AddFinite(e[i], w - base);
  return {.largest_bits = BitsOf(Magnitude(w - base))};
}

template <typename W>
THRESHER_PORTABLE Findings<float> Rebase(const Sharing& sharing, float* e, uint64_t i, W& weight) {
  const float w = ToFloat(weight);
  if (sharing.momentum != nullptr) StepByMomentum(sharing, i);
  if (sharing.kept != 1) e[i] = Decayed(e[i], sharing.kept);
  const float shared = sharing.shared[i];
  if (sharing.holds_weights) return {FingerprintOf(i, shared)};
  const float ahead = LookAhead(shared, e[i], sharing.look_ahead);
  if (sharing.base != nullptr) {
    // The base takes the rounding of the new weight, which so never counts as change.
    const float change = w - sharing.base[i];
    const W moved = weight = AsWeight<W>(ahead + change);
    sharing.base[i] = ToFloat(moved) - change;
  } else {
    weight = AsWeight<W>(ahead);
  }
  return {FingerprintOf(i, shared), 0, (w - shared) * (w - shared), shared * shared};
}

// For the value at `i` of the vector.
template <typename W>
THRESHER_PORTABLE Findings<float> SweepValue(Sweep sweep, const Sharing& sharing, float* e,
                                             uint64_t i, W& weight) {
  if (sweep == Sweep::kAbsorb) return Absorb<W>(sharing, e, i, ToFloat(weight));
  if (sweep == Sweep::kRebase) return Rebase(sharing, e, i, weight);
  if (sweep == Sweep::kRevert || sweep == Sweep::kShow) weight = AsWeight<W>(sharing.shared[i]);
  const float w = ToFloat(weight);
  if (sweep == Sweep::kAdopt) sharing.shared[i] = w;
  if (sweep == Sweep::kAdopt && sharing.momentum != nullptr) sharing.momentum[i] = 0;
  if (sweep == Sweep::kAdopt || sweep == Sweep::kRevert) {
    e[i] = 0;
    if (sharing.base != nullptr) sharing.base[i] = w;
  }
  return {FingerprintOf(i, w), BitsOf(Magnitude(w))};
}

}  // namespace thresher
