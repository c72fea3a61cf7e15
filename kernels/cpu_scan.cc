#include "kernels/cpu_scan.h"

#include <algorithm>
#include <array>
#include <bit>

namespace thresher {
namespace {

// Small enough that a block is still in the cache when its marks are read back.
constexpr uint64_t kBlock = 2048;

}  // namespace

void CpuScan::Reset() {
  finite_ = true;
  count_ = 0;
  found_.clear();
  batches_.clear();
}

void CpuScan::Add(const SimdPasses& passes, const ScanRule& rule, const Piece& piece,
                  const float* residual, float factor) {
  if (piece.idle) return;
  const Piece inside = piece.Clip(rule.range);
  const size_t found_before = found_.size();
  Dispatch(piece.dtype, [&]<typename G>(G) {
    for (const Range outside :
         {Range{piece.range.begin, inside.range.begin}, Range{inside.range.end, piece.range.end}}) {
      finite_ &= passes.For<G>().all_finite(piece.At<G>(outside.begin), outside.size());
    }
    Collect(passes.For<G>(), rule, inside, residual, factor);
  });
  if (found_.size() > found_before) batches_.push_back({found_before, found_.size()});
}

template <typename G>
void CpuScan::Collect(const GradientPasses<G>& passes, const ScanRule& rule, const Piece& piece,
                      const float* residual, float factor) {
  std::array<uint64_t, kBlock / 64> marks{};
  for (uint64_t begin = piece.range.begin; begin < piece.range.end; begin += kBlock) {
    const uint64_t size = std::min(kBlock, piece.range.end - begin);
    const G* g = piece.At<G>(begin);
    const float* e = residual + begin;
    passes.mark(g, e, size, factor, rule.threshold, marks.data());
    finite_ &= passes.all_finite(g, size);
    for (uint64_t base = 0; base < size; base += 64) {
      uint64_t word = marks[base / 64];
      for (; word != 0 && count_ < rule.capacity; word &= word - 1, ++count_) {
        const uint64_t i = base + static_cast<uint64_t>(std::countr_zero(word));
        found_.Add(begin + i, Magnitude(Accumulate(ToFloat(g[i]), e[i], factor)));
      }
      if (word != 0) count_ += static_cast<uint64_t>(std::popcount(word));
    }
  }
}

void CpuScan::Merge(std::span<CpuScan> shares, const ScanRule& rule, ScanResult& result) {
  struct Batch {
    uint64_t first_index;
    Candidates* source;
    Range part;
  };
  std::vector<Batch> batches;
  result.finite = true;
  result.count = 0;
  result.candidates.clear();
  for (CpuScan& share : shares) {
    result.finite &= share.finite_;
    result.count += share.count_;
    for (const Range part : share.batches_) {
      batches.push_back({share.found_.indices[part.begin], &share.found_, part});
    }
  }
  if (result.count > rule.capacity) return;
  if (batches.size() == 1) return std::swap(result.candidates, *batches[0].source);
  std::ranges::sort(batches, {}, &Batch::first_index);
  for (const Batch& batch : batches) {
    result.candidates.Append(*batch.source, batch.part.begin, batch.part.end);
  }
}

}  // namespace thresher
