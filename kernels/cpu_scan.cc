#include "kernels/cpu_scan.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/scores.h"

namespace thresher {

void CpuScan::Reset() {
  finite_ = true;
  count_ = 0;
  found_.clear();
  batches_.clear();
}

void CpuScan::Add(const SimdPasses& passes, const ScanRule& rule, const Piece& piece,
                  const float* residual, float factor) {
  if (piece.idle) return;
  Piece inside = piece.Clip(rule.range);
  inside.threshold = std::max(piece.threshold, rule.threshold);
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

template <typename MagnitudeAt>
void CpuScan::Take(const uint64_t* marks, uint64_t begin, uint64_t size, uint64_t capacity,
                   MagnitudeAt magnitude_at) {
  for (uint64_t base = 0; base < size; base += 64) {
    uint64_t word = marks[base / 64];
    for (; word != 0 && count_ < capacity; word &= word - 1, ++count_) {
      const uint64_t i = base + static_cast<uint64_t>(std::countr_zero(word));
      found_.Add(begin + i, magnitude_at(i));
    }
    if (word != 0) count_ += static_cast<uint64_t>(std::popcount(word));
  }
}

// Block by block, so that values are still in the cache when their marks are read back.
template <typename G>
void CpuScan::Collect(const GradientPasses<G>& passes, const ScanRule& rule, const Piece& piece,
                      const float* residual, float factor) {
  std::array<uint64_t, kScoreBlock / 64> marks{};
  for (uint64_t begin = piece.range.begin; begin < piece.range.end; begin += kScoreBlock) {
    const uint64_t size = std::min(kScoreBlock, piece.range.end - begin);
    const G* g = piece.At<G>(begin);
    const float* e = residual + begin;
    if (rule.draw_key) {
      std::array<float, kScoreBlock> scores;
      MarkByDraw(piece.Clip({begin, begin + size}), residual, factor, *rule.draw_key, scores.data(),
                 marks.data());
      Take(marks.data(), begin, size, rule.capacity, [&](uint64_t i) { return scores[i]; });
    } else {
      passes.mark(g, e, size, factor, piece.threshold, marks.data());
      Take(marks.data(), begin, size, rule.capacity,
           [&](uint64_t i) { return Magnitude(Accumulate(ToFloat(g[i]), e[i], factor)); });
    }
    finite_ &= passes.all_finite(g, size);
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
