// From candidates to coded picks: ranking magnitudes, dealing to the shards, and Elias-Fano.
#include "kernels/cuda/prefix.cuh"

namespace thresher::gpu {
namespace {

constexpr uint32_t kManyItems = 16;  // For one thread, where each is little work.
constexpr float kAbsent =
    -1;  // For the magnitude of a grain that lies in no piece, or an idle one.

// Calls visit(grain, magnitude) for each candidate of a searched tile, in order.
template <typename Visitor>
__device__ void ForEachKept(const DeviceCandidates& candidates, uint64_t tile, Visitor visit) {
  tile += candidates.first_tile;
  const DevicePiece piece =
      candidates.scanned.pieces[FindNumber<&DevicePiece::first_block>(candidates.scanned, tile)];
  const uint64_t base = (piece.begin / kTileSize + (tile - piece.first_block)) * kTileSize;
  const TileFinds finds = candidates.finds[piece.first_find + (tile - piece.first_block)];
  for (uint32_t slot = finds.first_slot; slot < finds.first_slot + finds.count; ++slot) {
    const uint64_t grain = (base + candidates.offsets[slot]) >> candidates.scanned.grain_bits;
    const float magnitude = candidates.magnitudes[slot];
    if (candidates.cut.Keeps(grain, magnitude)) visit(grain, magnitude);
  }
}

__device__ float MagnitudeAt(const DeviceCandidates& candidates, uint64_t slot) {
  return candidates.magnitudes[slot];
}

__device__ float MagnitudeAt(const DeviceGrains& grains, uint64_t number) {
  const DeviceGradient& gradient = grains.gradient;
  const uint64_t first = (grains.begin + number) << gradient.grain_bits;
  const DevicePiece piece = PieceAt(gradient, first);
  if (piece.idle || first < piece.begin || first >= piece.end) return kAbsent;
  // The finished sums of 1, 2, 4 and so on squares, each waiting for its right-hand neighbour.
  constexpr uint32_t kLevels = 6;
  float waiting[kLevels] = {};
  float sum = 0;
#pragma unroll 1
  for (uint32_t i = 0; i < 1U << gradient.grain_bits; ++i) {
    const uint64_t index = first + i;
    const float a =
        index >= piece.end
            ? 0
            : Accumulate(LoadAsFloat(piece.data, piece.dtype, index - piece.begin),
                         ResidualAt(gradient, index), gradient.scaling.in * piece.boost);
    if (gradient.grain_bits == 0) return Magnitude(a);
    sum = a * a;
#pragma unroll
    for (uint32_t level = 0; level < kLevels; ++level) {
      const uint32_t mask = (2U << level) - 1;
      if ((i & mask) == mask) sum = waiting[level] + sum;
      if ((i & mask) == mask >> 1) waiting[level] = sum;
    }
  }
  return NormOf(sum);
}

template <typename Source>
__global__ void __launch_bounds__(kThreads)
    HistogramKernel(Source source, uint64_t size, Histogram histogram) {
  // Equal magnitudes, zeros above all, share an atomic.
  uint32_t bin = 0;
  Counter count = 0;
#pragma unroll 1
  for (uint32_t round = 0; round < kManyItems; ++round) {
    const uint64_t i = (uint64_t{blockIdx.x} * kManyItems + round) * kThreads + threadIdx.x;
    const float magnitude = i < size ? MagnitudeAt(source, i) : kAbsent;
    const bool by_key = histogram.key == Histogram::kByKey;
    if (magnitude == kAbsent || (!by_key && KeyOf(magnitude) != histogram.key)) continue;
    const uint32_t own = by_key ? KeyOf(magnitude) : BitsOf(magnitude) & 0x7fff;
    if (own != bin && count > 0) atomicAdd(histogram.bins + bin, count);
    count = own == bin ? count + 1 : 1;
    bin = own;
  }
  if (count > 0) atomicAdd(histogram.bins + bin, count);
}

// Items for a prefix sum, from a `Source` with Weight(i) and Item(i, rank within i).
template <typename Source>
struct Ranking : Source {
  __device__ void Place(Batch batch) const {
    for (uint32_t r = 0; r < query.size && batch.before < batch.after; ++r) {
      const uint64_t rank = query.ranks[r];
      if (rank > batch.before && rank <= batch.after) query.answers[r] = Find(batch, rank);
    }
  }

