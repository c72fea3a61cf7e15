#include "kernels/merge.h"

#include <cstring>

#include "kernels/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/merge.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace thresher::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Indices = hn::CappedTag<int64_t, 8>;  // Signed, since not every target compares unsigned.

// Appends those of the next vector's worth of `from` that lie below `limit`, without a branch.
HWY_INLINE void TakeRun(const Pairs& from, size_t& at, uint64_t limit, Pairs& sum, size_t& size) {
  const auto indices = hn::LoadU(Indices(), reinterpret_cast<const int64_t*>(&from.indices[at]));
  hn::StoreU(indices, Indices(), reinterpret_cast<int64_t*>(&sum.indices[size]));
  std::memcpy(&sum.values[size], &from.values[at], hn::Lanes(Indices()) * sizeof(float));
  const auto below = hn::Lt(indices, hn::Set(Indices(), static_cast<int64_t>(limit)));
  const size_t run = hn::CountTrue(Indices(), below);
  at += run;
  size += run;
}

void MergeRuns(const Pairs& a, const Pairs& b, Pairs& sum) {
  const size_t lanes = hn::Lanes(Indices());
  sum.Resize(a.size() + b.size());
  size_t i = 0;
  size_t j = 0;
  size_t size = 0;
  while (i < a.size() || j < b.size()) {
    const uint64_t from_a = i < a.size() ? a.indices[i] : INT64_MAX;
    const uint64_t from_b = j < b.size() ? b.indices[j] : INT64_MAX;
    if (from_a == from_b) {
      sum.indices[size] = from_a;
      sum.values[size++] = AddFinite(a.values[i++], b.values[j++]);
    } else if (i + lanes < a.size() && j + lanes <= b.size()) {
      TakeRun(a, i, from_b, sum, size);
      TakeRun(b, j, a.indices[i], sum, size);
    } else {
      sum.indices[size] = from_a < from_b ? from_a : from_b;
      sum.values[size++] = from_a < from_b ? a.values[i++] : b.values[j++];
    }
  }
  sum.Resize(size);
}

}  // namespace thresher::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thresher {

HWY_EXPORT(MergeRuns);

void Merge(const Pairs& a, const Pairs& b, Pairs& sum) {
  HWY_DYNAMIC_DISPATCH(MergeRuns)(a, b, sum);
}

}  // namespace thresher
#endif
