// Compiles with nvcc for the GPU, and with a C++ compiler for Thrust's host system, which is how
// it is tested without one. Only Enqueue differs between the two.
#include "kernels/cuda/passes.h"

#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/sort.h>

#include <cuda/atomic>
#include <functional>
#include <memory>
#include <new>

#ifdef __CUDACC__
#include <thrust/system/cuda/error.h>
#include <thrust/system_error.h>
#define THRESHER_UNROLL _Pragma("unroll")
#else
#define THRESHER_UNROLL
#endif

namespace thresher::gpu {
namespace {

constexpr uint64_t kWarp = 32;
constexpr uint64_t kPerThread = kTileSize / kWarp;

// Gives Thrust its temporary storage out of memory that is already there.
struct ScratchAllocator {
  using value_type = char;

  char* allocate(std::ptrdiff_t size) {
    const size_t rounded = (static_cast<size_t>(size) + 255) / 256 * 256;
    if (rounded > size_bytes - used) throw std::bad_alloc();
    used += rounded;
    return memory + (used - rounded);
  }
  void deallocate(char* /*block*/, size_t /*size*/) {}

  char* memory = nullptr;
  size_t size_bytes = 0;
  size_t used = 0;
};

// Queues algorithm(policy) on the stream.
template <typename Algorithm>
cudaError_t Enqueue(cudaStream_t stream, ScratchAllocator scratch, Algorithm algorithm) {
#ifdef __CUDACC__
  try {
    algorithm(thrust::cuda::par_nosync(scratch).on(stream));
  } catch (const thrust::system_error& error) {
    return static_cast<cudaError_t>(error.code().value());
  } catch (const std::bad_alloc&) {
    return cudaErrorMemoryAllocation;
  }
  return cudaGetLastError();
#else
  using Work = std::function<void()>;
  const auto run = [](void* work) { (*std::unique_ptr<Work>(static_cast<Work*>(work)))(); };
  return cudaLaunchHostFunc(stream, run,
                            new Work([=]() mutable { algorithm(thrust::device(scratch)); }));
#endif
}

template <typename Body>
cudaError_t ForEach(cudaStream_t stream, uint64_t count, Body body) {
  if (count == 0) return cudaSuccess;
  return Enqueue(stream, {}, [=](const auto& policy) {
    thrust::for_each_n(policy, thrust::counting_iterator<uint64_t>(0), static_cast<int64_t>(count),
                       body);
  });
}

// The last piece whose `kField` is at most `key`.
template <uint64_t DevicePiece::*kField>
THRESHER_PORTABLE DevicePiece FindPiece(const DeviceGradient& gradient, uint64_t key) {
  uint64_t low = 0;
  for (uint64_t size = gradient.num_pieces; size > 1; size -= size / 2) {
    if (gradient.pieces[low + size / 2].*kField <= key) low += size / 2;
  }
  return gradient.pieces[low];
}

// Calls visit(g) with g pointing at the piece's value at `index`, in its own type.
template <typename Visitor>
THRESHER_PORTABLE void VisitValue(const DevicePiece& piece, uint64_t index, Visitor visit) {
  const uint64_t offset = index - piece.begin;
  if (piece.dtype == DType::kFloat32) return visit(static_cast<float*>(piece.data) + offset);
  if (piece.dtype == DType::kBFloat16) return visit(static_cast<BFloat16*>(piece.data) + offset);
  visit(static_cast<Float16*>(piece.data) + offset);
}

// One thread's values: those at first + 32 j, for j < kPerThread, that are within the piece.
// Neighbouring threads take neighbouring values, so accesses coalesce at any alignment.
struct Column {
  THRESHER_PORTABLE Column(const DeviceGradient& gradient, uint64_t thread)
      : piece(FindPiece<&DevicePiece::first_tile>(gradient, thread / kWarp)),
        first(piece.begin + (thread / kWarp - piece.first_tile) * kTileSize + thread % kWarp) {}

  THRESHER_PORTABLE uint64_t Index(uint64_t j) const { return first + j * kWarp; }
  THRESHER_PORTABLE bool Has(uint64_t j) const { return Index(j) < piece.end; }