  __device__ RankQuery::Answer Find(Batch batch, uint64_t rank) const {
    uint64_t before = batch.before;
#pragma unroll 1
    for (uint64_t i = batch.begin; i < batch.end; ++i) {
      const uint64_t weight = Source::Weight(i);
      if (rank <= before + weight) return {Source::Item(i, rank - before), before, weight};
      before += weight;
    }
    return {};
  }

  RankQuery query;
};

struct Bins {
  static constexpr uint64_t kLeastBatch = kManyItems;
  __device__ uint64_t Weight(uint64_t i) const { return bins[Item(i, 0)]; }
  __device__ static uint64_t Item(uint64_t i, uint64_t /*rank*/) {
    return Histogram::kBins - 1 - i;
  }

  const Counter* bins;
};

struct GrainsInTiles {
  static constexpr uint64_t kLeastBatch = 1;
  __device__ uint64_t Weight(uint64_t tile) const {
    uint64_t count = 0;
    ForEachKept(candidates, tile, [&](uint64_t, float own) { count += Counts(own); });
    return count;
  }
  __device__ uint64_t Item(uint64_t tile, uint64_t rank) const {
    uint64_t found = 0;
    ForEachKept(candidates, tile, [&](uint64_t grain, float own) {
      if (rank == 0) return;
      found = grain;
      rank -= Counts(own);
    });
    return found;
  }
  __device__ uint64_t Counts(float own) const { return own >= least && own <= most ? 1 : 0; }

  DeviceCandidates candidates;
  float least;
  float most;
};

struct GrainsInRange {
  static constexpr uint64_t kLeastBatch = kManyItems;
  __device__ uint64_t Weight(uint64_t i) const {
    const float own = MagnitudeAt(grains, i);
    return own >= least && own <= most ? 1 : 0;
  }
  __device__ uint64_t Item(uint64_t i, uint64_t /*rank*/) const { return grains.begin + i; }

  DeviceGrains grains;
  float least;
  float most;
};

struct Places {
  static constexpr uint64_t kLeastBatch = kManyItems;
  __device__ uint64_t Weight(uint64_t i) const { return places[i]; }
  __device__ void Place(Batch batch) const {
    auto before = static_cast<uint32_t>(batch.before);
#pragma unroll 1
    for (uint64_t i = batch.begin; i < batch.end; ++i) {
      if (i % num_segments == 0) firsts[i / num_segments] = before;
      const uint32_t count = places[i];
      places[i] = before;
      before += count;
    }
  }

