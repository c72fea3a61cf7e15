#include "kernels/cpu_scan.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/scores.h"

namespace thresher {
namespace {

static_assert(kScoreBlock == kFindBlock);

// As GradientPasses::find, for a rule with a draw key.
size_t FindByDraw(const Piece& block, const float* residual, float factor, uint64_t key,
                  uint32_t first, uint32_t* numbers, float* scores) {
  std::array<uint64_t, kScoreBlock / 64> marks{};
  MarkByDraw(block, residual, factor, key, scores, marks.data());
  size_t count = 0;
  for (uint32_t base = 0; base < block.range.size(); base += 64) {
    for (uint64_t word = marks[base / 64]; word != 0; word &= word - 1, ++count) {
      const uint32_t i = base + static_cast<uint32_t>(std::countr_zero(word));
      numbers[count] = first + i;
      scores[count] = scores[i];
    }
  }
  return count;
}

}  // namespace

void CpuScan::Reset(const ScanRule& rule, const float* residual) {
  CloseGroup();
  residual_ = residual;
  rule_ = rule;
  result_ = {};
  found_ = {};
}

void CpuScan::Add(const Piece& piece, float factor) {
  if (piece.idle) return;
  Piece inside = piece.Clip({rule_.range.begin * grain_, rule_.range.end * grain_});
  inside.threshold = std::max(piece.threshold, rule_.threshold);
  Dispatch(piece.dtype, [&]<typename G>(G) {
    for (const Range outside :
         {Range{piece.range.begin, inside.range.begin}, Range{inside.range.end, piece.range.end}}) {
      if (outside.empty()) continue;
      result_.finite &= passes_.For<G>().all_finite(piece.At<G>(outside.begin), outside.size());
    }
    for (uint64_t begin = inside.range.begin; begin < inside.range.end; begin += kFindBlock) {
      Collect<G>(inside.Clip({begin, begin + kFindBlock}), factor * piece.boost);
    }
  });
}

template <typename G>
void CpuScan::Collect(const Piece& block, float factor) {
  const int grain_bits = std::countr_zero(grain_);
  const uint64_t size = block.range.size();
  const Range grains = {block.range.begin >> grain_bits,
                        (block.range.end + grain_ - 1) >> grain_bits};
  // Another piece may yet fall into a gap.
  if (grains.begin != open_end_ || grains.end - open_.base > Candidates::Group::kSpan) {
    CloseGroup();
    open_.base = grains.begin;
  }
  open_end_ = grains.end;

  const auto first = static_cast<uint32_t>(grains.begin - open_.base);
  const G* g = static_cast<const G*>(block.data);
  std::array<uint32_t, kFindRoom> numbers;
  std::array<float, kFindRoom> magnitudes;
  const GradientPasses<G>& passes = passes_.For<G>();
  const auto [count, finite] =
      rule_.draw_key ? Finds{FindByDraw(block, residual_, factor, *rule_.draw_key, first,
                                        numbers.data(), magnitudes.data()),
                             passes.all_finite(g, size)}
                     : passes.find(g, ResidualAt(residual_, block), size, factor, grain_,
                                   block.threshold, first, numbers.data(), magnitudes.data());
  result_.finite &= finite;
  result_.count += count;
  if (result_.count > rule_.capacity) return;
  open_.offsets.insert(open_.offsets.end(), numbers.data(), numbers.data() + count);
  open_.magnitudes.insert(open_.magnitudes.end(), magnitudes.data(), magnitudes.data() + count);
}

void CpuScan::CloseGroup() {
  if (open_.offsets.empty()) return;
  found_.Add(open_);
  open_.offsets.clear();
  open_.magnitudes.clear();
}

ScanResult CpuScan::Merge(std::span<CpuScan> shares, Candidates& found) {
  ScanResult result;
  found = {};
  for (CpuScan& share : shares) {
    share.CloseGroup();
    result.finite &= share.result_.finite;
    result.count += share.result_.count;
    found.Add(std::exchange(share.found_, {}));
  }
  if (result.count > shares[0].rule_.capacity) found = {};
  found.Sort();
  return result;
}

}  // namespace thresher