  DevicePiece piece;
  uint64_t first;
};

// Appends the values of a column whose bits are set in `chosen`.
THRESHER_PORTABLE void Append(const DeviceScan& scan, const Column& column, uint32_t chosen,
                              const float (&magnitudes)[kPerThread], bool finite) {
  using Counter = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;
  if (!finite) Counter(scan.counters->non_finite).store(1, cuda::memory_order_relaxed);
  if (chosen == 0) return;
  uint64_t count = 0;
  THRESHER_UNROLL
  for (uint64_t j = 0; j < kPerThread; ++j) count += (chosen >> j) & 1;
  uint64_t slot = Counter(scan.counters->count).fetch_add(count, cuda::memory_order_relaxed);
  if (slot + count > scan.capacity) return;
  THRESHER_UNROLL
  for (uint64_t j = 0; j < kPerThread; ++j) {
    if (((chosen >> j) & 1) == 0) continue;
    scan.indices[slot] = column.Index(j);
    scan.magnitudes[slot++] = magnitudes[j];
  }
}

THRESHER_PORTABLE float ThresholdOf(const DeviceScan& scan, const DevicePiece& piece) {
  return piece.threshold > scan.threshold ? piece.threshold : scan.threshold;
}

// The tile passes issue all of a thread's loads before they use any, to keep memory busy.
struct ScanPass {
  THRESHER_PORTABLE void operator()(uint64_t thread) const {
    const Column column(gradient, thread);
    if (!column.Has(0) || column.piece.idle) return;
    float g[kPerThread];
    float e[kPerThread];
    uint32_t owned = 0;
    VisitValue(column.piece, column.first, [&](const auto* values) {
      THRESHER_UNROLL
      for (uint64_t j = 0; j < kPerThread; ++j) {
        const uint64_t index = column.Index(j);
        const bool inside = column.Has(j) && index >= scan.begin && index < scan.end;
        g[j] = column.Has(j) ? ToFloat(values[j * kWarp]) : 0;
        e[j] = inside ? gradient.residual[index] : 0;
        owned |= static_cast<uint32_t>(inside) << j;
      }
    });
    bool finite = true;
    THRESHER_UNROLL
    for (uint64_t j = 0; j < kPerThread; ++j) {
      finite &= IsFinite(g[j]);
      g[j] = Magnitude(Accumulate(g[j], e[j], gradient.scaling.in));
      if (!(g[j] >= ThresholdOf(scan, column.piece))) owned &= ~(1U << j);
    }
    Append(scan, column, owned, g, finite);
  }

  DeviceGradient gradient;
  DeviceScan scan;
};

THRESHER_PORTABLE float Load(const void* data, DType dtype, uint64_t offset) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[offset];
  if (dtype == DType::kBFloat16) return ToFloat(static_cast<const BFloat16*>(data)[offset]);
  return ToFloat(static_cast<const Float16*>(data)[offset]);
}

// The score at `index`, where the gradient is `g`.
THRESHER_PORTABLE float Score(const DeviceGradient& gradient, const DevicePiece& piece,
                              uint64_t index, float g) {
  const float magnitude = Magnitude(Accumulate(g, gradient.residual[index], gradient.scaling.in));
  if (piece.weights == nullptr) return magnitude;
  return Importance(magnitude, Load(piece.weights, piece.weight_dtype, index - piece.begin));
}

struct MarkPass {
  THRESHER_PORTABLE void operator()(uint64_t thread) const {
    const Column column(gradient, thread);
    const DevicePiece& piece = column.piece;
    if (piece.idle) return;
    float scores[kPerThread] = {};
    uint32_t marked = 0;
    bool finite = true;
    THRESHER_UNROLL
    for (uint64_t j = 0; j < kPerThread; ++j) {
      if (!column.Has(j)) continue;
      const uint64_t index = column.Index(j);
      const float g = Load(piece.data, piece.dtype, index - piece.begin);
      finite &= IsFinite(g);
      if (index < scan.begin || index >= scan.end) continue;
      scores[j] = Score(gradient, piece, index, g);
      if (IsMarked(scores[j], ThresholdOf(scan, piece), Draw(key, index))) marked |= 1U << j;
    }
    Append(scan, column, marked, scores, finite);
  }

