// A replica's passes over its weights.
#include "kernels/cuda/tile.cuh"

namespace thresher::gpu {
namespace {

// Neighbouring threads take neighbouring values, so a warp's accesses join whatever the alignment.
template <Sweep kSweep>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    SweepKernel(DeviceGradient weights, Sharing sharing, DeviceSurvey* surveys) {
  const Tile tile(weights);
  Findings<float> own;
  VisitType(tile.piece.dtype, [&]<typename W>(W) {
#pragma unroll 4
    for (uint32_t offset = tile.first + threadIdx.x; offset < tile.last; offset += kThreads) {
      const uint64_t i = tile.base + offset;
      W& weight = static_cast<W*>(tile.piece.data)[i - tile.piece.begin];
      own.Join(SweepValue(kSweep, sharing, weights.residual, i, weight));
    }
  });
  for (uint32_t span = kLanes / 2; span > 0; span /= 2) {
    const auto other = static_cast<int>((threadIdx.x ^ span) % kLanes);
    own.Join(Findings<float>{__shfl_sync(kAllLanes, own.fingerprint, other),
                             __shfl_sync(kAllLanes, own.largest_bits, other),
                             __shfl_sync(kAllLanes, own.gap_squares, other),
                             __shfl_sync(kAllLanes, own.shared_squares, other)});
  }
  if (threadIdx.x % kLanes != 0) return;
  DeviceSurvey& survey = surveys[(blockIdx.x * kWarps + threadIdx.x / kLanes) % kSurveys];
  if (own.largest_bits != 0) atomicMax(&survey.largest_bits, Counter{own.largest_bits});
  if (kSweep != Sweep::kAbsorb) atomicAdd(&survey.fingerprint, Counter{own.fingerprint});
  if (kSweep != Sweep::kRebase) return;
  atomicAdd(&survey.gap_squares, double{own.gap_squares});
  atomicAdd(&survey.shared_squares, double{own.shared_squares});
}

// In the order of Sweep.
constexpr void (*kSweepKernels[])(DeviceGradient, Sharing, DeviceSurvey*) = {
    SweepKernel<Sweep::kSurvey>, SweepKernel<Sweep::kAdopt>,  SweepKernel<Sweep::kAbsorb>,
    SweepKernel<Sweep::kRebase>, SweepKernel<Sweep::kRevert>, SweepKernel<Sweep::kShow>};

}  // namespace

cudaError_t LoadSweeps() {
  cudaError_t error = cudaSuccess;
  for (const auto kernel : kSweepKernels) error = error == cudaSuccess ? Load(kernel) : error;
  return error;
}

cudaError_t LaunchSweep(cudaStream_t stream, Sweep sweep, DeviceGradient weights, Sharing sharing,
                        DeviceSurvey* surveys) {
  return Launch(stream, weights.num_blocks, kSweepKernels[static_cast<int>(sweep)], weights,
                sharing, surveys);
}

}  // namespace thresher::gpu
