// A replica's passes over its weights.
#include "kernels/cuda/tile.cuh"

namespace thresher::gpu {
namespace {

static_assert(kTileSize == kSweepBlock);

// The whole block calls it. Returns the findings of the calling thread's warp.
__device__ Findings Report(Findings own, const Tile& tile, const DeviceSurvey& survey) {
  for (uint32_t span = kLanes / 2; span > 0; span /= 2) {
    const auto other = static_cast<int>((threadIdx.x ^ span) % kLanes);
    own.Join({__shfl_sync(kAllLanes, own.fingerprint, other),
              __shfl_sync(kAllLanes, own.largest_bits, other),
              __shfl_sync(kAllLanes, own.gap_squares, other),
              __shfl_sync(kAllLanes, own.shared_squares, other),
              __shfl_sync(kAllLanes, own.num_steady, other),
              __shfl_sync(kAllLanes, own.num_turned, other)});
  }
  if (threadIdx.x % kLanes != 0) return own;
  DeviceSums& sums = survey.sums[(blockIdx.x * kWarps + threadIdx.x / kLanes) % kSurveySums];
  atomicAdd(&sums.fingerprint, Counter{own.fingerprint});
  atomicAdd(&sums.gap_squares, double{own.gap_squares});
  atomicAdd(&sums.shared_squares, double{own.shared_squares});
  atomicAdd(&sums.num_steady, Counter{own.num_steady});
  atomicAdd(&sums.num_turned, Counter{own.num_turned});
  // All warps of a tensor would otherwise queue up for one word.
  Counter& largest = survey.largest_bits[tile.number];
  if (own.largest_bits > __ldcg(&largest)) atomicMax(&largest, Counter{own.largest_bits});
  return own;
}

// For the sweeps that are rare. Neighbouring threads take neighbouring values, so a warp's accesses
// join whatever the alignment.
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    SweepKernel(Sweep sweep, DeviceGradient weights, Sharing sharing, DeviceSurvey survey) {
  const Tile tile(weights);
  Findings own;
  VisitType(tile.piece.dtype, [&]<typename W>(W) {
#pragma unroll 1
    for (uint32_t offset = tile.first + threadIdx.x; offset < tile.last; offset += kThreads) {
      const uint64_t i = tile.base + offset;
      own.Join(SweepValue(sweep, sharing, i, tile.piece.shift,
                          static_cast<W*>(tile.piece.data)[i - tile.piece.begin]));
    }
  });
  Report(own, tile, survey);
}

struct AbsorbShared {
  SharedTile weights;
  SharedTile unsent;
  SharedTileOf<Float8> advance;
  uint32_t largest_bits[kWarps];
};

// θ stays in registers, and the others go through shared memory.
template <typename W, typename E>
__device__ void Absorb(const Tile& tile, uint64_t origin, const Sharing& sharing,
                       const DeviceSurvey& survey, AbsorbShared& shared) {
  GradientPart<W> weights(tile);
  GradientPart<E> unsent(tile, static_cast<E*>(sharing.unsent), origin);
  const bool advances = sharing.advance != nullptr;
  GradientPart<Float8> advance(
      tile, advances ? sharing.advance : static_cast<Float8*>(sharing.unsent), origin);
  ResidualPart theta;
  weights.Load();
  unsent.Load();
  if (advances) advance.Load();
  theta.Load(tile, sharing.shared, origin);
  weights.Share(shared.weights);
  unsent.Share(shared.unsent);
  advance.Share(shared.advance);  // Zeros, if it has not been loaded.
  __syncthreads();
  const auto for_each_value = [&](auto visit) {
#pragma unroll
    for (uint32_t i = 0; i < ResidualPart::kValues; ++i) {
      const uint32_t offset = ResidualPart::Offset(i);
      if (!tile.Has(offset)) continue;
      visit(offset, ReplicaValue<W, E>{theta.values[i], ToFloat(unsent.In(shared.unsent, offset)),
                                       ToFloat(weights.In(shared.weights, offset)),
                                       advance.In(shared.advance, offset)});
    }
  };

  Findings own;
  for_each_value([&](uint32_t offset, ReplicaValue<W, E> value) {
    own.Join(value.Inspect(sharing.look_ahead, tile.base + offset, tile.piece.shift));
  });
  own = Report(own, tile, survey);
  if (threadIdx.x % kLanes == 0) shared.largest_bits[threadIdx.x / kLanes] = own.largest_bits;
  __syncthreads();
  for (const uint32_t bits : shared.largest_bits) {
    if (bits > BitsOf(sharing.limit)) return;
  }

  for_each_value([&](uint32_t offset, ReplicaValue<W, E> value) {
    value.Absorb(sharing.look_ahead, sharing.kept, sharing.advance_rate);
    advance.In(shared.advance, offset) = value.advance;
    unsent.In(shared.unsent, offset) = Stored<E>(value.unsent);
    weights.In(shared.weights, offset) = Stored<W>(value.weight);
  });
  __syncthreads();
  unsent.Store(shared.unsent);
  if (advances) advance.Store(shared.advance);
  if (!sharing.holds_weights) weights.Store(shared.weights);
}

template <typename E>
__global__ void __launch_bounds__(kThreads, 2)
    AbsorbKernel(DeviceGradient weights, DeviceChunk chunk, Sharing sharing, DeviceSurvey survey) {
  __shared__ AbsorbShared shared;
  const Tile tile(weights, chunk.first_block + blockIdx.x);
  VisitType(tile.piece.dtype,
            [&]<typename W>(W) { Absorb<W, E>(tile, chunk.origin, sharing, survey, shared); });
}

}  // namespace

cudaError_t LoadSweeps() { return Load(SweepKernel, AbsorbKernel<float>, AbsorbKernel<BFloat16>); }

cudaError_t LaunchSweep(cudaStream_t stream, Sweep sweep, DeviceGradient weights, Sharing sharing,
                        DeviceSurvey survey) {
  return Launch(stream, weights.num_blocks, SweepKernel, sweep, weights, sharing, survey);
}

cudaError_t LaunchAbsorb(cudaStream_t stream, DeviceGradient weights, DeviceChunk chunk,
                         Sharing sharing, DeviceSurvey survey) {
  return Launch(stream, chunk.num_blocks,
                sharing.dtype == DType::kFloat32 ? AbsorbKernel<float> : AbsorbKernel<BFloat16>,
                weights, chunk, sharing, survey);
}

}  // namespace thresher::gpu