  DeviceGradient gradient;
  DeviceScan scan;
  uint64_t key;
};

template <bool kBare>
struct SumLanePass {
  THRESHER_PORTABLE void operator()(uint64_t thread) const {
    const uint64_t tile = thread / kMomentLanes;
    const DevicePiece piece = FindPiece<&DevicePiece::first_tile>(gradient, tile);
    const uint64_t begin = piece.begin + (tile - piece.first_tile) * kMomentChunk;
    const uint64_t end = begin + kMomentChunk < piece.end ? begin + kMomentChunk : piece.end;
    Moments lane;
    for (uint64_t i = begin + thread % kMomentLanes; i < end && !piece.idle; i += kMomentLanes) {
      const float g = Load(piece.data, piece.dtype, i - piece.begin);
      lane.Add(kBare ? Magnitude(Accumulate(g, 0, gradient.scaling.in))
                     : Score(gradient, piece, i, g));
    }
    lanes[thread] = lane;
  }

  DeviceGradient gradient;
  Moments* lanes;
};

struct JoinLanesPass {
  THRESHER_PORTABLE void operator()(uint64_t tile) const {
    Moments total;
    for (uint64_t lane = 0; lane < kMomentLanes; ++lane) {
      total.Join(lanes[tile * kMomentLanes + lane]);
    }
    tiles[tile] = total;
  }

  const Moments* lanes;
  Moments* tiles;
};

// Each pair finds its own place, by counting those of the other list that go before it.
struct MergePass {
  THRESHER_PORTABLE void operator()(uint64_t thread) const {
    const bool first = thread < a.size;
    const DevicePairs own = first ? a : b;
    const DevicePairs other = first ? b : a;
    const uint64_t at = first ? thread : thread - a.size;
    const uint64_t index = own.indices[at];
    uint64_t below = 0;
    for (uint64_t end = other.size; below < end;) {
      const uint64_t middle = (below + end) / 2;
      other.indices[middle] < index ? below = middle + 1 : end = middle;
    }
    const bool meets = below < other.size && other.indices[below] == index;
    const uint64_t place = at + below + (meets && !first ? 1 : 0);
    sum.indices[place] = meets && !first ? kHole : index;
    sum.values[place] = meets ? AddFinite(own.values[at], other.values[below]) : own.values[at];
  }

  DevicePairs a;
  DevicePairs b;
  DevicePairs sum;
};

struct AbsorbPass {
  THRESHER_PORTABLE void operator()(uint64_t thread) const {
    const Column column(gradient, thread);
    if (!column.Has(0)) return;
    VisitValue(column.piece, column.first, [&](auto* values) {
      float* residual = gradient.residual + column.first;
      float g[kPerThread];
      float e[kPerThread];
      THRESHER_UNROLL
      for (uint64_t j = 0; j < kPerThread; ++j) {
        g[j] = column.Has(j) ? ToFloat(values[j * kWarp]) : 0;
        e[j] = column.Has(j) ? residual[j * kWarp] : 0;
      }
      THRESHER_UNROLL
      for (uint64_t j = 0; j < kPerThread; ++j) {
        if (!column.Has(j)) continue;
        if (!column.piece.idle) residual[j * kWarp] = Accumulate(g[j], e[j], gradient.scaling.in);
        values[j * kWarp] = {};
      }
    });
  }

  DeviceGradient gradient;
};

struct NanPass {
  THRESHER_PORTABLE void operator()(uint64_t thread) const {
    const Column column(gradient, thread);
    for (uint64_t j = 0; j < kPerThread && column.Has(j); ++j) {
      VisitValue(column.piece, column.Index(j), []<typename G>(G* g) { *g = NotANumber<G>(); });
    }
  }

  DeviceGradient gradient;
};

THRESHER_PORTABLE uint64_t IndexAt(const DeviceRuns& runs, uint64_t position) {
  const uint64_t run = runs.length == 1 ? position : position / runs.length;
  const uint64_t start = runs.wide ? static_cast<const uint64_t*>(runs.starts)[run]
                                   : static_cast<const uint32_t*>(runs.starts)[run];
  return start + (position - run * runs.length);
}

template <typename W>
struct GatherPass {
  THRESHER_PORTABLE void operator()(uint64_t position) const {
    const uint64_t index = IndexAt(runs, position);
    const DevicePiece piece = FindPiece<&DevicePiece::begin>(gradient, index);
    VisitValue(piece, index, [&]<typename G>(const G* g) {
      const float a =
          piece.idle ? 0 : Accumulate(ToFloat(*g), gradient.residual[index], gradient.scaling.in);
      static_cast<W*>(runs.values)[position] =
          Contribution<W>(a, ContributionLimit<G, W>(gradient.scaling));
    });
  }

