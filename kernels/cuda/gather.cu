// Decodes a selection, and encodes a worker's contributions there.
#include "common/wire/codec.h"
#include "kernels/cuda/prefix.cuh"

namespace thresher::gpu {
namespace {

__device__ void SetStart(const DeviceSelection& selection, const DeviceRuns& runs, uint64_t run,
                         uint64_t local) {
  const uint64_t start = selection.stripes.GlobalIndex(selection.shard, local)
                         << selection.grain_bits;
  if (runs.wide) {
    static_cast<uint64_t*>(runs.starts)[run] = start;
  } else {
    static_cast<uint32_t*>(runs.starts)[run] = static_cast<uint32_t>(start);
  }
}

// Items for a prefix sum: the bytes of the high bits, each of which holds the next few indices.
struct HighBytes {
  static constexpr uint64_t kLeastBatch = 1;

  __device__ uint32_t Byte(uint64_t i) const { return selection.code[selection.low_bytes + i]; }
  __device__ uint64_t Weight(uint64_t i) const { return static_cast<uint64_t>(__popc(Byte(i))); }

  __device__ void Place(Batch batch) const {
    uint64_t run = batch.before;
#pragma unroll 1
    for (uint64_t i = batch.begin; i < batch.end; ++i) {
      for (uint32_t bit = 0, rest = Byte(i); rest != 0; ++bit, rest >>= 1) {
        if ((rest & 1) == 0) continue;
        const uint64_t local =
            selection.begin + ((8 * i + bit - run) << selection.low_bits) + Low(run);
        if (local >= selection.end) atomicAdd(disorder, 1ULL);
        SetStart(selection, runs, run++, local);
      }
    }
  }

  __device__ uint64_t Low(uint64_t run) const {
    const uint64_t place = run * selection.low_bits;
    uint64_t word = 0;
    for (uint32_t filled = 0; filled < place % 8 + selection.low_bits; filled += 8) {
      word |= uint64_t{selection.code[(place + filled) / 8]} << filled;
    }
    return (word >> place % 8) & ((uint64_t{1} << selection.low_bits) - 1);
  }

  DeviceSelection selection;
  DeviceRuns runs;
  Counter* disorder;
};

__global__ void __launch_bounds__(kThreads)
    StripesKernel(DeviceSelection selection, DeviceRuns runs) {
  const uint64_t run = blockIdx.x * kThreads + threadIdx.x;
  if (run < runs.num_starts) SetStart(selection, runs, run, run * selection.stripes.stripe_size());
}

// Safe at any index, since the list has yet to be found in order.
template <typename Codec>
__device__ float ContributionAt(const DeviceGradient& gradient, uint64_t index) {
  const DevicePiece piece = PieceAt(gradient, index);
  float value = 0;
  if (piece.idle || index < piece.begin || index >= piece.end) return value;
  const float e = ResidualAt(gradient, index);
  VisitType(piece.dtype, [&]<typename G>(G) {
    const G g = static_cast<const G*>(piece.data)[index - piece.begin];
    value = Saturate(Accumulate(ToFloat(g), e, gradient.scaling.in),
                     ContributionLimit<G, Codec>(gradient.scaling));
  });
  return value;
}

// A thread fetches each value, and then one encodes each of the codec's blocks.
template <typename Codec>
__global__ void __launch_bounds__(kThreads)
    GatherKernel(DeviceGradient gradient, DeviceRuns runs, Counter* disorder) {
  __shared__ float values[kThreads];
  const uint32_t position = blockIdx.x * kThreads + threadIdx.x;
  values[threadIdx.x] = 0;
  if (position < runs.count) {
    const uint32_t run = position >> runs.length_bits;
    if (run > 0 && StartOf(runs, run) <= StartOf(runs, run - 1)) atomicAdd(disorder, 1ULL);
    values[threadIdx.x] = ContributionAt<Codec>(gradient, IndexAt(runs, position));
  }
  if constexpr (Codec::kBlockValues > 1) __syncthreads();
  const uint32_t offset = threadIdx.x * Codec::kBlockValues;
  const uint32_t first = blockIdx.x * kThreads + offset;
  if (offset < kThreads && first < runs.count) {
    Codec::Encode(values + offset, runs.sent + first / Codec::kBlockValues * Codec::kBlockBytes);
  }
}

}  // namespace

cudaError_t LoadGather() {
  const cudaError_t error = Load(StripesKernel, GatherKernel<WideCodec<float>>,
                                 GatherKernel<WideCodec<BFloat16>>, GatherKernel<UniformCodec<8>>,
                                 GatherKernel<UniformCodec<4>>, GatherKernel<TwoLevelCodec>);
  return error == cudaSuccess ? LoadPrefix<HighBytes>() : error;
}

cudaError_t LaunchDecode(cudaStream_t stream, DeviceSelection selection, DeviceRuns runs,
                         PrefixSpace space, Counter* disorder) {
  if (selection.code == nullptr) {
    return Launch(stream, BlocksFor(runs.num_starts), StripesKernel, selection, runs);
  }
  return LaunchPrefix(stream, HighBytes{selection, runs, disorder}, selection.high_bytes, space);
}

cudaError_t LaunchGather(cudaStream_t stream, DeviceGradient gradient, DeviceRuns runs,
                         WireType wire, Counter* disorder) {
  return Dispatch(wire, [&]<typename Codec>(Codec) {
    return Launch(stream, BlocksFor(runs.count), GatherKernel<Codec>, gradient, runs, disorder);
  });
}

}  // namespace thresher::gpu
