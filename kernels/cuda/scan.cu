// The first pass over the vector: checks g for Inf and NaN, and finds the candidates.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/tile.cuh"

namespace thresher::gpu {
namespace {

// A count for each group of a ResidualPart, in one word, so that one prefix sum serves them all.
using GroupCounts = uint64_t;
constexpr uint32_t kCountBits = 16;
static_assert(ResidualPart::kGroups * kCountBits == 64 && kTileSize < 1U << kCountBits);

using PrefixSum = cub::BlockScan<GroupCounts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct ScanShared {
  SharedTile tile;
  PrefixSum::TempStorage prefix_sum;
  uint64_t first_slot;
};

__device__ uint32_t CountOf(GroupCounts counts, uint32_t group) {
  return static_cast<uint16_t>(counts >> (group * kCountBits));
}

// Each group gets the sum of the counts of the groups before it.
__device__ GroupCounts CountsBefore(GroupCounts counts) { return counts * 0x0001'0001'0001'0000; }

template <typename G>
__device__ void ReportNonFinite(const GradientPart<G>& g, const DeviceScan& scan) {
  if (__ballot_sync(kAllLanes, !g.AllFinite()) != 0 && threadIdx.x % kLanes == 0) {
    atomicAdd(&scan.counters->non_finite, 1ULL);
  }
}

// The offset from the tile's base that is nearest to `index` within the tile.
__device__ uint32_t OffsetIn(const Tile& tile, uint64_t index) {
  if (index <= tile.base + tile.first) return tile.first;
  return index >= tile.base + tile.last ? tile.last : static_cast<uint32_t>(index - tile.base);
}

// Puts each grain's norm in the place of its first value. A longer grain than a thread's group is
// spread over neighbouring lanes.
__device__ void TakeNorms(uint32_t grain, ResidualPart& part) {
  static_assert(ResidualPart::kWidth == 4);
#pragma unroll
  for (uint32_t i = 0; i < ResidualPart::kValues; i += 4) {
    float* const a = part.values + i;
    const float left = a[0] * a[0] + a[1] * a[1];
    const float right = a[2] * a[2] + a[3] * a[3];
    float sum = grain == 2 ? left : left + right;
    for (uint32_t lanes = 1; lanes < grain / 4; lanes *= 2) {
      sum += __shfl_sync(kAllLanes, sum, static_cast<int>((threadIdx.x ^ lanes) % kLanes));
    }
    a[0] = NormOf(sum);
    if (grain == 2) a[2] = NormOf(right);
  }
}

// Turns each a into its score. Bit i of the result is set if values[i] is a candidate.
template <bool kDraws>
__device__ uint32_t Choose(const Tile& tile, const DeviceScan& scan, uint32_t grain_bits,
                           ResidualPart& part) {
  const float threshold =
      tile.piece.threshold > scan.cut.magnitude ? tile.piece.threshold : scan.cut.magnitude;
  const uint32_t first = OffsetIn(tile, scan.begin);
  const uint32_t last = OffsetIn(tile, scan.end);
  const uint32_t tie_end = OffsetIn(tile, scan.cut.tie_end << grain_bits);
  const uint32_t grain = 1U << grain_bits;
  if (!kDraws && grain > 1) TakeNorms(grain, part);
  uint32_t chosen = 0;
#pragma unroll
  for (uint32_t i = 0; i < ResidualPart::kValues; ++i) {
    const uint32_t offset = ResidualPart::Offset(i);
    if (offset < first || offset >= last || (offset & (grain - 1)) != 0) continue;
    const uint64_t index = tile.base + offset;
    float& score = part.values[i];
    score = kDraws ? Score(tile.piece, index, Magnitude(score)) : Magnitude(score);
    if (kDraws ? IsMarked(score, threshold, Draw(scan.draw_key, index))
               : score > threshold || (score == threshold && offset < tie_end)) {
      chosen |= 1U << i;
    }
  }
  return chosen;
}

// Claims the tile's slots with one atomic, and fills them in the order of the vector.
__device__ void Append(const DeviceScan& scan, const ResidualPart& scores, uint32_t chosen,
                       TileFinds& finds, ScanShared& shared) {
  constexpr uint32_t kWidth = ResidualPart::kWidth;
  constexpr uint32_t kLastGroup = ResidualPart::kGroups - 1;
  GroupCounts own = 0;
#pragma unroll
  for (uint32_t group = 0; group <= kLastGroup; ++group) {
    const auto count = __popc((chosen >> (group * kWidth)) & ((1U << kWidth) - 1));
    own |= static_cast<GroupCounts>(count) << (group * kCountBits);
  }
  GroupCounts earlier_threads = 0;
  GroupCounts all_threads = 0;
  PrefixSum(shared.prefix_sum).ExclusiveSum(own, earlier_threads, all_threads);
  const uint32_t count = CountOf(CountsBefore(all_threads) + all_threads, kLastGroup);
  if (threadIdx.x == 0) {
    shared.first_slot = count > 0 ? atomicAdd(&scan.counters->count, count) : 0;
    finds = {static_cast<uint32_t>(shared.first_slot), count};
  }
  __syncthreads();
  const uint64_t first_slot = shared.first_slot;
  if (chosen == 0 || first_slot + count > scan.num_slots) return;
  const GroupCounts earlier = CountsBefore(all_threads) + earlier_threads;
  uint32_t slot = 0;
#pragma unroll
  for (uint32_t i = 0; i < ResidualPart::kValues; ++i) {
    if (i % kWidth == 0) slot = static_cast<uint32_t>(first_slot) + CountOf(earlier, i / kWidth);
    if (((chosen >> i) & 1) == 0) continue;
    scan.offsets[slot] = static_cast<uint16_t>(ResidualPart::Offset(i));
    scan.magnitudes[slot++] = scores.values[i];
  }
}

template <bool kDraws>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    ScanKernel(DeviceGradient gradient, DeviceScan scan) {
  __shared__ ScanShared shared;
  const Tile tile(gradient);
  const bool searched = OffsetIn(tile, scan.begin) < OffsetIn(tile, scan.end);
  ResidualPart part;
  VisitType(tile.piece.dtype, [&]<typename G>(G) {
    GradientPart<G> g(tile);
    g.Load();
    if (searched && gradient.residual != nullptr) part.Load(tile, gradient.residual);
    ReportNonFinite(g, scan);
    if (searched) part.Absorb(tile, g, gradient.scaling.in * tile.piece.boost, shared.tile);
  });
  if (!searched) return;
  Append(scan, part, Choose<kDraws>(tile, scan, gradient.grain_bits, part),
         scan.finds[tile.piece.first_find + (blockIdx.x - tile.piece.first_block)], shared);
}

}  // namespace

cudaError_t LoadScan() { return Load(ScanKernel<false>, ScanKernel<true>); }

cudaError_t LaunchScan(cudaStream_t stream, DeviceGradient gradient, DeviceScan scan) {
  return Launch(stream, gradient.num_blocks, scan.draws ? ScanKernel<true> : ScanKernel<false>,
                gradient, scan);
}

}  // namespace thresher::gpu