  DeviceGradient gradient;
  DeviceRuns runs;
};

template <typename W>
struct SettlePass {
  THRESHER_PORTABLE void operator()(uint64_t position) const {
    const uint64_t index = IndexAt(runs, position);
    const DevicePiece piece = FindPiece<&DevicePiece::begin>(gradient, index);
    VisitValue(piece, index, [&]<typename G>(G* g) {
      float& e = gradient.residual[index];
      if (!piece.idle) e -= ToFloat(Contribution<W>(e, ContributionLimit<G, W>(gradient.scaling)));
      if (runs.refunds != nullptr) e = AddFinite(e, runs.refunds[position]);
      *g = Applied<G>(static_cast<const W*>(runs.values)[position], gradient.scaling);
    });
  }

  DeviceGradient gradient;
  DeviceRuns runs;
};

template <template <typename> typename Pass>
cudaError_t ForEachPosition(cudaStream_t stream, DeviceGradient gradient, DeviceRuns runs) {
  return runs.wire == WireType::kFloat32
             ? ForEach(stream, runs.count, Pass<float>{gradient, runs})
             : ForEach(stream, runs.count, Pass<BFloat16>{gradient, runs});
}

}  // namespace

cudaError_t LaunchScan(cudaStream_t stream, DeviceGradient gradient, DeviceScan scan) {
  return ForEach(stream, gradient.num_tiles * kWarp, ScanPass{gradient, scan});
}

cudaError_t LaunchMark(cudaStream_t stream, DeviceGradient gradient, DeviceScan scan,
                       uint64_t key) {
  return ForEach(stream, gradient.num_tiles * kWarp, MarkPass{gradient, scan, key});
}

cudaError_t LaunchSumScores(cudaStream_t stream, DeviceGradient gradient, bool bare, Moments* lanes,
                            Moments* tiles) {
  const cudaError_t error =
      bare
          ? ForEach(stream, gradient.num_tiles * kMomentLanes, SumLanePass<true>{gradient, lanes})
          : ForEach(stream, gradient.num_tiles * kMomentLanes, SumLanePass<false>{gradient, lanes});
  if (error != cudaSuccess) return error;
  return ForEach(stream, gradient.num_tiles, JoinLanesPass{lanes, tiles});
}

cudaError_t LaunchMerge(cudaStream_t stream, DevicePairs a, DevicePairs b, DevicePairs sum) {
  return ForEach(stream, sum.size, MergePass{a, b, sum});
}

// A radix sort keeps a second copy of the pairs, and under a byte of tables for each.
size_t SortScratchBytes(uint64_t count) { return 16 * count + (size_t{256} << 10); }

cudaError_t LaunchSort(cudaStream_t stream, DeviceScan scan, uint64_t count, char* scratch) {
  return Enqueue(stream, {scratch, SortScratchBytes(count)}, [=](const auto& policy) {
    thrust::sort_by_key(policy, scan.indices, scan.indices + count, scan.magnitudes);
  });
}

cudaError_t LaunchGather(cudaStream_t stream, DeviceGradient gradient, DeviceRuns runs) {
  return ForEachPosition<GatherPass>(stream, gradient, runs);
}

cudaError_t LaunchAbsorb(cudaStream_t stream, DeviceGradient gradient) {
  return ForEach(stream, gradient.num_tiles * kWarp, AbsorbPass{gradient});
}

cudaError_t LaunchSettle(cudaStream_t stream, DeviceGradient gradient, DeviceRuns runs) {
  return ForEachPosition<SettlePass>(stream, gradient, runs);
}

cudaError_t LaunchFillWithNan(cudaStream_t stream, DeviceGradient gradient) {
  return ForEach(stream, gradient.num_tiles * kWarp, NanPass{gradient});
}

}  // namespace thresher::gpu
