// The compiler vectorises these loops. Highway only has it do so for each instruction set.
#include "kernels/cpu_sweep.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu_sweep.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace thresher::HWY_NAMESPACE {

template <typename W>
HWY_INLINE Findings<float> Loop(Sweep sweep, const Sharing sharing, float* residual,
                                const Piece& block) {
  const uint64_t begin = block.range.begin;
  const uint64_t end = block.range.end;
  W* const weights = static_cast<W*>(block.data);
  uint64_t fingerprint = 0;
  uint32_t largest = 0;
  float gaps = 0;
  float squares = 0;
#pragma omp simd reduction(+ : fingerprint, gaps, squares) reduction(max : largest)
  for (uint64_t i = begin; i < end; ++i) {
    const auto [print, bits, gap, square] =
        SweepValue(sweep, sharing, residual, i, weights[i - begin]);
    fingerprint += print;
    largest = largest > bits ? largest : bits;
    gaps += gap;
    squares += square;
  }
  return {fingerprint, largest, gaps, squares};
}

// Each of the cases that come in every exchange gets a loop without branches.
template <typename W>
HWY_FLATTEN Findings<float> SweepAs(Sweep sweep, const Sharing sharing, float* residual,
                                    const Piece& block) {
  if (sweep == Sweep::kSurvey) return Loop<W>(Sweep::kSurvey, sharing, residual, block);
  if (sweep != Sweep::kAbsorb && (sweep != Sweep::kRebase || sharing.holds_weights)) {
    return Loop<W>(sweep, sharing, residual, block);
  }
  if (sweep == Sweep::kRebase && sharing.momentum != nullptr) {
#pragma omp simd
    for (uint64_t i = block.range.begin; i < block.range.end; ++i) StepByMomentum(sharing, i);
  }
  if (sweep == Sweep::kRebase && sharing.kept != 1) {
#pragma omp simd
    for (uint64_t i = block.range.begin; i < block.range.end; ++i) {
      residual[i] = Decayed(residual[i], sharing.kept);
    }
  }
  const Sharing rest = {sharing.shared, nullptr, sharing.base, sharing.look_ahead};
  const Sharing bare = {sharing.shared, nullptr, nullptr, sharing.look_ahead};
  if (sweep == Sweep::kAbsorb) {
    return rest.base != nullptr ? Loop<W>(Sweep::kAbsorb, rest, residual, block)
                                : Loop<W>(Sweep::kAbsorb, bare, residual, block);
  }
  return rest.base != nullptr ? Loop<W>(Sweep::kRebase, rest, residual, block)
                              : Loop<W>(Sweep::kRebase, bare, residual, block);
}

Findings<float> TargetSweep(Sweep sweep, const Sharing& sharing, float* residual,
                            const Piece& block) {
  if (block.dtype == DType::kFloat32) return SweepAs<float>(sweep, sharing, residual, block);
  if (block.dtype == DType::kBFloat16) return SweepAs<BFloat16>(sweep, sharing, residual, block);
  return SweepAs<Float16>(sweep, sharing, residual, block);
}

}  // namespace thresher::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thresher {

HWY_EXPORT(TargetSweep);

Findings<float> SweepBlock(Sweep sweep, const Sharing& sharing, float* residual,
                           const Piece& block) {
  return HWY_DYNAMIC_DISPATCH(TargetSweep)(sweep, sharing, residual, block);
}

}  // namespace thresher
#endif
