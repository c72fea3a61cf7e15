// The compiler vectorises the arithmetic. Highway only has it do so for each instruction set.
#include "kernels/cpu_share.h"

#include <cstring>

#include "common/job/stripes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu_share.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace thresher::HWY_NAMESPACE {

// Copies between runs of an array and `packed`, where they lie side by side. Offsets and lengths
// count values of kSize bytes, and the array begins at `origin`.
template <size_t kSize, bool kToArray>
HWY_NOINLINE void CopyRuns(void* packed, void* array, uint64_t origin,
                           std::span<const uint64_t> starts, size_t length) {
  const auto copy = [=](size_t size_bytes) {
    for (size_t run = 0; run < starts.size(); ++run) {
      char* const own = static_cast<char*>(packed) + run * size_bytes;
      char* const place = static_cast<char*>(array) + (starts[run] - origin) * kSize;
      std::memcpy(kToArray ? place : own, kToArray ? own : place, size_bytes);
    }
  };
  // The default grain gets copies of a size that the compiler knows.
  length == 4 ? copy(4 * kSize) : copy(length * kSize);
}

// An array's values at some runs, packed so that whole vectors can do the arithmetic. For a null
// array it holds zeros.
template <typename T>
class Packed {
 public:
  Packed(void* array, uint64_t origin, std::span<const uint64_t> starts, size_t length)
      : array_(array), origin_(origin), starts_(starts), length_(length) {
    if (array == nullptr) {
      std::memset(values, 0, sizeof(values));
    } else {
      CopyRuns<sizeof(T), false>(values, array, origin, starts, length);
    }
  }

  void Store() {
    if (array_ != nullptr) CopyRuns<sizeof(T), true>(values, array_, origin_, starts_, length_);
  }

  T values[kMostStripeValues];

 private:
  void* array_;
  uint64_t origin_;
  std::span<const uint64_t> starts_;
  size_t length_;
};

// Writes what the values of θ become to `moved`.
template <typename M>
HWY_FLATTEN void StepAs(const OuterStep step, Packed<M>& momentum, size_t size, const float* shared,
                        const float* means, float* moved) {
#pragma omp simd
  for (size_t i = 0; i < size; ++i) {
    moved[i] = TakeOuterStep(step, shared[i], momentum.values[i], means[i]);
  }
}

template <typename W, typename E>
HWY_FLATTEN void ShareAs(const Sharing sharing, const Piece& piece,
                         std::span<const uint64_t> starts, size_t length, const float* taken,
                         const float* moved, float* shared) {
  Packed<E> unsent(sharing.unsent, 0, starts, length);
  Packed<W> weights(sharing.holds_weights ? nullptr : piece.data, piece.range.begin, starts,
                    length);
  // GCC does not vectorise the loop if its own body declares a struct.
  const auto share = [&](size_t i) {
    ReplicaValue<W, E> value = {shared[i], ToFloat(unsent.values[i]), ToFloat(weights.values[i])};
    value.Share(sharing.look_ahead, moved[i], taken[i]);
    shared[i] = value.shared;
    unsent.values[i] = Stored<E>(value.unsent);
    weights.values[i] = Stored<W>(value.weight);
  };
  const size_t size = starts.size() * length;
#pragma omp simd
  for (size_t i = 0; i < size; ++i) share(i);
  unsent.Store();
  weights.Store();
}

// Lets the cache misses of all four arrays overlap.
HWY_INLINE void Prefetch(const Sharing& sharing, const Piece& piece,
                         std::span<const uint64_t> starts) {
  const auto* const weights = static_cast<const char*>(piece.data);
  for (const uint64_t start : starts) {
    __builtin_prefetch(sharing.shared + start);
    if (sharing.momentum.data != nullptr) __builtin_prefetch(sharing.momentum.At(start));
    if (sharing.holds_weights) continue;
    __builtin_prefetch(sharing.unsent_array().At(start));
    __builtin_prefetch(weights + (start - piece.range.begin) * SizeOf(piece.dtype));
  }
}

void TargetShare(const Sharing& sharing, const Piece& piece, std::span<const uint64_t> starts,
                 size_t length, const float* taken, const float* means) {
  Prefetch(sharing, piece, starts);
  Packed<float> shared(sharing.shared, 0, starts, length);
  float moved[kMostStripeValues];
  Dispatch(sharing.momentum.type, [&]<typename M>(M) {
    Packed<M> momentum(sharing.momentum.data, 0, starts, length);
    StepAs(sharing.step, momentum, starts.size() * length, shared.values, means, moved);
    momentum.Store();
  });
  // By the type of e, and then in the order of DType.
  constexpr decltype(&ShareAs<float, float>) kByTypes[2][3] = {
      {ShareAs<float, float>, ShareAs<BFloat16, float>, ShareAs<Float16, float>},
      {ShareAs<float, BFloat16>, ShareAs<BFloat16, BFloat16>, ShareAs<Float16, BFloat16>}};
  kByTypes[sharing.dtype == DType::kFloat32 ? 0 : 1][static_cast<size_t>(piece.dtype)](
      sharing, piece, starts, length, taken, moved, shared.values);
  shared.Store();
}

}  // namespace thresher::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thresher {

HWY_EXPORT(TargetShare);

void ShareRuns(const Sharing& sharing, const Piece& piece, std::span<const uint64_t> starts,
               size_t length, const float* taken, const float* means) {
  HWY_DYNAMIC_DISPATCH(TargetShare)(sharing, piece, starts, length, taken, means);
}

}  // namespace thresher
#endif
