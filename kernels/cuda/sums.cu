// Sums of scores, with a warp for each chunk. Their order is fixed, so CUB's reductions do not fit.
#include "kernels/cuda/kernel.cuh"

namespace thresher::gpu {
namespace {

static_assert(kMomentLanes == kLanes);

template <bool kBare>
__global__ void __launch_bounds__(kThreads) SumKernel(DeviceGradient gradient, Moments* chunks) {
  const uint32_t chunk = blockIdx.x * kWarps + threadIdx.x / kLanes;
  if (chunk >= gradient.num_blocks) return;
  const DevicePiece piece = gradient.pieces[FindNumber<&DevicePiece::first_block>(gradient, chunk)];
  const uint64_t begin = piece.begin + (chunk - piece.first_block) * kMomentChunk;
  const uint64_t end = begin + kMomentChunk < piece.end ? begin + kMomentChunk : piece.end;
  Moments own;
  VisitType(piece.dtype, [&]<typename G>(G) {
    if (piece.idle) return;
#pragma unroll 8
    for (uint64_t i = begin + threadIdx.x % kLanes; i < end; i += kLanes) {
      const float g = ToFloat(static_cast<const G*>(piece.data)[i - piece.begin]);
      const float magnitude =
          Magnitude(Accumulate(g, kBare ? 0 : ResidualAt(gradient, i), gradient.scaling.in));
      own.Add(kBare ? magnitude : Score(piece, i, magnitude));
    }
  });
  Moments total;
  for (int lane = 0; lane < static_cast<int>(kLanes); ++lane) {
    total.Join({__shfl_sync(kAllLanes, own.sum, lane), __shfl_sync(kAllLanes, own.squares, lane)});
  }
  if (threadIdx.x % kLanes == 0) chunks[chunk] = total;
}

}  // namespace

cudaError_t LoadSumScores() { return Load(SumKernel<false>, SumKernel<true>); }

cudaError_t LaunchSumScores(cudaStream_t stream, DeviceGradient gradient, bool bare,
                            Moments* chunks) {
  return Launch(stream, (gradient.num_blocks + kWarps - 1) / kWarps,
                bare ? SumKernel<true> : SumKernel<false>, gradient, chunks);
}

}  // namespace thresher::gpu
