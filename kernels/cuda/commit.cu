// The second pass over the vector: moves g into e, and writes the means into g.
#include "common/wire/codec.h"
#include "kernels/cuda/tile.cuh"

namespace thresher::gpu {
namespace {

// How many of the runs' positions come before `index`. A whole warp calls it, and looks at 32
// starts at once, so that ten million runs take five rounds of loads.
__device__ uint32_t PositionsBefore(const DeviceRuns& runs, uint64_t index) {
  uint32_t low = 0;  // The runs before this one start before `index`.
  for (uint32_t unknown = runs.num_starts; unknown > 0;) {
    const uint32_t step = (unknown + kLanes - 1) / kLanes;
    const uint32_t probe = (threadIdx.x % kLanes + 1) * step - 1;
    const bool before = probe < unknown && StartOf(runs, low + probe) < index;
    const uint32_t passed = static_cast<uint32_t>(__popc(__ballot_sync(kAllLanes, before))) * step;
    low += passed;
    unknown = unknown - passed < step ? unknown - passed : step - 1;
  }
  if (low == 0) return 0;
  const uint64_t reach = index - StartOf(runs, low - 1);
  const uint32_t length = 1U << runs.length_bits;
  return (low - 1) * length + (reach < length ? static_cast<uint32_t>(reach) : length);
}

// Dispatch, for device code.
template <typename Visitor>
__device__ void VisitCodec(WireType wire, Visitor visit) {
  switch (wire) {
    case WireType::kBFloat16: return visit(WideCodec<BFloat16>{});
    case WireType::kFloat32: return visit(WideCodec<float>{});
    case WireType::kInt8: return visit(UniformCodec<8>{});
    case WireType::kInt4: return visit(UniformCodec<4>{});
    case WireType::kInt2: return visit(TwoLevelCodec{});
  }
}

// For one of the runs' values, which is at `index` in `piece`, once e holds a.
__device__ void Settle(const DeviceGradient& gradient, const DevicePiece& piece,
                       const DeviceRuns& runs, WireType wire, uint32_t position, uint64_t index) {
  float e = gradient.residual[index];
  float sent = 0;
  float mean = 0;
  VisitCodec(wire, [&]<typename Codec>(Codec) {
    mean = ValueAt<Codec>(runs.means, position);
    if constexpr (Codec::kBlockValues > 1) {
      sent = ValueAt<Codec>(runs.sent, position);
    } else if (!piece.idle) {
      VisitType(piece.dtype, [&]<typename G>(G) {
        const float limit = ContributionLimit<G, Codec>(gradient.scaling);
        sent = ToFloat(Contribution<typename Codec::Value>(e, limit));
      });
    }
  });
  e = AddFinite(e, -sent);
  if (runs.refunds != nullptr) e = AddFinite(e, runs.refunds[position]);
  gradient.residual[index] = e;
  VisitType(piece.dtype, [&]<typename G>(G) {
    static_cast<G*>(piece.data)[index - piece.begin] = Applied<G>(mean, gradient.scaling);
  });
}

// A block settles the positions in its own tile while the tile is still in the cache. A pass of
// its own would read and write each of them in DRAM a second time.
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    CommitKernel(DeviceGradient gradient, const DeviceRuns* updates, uint32_t num_updates,
                 WireType wire) {
  __shared__ SharedTile shared;
  const Tile tile(gradient);
  const uint64_t begin = tile.base + tile.first;
  const uint32_t warp = threadIdx.x / kLanes;
  uint32_t first = 0;
  VisitType(tile.piece.dtype, [&]<typename G>(G) {
    GradientPart<G> g(tile);
    ResidualPart e;
    if (!tile.piece.idle) {
      g.Load();
      e.Load(tile, gradient.residual);
    }
    // Searched for while those loads are on their way.
    if (warp < num_updates) first = PositionsBefore(updates[warp], begin);
    if (!tile.piece.idle) {
      e.Absorb(tile, g, gradient.scaling.in, shared);
      e.Store(tile, gradient.residual);
    }
    g.Fill(G{});
  });
  __syncthreads();
  for (uint32_t update = warp; update < num_updates; update += kWarps) {
    const DeviceRuns runs = updates[update];
    if (update != warp) first = PositionsBefore(runs, begin);
    for (uint32_t position = first + threadIdx.x % kLanes; position < runs.count;
         position += kLanes) {
      const uint64_t index = IndexAt(runs, position);
      if (index >= tile.base + tile.last) break;
      Settle(gradient, tile.piece, runs, wire, position, index);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    SettleKernel(DeviceGradient gradient, DeviceRuns runs, WireType wire) {
  const uint32_t position = blockIdx.x * kThreads + threadIdx.x;
  if (position >= runs.count) return;
  const uint64_t index = IndexAt(runs, position);
  const DevicePiece piece = PieceAt(gradient, index);
  if (index >= piece.begin && index < piece.end)
    Settle(gradient, piece, runs, wire, position, index);
}

__global__ void __launch_bounds__(kThreads)
    ShareKernel(DeviceGradient weights, Sharing sharing, DeviceRuns runs, WireType wire) {
  const uint32_t position = blockIdx.x * kThreads + threadIdx.x;
  if (position >= runs.count) return;
  const uint64_t index = IndexAt(runs, position);
  const DevicePiece piece = PieceAt(weights, index);
  if (index < piece.begin || index >= piece.end) return;
  float taken = 0;
  float mean = 0;
  VisitCodec(wire, [&]<typename Codec>(Codec) {
    taken = ValueAt<Codec>(runs.sent, position);
    mean = ValueAt<Codec>(runs.means, position);
  });
  if (runs.refunds != nullptr) taken -= runs.refunds[position];
  VisitType(piece.dtype, [&]<typename W>(W) {
    ShareValue(sharing, index, static_cast<W*>(piece.data)[index - piece.begin], taken, mean);
  });
}

__global__ void __launch_bounds__(kThreads)
    ScaleKernel(DeviceGradient unsent, DeviceRuns runs, float factor) {
  const uint32_t position = blockIdx.x * kThreads + threadIdx.x;
  if (position >= runs.count) return;
  const uint64_t index = IndexAt(runs, position);
  const DevicePiece piece = PieceAt(unsent, index);
  if (index < piece.begin || index >= piece.end) return;
  if (piece.dtype == DType::kFloat32) {
    ScaleValue(static_cast<float*>(piece.data)[index - piece.begin], factor);
  } else {
    ScaleValue(static_cast<BFloat16*>(piece.data)[index - piece.begin], factor);
  }
}

__global__ void __launch_bounds__(kThreads) NanKernel(DeviceGradient gradient) {
  const Tile tile(gradient);
  VisitType(tile.piece.dtype, [&]<typename G>(G) { GradientPart<G>(tile).Fill(NotANumber<G>()); });
}

}  // namespace

cudaError_t LoadCommit() {
  return Load(CommitKernel, SettleKernel, ShareKernel, ScaleKernel, NanKernel);
}

cudaError_t LaunchCommit(cudaStream_t stream, DeviceGradient gradient, const DeviceRuns* updates,
                         uint32_t num_updates, WireType wire) {
  return Launch(stream, gradient.num_blocks, CommitKernel, gradient, updates, num_updates, wire);
}

cudaError_t LaunchSettle(cudaStream_t stream, DeviceGradient gradient, DeviceRuns update,
                         WireType wire) {
  return Launch(stream, BlocksFor(update.count), SettleKernel, gradient, update, wire);
}

cudaError_t LaunchShare(cudaStream_t stream, DeviceGradient weights, Sharing sharing,
                        DeviceRuns update, WireType wire) {
  return Launch(stream, BlocksFor(update.count), ShareKernel, weights, sharing, update, wire);
}

cudaError_t LaunchScale(cudaStream_t stream, DeviceGradient unsent, DeviceRuns runs, float factor) {
  return Launch(stream, BlocksFor(runs.count), ScaleKernel, unsent, runs, factor);
}

cudaError_t LaunchFillWithNan(cudaStream_t stream, DeviceGradient gradient) {
  return Launch(stream, gradient.num_blocks, NanKernel, gradient);
}

}  // namespace thresher::gpu