  uint32_t* places;
  uint32_t num_segments;
  uint32_t* firsts;
};

// `value` fits `width` bits.
__device__ void SetBits(Counter* code, uint64_t place, uint64_t value, uint32_t width) {
  if (value == 0) return;
  atomicOr(code + place / 64, value << place % 64);
  if (place % 64 + width > 64) atomicOr(code + place / 64 + 1, value >> (64 - place % 64));
}

// Without `lists`, it only counts. Left to aim at more blocks, ptxas spills a register.
__global__ void __launch_bounds__(kThreads, 1)
    DealKernel(DeviceCandidates candidates, DeviceDeal deal, const DeviceList* lists,
               uint32_t key_shift, Counter* code) {
  const uint32_t segment = blockIdx.x * kThreads + threadIdx.x;
  const uint64_t first = uint64_t{segment} * deal.segment_tiles;
  for (uint64_t tile = first; tile < first + deal.segment_tiles && tile < candidates.num_tiles;
       ++tile) {
    ForEachKept(candidates, tile, [&](uint64_t grain, float magnitude) {
      const Stripes::Place place = deal.stripes.Locate(grain);
      const uint32_t before = deal.places[uint64_t{place.shard} * deal.num_segments + segment]++;
      if (lists == nullptr) return;
      const DeviceList list = lists[place.shard];
      const uint64_t number = before - list.first;
      const uint64_t offset = place.local - list.begin;
      SetBits(code, list.low_place + number * list.low_bits,
              offset & ((uint64_t{1} << list.low_bits) - 1), list.low_bits);
      SetBits(code, list.high_place + (offset >> list.low_bits) + number, 1, 1);
      if (list.key_bits == 0) return;
      SetBits(code, list.key_place + number * list.key_bits,
              (uint32_t{KeyOf(magnitude)} >> key_shift) - list.key_base, list.key_bits);
    });
  }
}

template <typename Source>
cudaError_t LaunchCount(cudaStream_t stream, Source source, uint64_t size, Histogram histogram) {
  const auto blocks = static_cast<uint32_t>(BlockSize(size, uint64_t{kThreads} * kManyItems));
  return Launch(stream, blocks, HistogramKernel<Source>, source, size, histogram);
}

template <typename Source>
cudaError_t LaunchRanking(cudaStream_t stream, Source source, uint64_t size, RankQuery query) {
  return LaunchPrefix(stream, Ranking<Source>{source, query}, size, query.space, query.total);
}

}  // namespace

cudaError_t LoadPicks() {
  const cudaError_t error =
      Load(HistogramKernel<DeviceCandidates>, HistogramKernel<DeviceGrains>, DealKernel);
  if (error != cudaSuccess) return error;
  return LoadPrefix<Ranking<Bins>, Ranking<GrainsInTiles>, Ranking<GrainsInRange>, Places>();
}

cudaError_t LaunchHistogram(cudaStream_t stream, DeviceCandidates candidates, Histogram histogram) {
  return LaunchCount(stream, candidates, candidates.num_slots, histogram);
}

cudaError_t LaunchHistogram(cudaStream_t stream, DeviceGrains grains, Histogram histogram) {
  return LaunchCount(stream, grains, grains.end - grains.begin, histogram);
}

cudaError_t LaunchRankBins(cudaStream_t stream, const Counter* bins, RankQuery query) {
  return LaunchRanking(stream, Bins{bins}, Histogram::kBins, query);
}

cudaError_t LaunchRankGrains(cudaStream_t stream, DeviceCandidates candidates, float least,
                             float most, RankQuery query) {
  return LaunchRanking(stream, GrainsInTiles{candidates, least, most}, candidates.num_tiles, query);
}

cudaError_t LaunchRankGrains(cudaStream_t stream, DeviceGrains grains, float least, float most,
                             RankQuery query) {
  return LaunchRanking(stream, GrainsInRange{grains, least, most}, grains.end - grains.begin,
                       query);
}

cudaError_t LaunchCountDealt(cudaStream_t stream, DeviceCandidates candidates, DeviceDeal deal,
                             PrefixSpace space, uint32_t* firsts) {
  const cudaError_t error = LaunchCodeDealt(stream, candidates, deal, nullptr, 0, nullptr);
  if (error != cudaSuccess) return error;
  return LaunchPrefix(stream, Places{deal.places, deal.num_segments, firsts},
                      uint64_t{deal.num_segments} * deal.stripes.num_shards(), space);
}

cudaError_t LaunchCodeDealt(cudaStream_t stream, DeviceCandidates candidates, DeviceDeal deal,
                            const DeviceList* lists, uint32_t key_shift, Counter* code) {
  return Launch(stream, BlocksFor(deal.num_segments), DealKernel, candidates, deal, lists,
                key_shift, code);
}

}  // namespace thresher::gpu
