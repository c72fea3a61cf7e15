// The kernels, as the host sees them. Each launch queues work on the stream and returns. All
// pointers are to device memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/job/stripes.h"
#include "kernels/sharing.h"

namespace thresher::gpu {

// A block takes a tile: the part of a piece between two multiples of this in the vector.
inline constexpr uint32_t kTileSize = 4096;

// The type that atomic operations take.
using Counter = unsigned long long;

struct DevicePiece {
  bool operator==(const DevicePiece&) const = default;

  uint64_t begin;
  uint64_t end;
  uint64_t first_block;  // How many tiles, or for sums chunks, the pieces before this one have.
  void* data;
  const void* weights;
  uint32_t first_find;  // In a scan: where its first tile's TileFinds are.
  float threshold;
  float boost;
  uint32_t shift;
  DType dtype;
  DType weight_dtype;
  bool idle;
};

// Any number of pieces, for one launch.
struct DeviceGradient {
  const DevicePiece* pieces;
  uint32_t num_pieces;
  uint32_t num_blocks;
  float* residual;  // Except for a commit, null stands for zeros.
  Scaling scaling;
  uint32_t grain_bits;
};

// The runtime loads a kernel when it is first used, which takes device memory. These load them now.
cudaError_t LoadScan();
cudaError_t LoadPicks();
cudaError_t LoadGather();
cudaError_t LoadCommit();
cudaError_t LoadSumScores();
cudaError_t LoadSweeps();

// ---- totals.cu

// The memory in which a prefix sum works. The next one on the same stream can use it again.
struct PrefixSpace {
  uint64_t* sums;
  uint32_t num_sums;
  void* storage;  // CUB's own.
  size_t storage_bytes;
};

// Finds how much storage CUB needs for up to `count` sums on the current device.
cudaError_t SizeRunningTotals(uint32_t count, size_t& storage_bytes);
cudaError_t LoadRunningTotals(cudaStream_t stream, PrefixSpace space);
// Adds to each of the first `count` sums all those before it.
cudaError_t LaunchRunningTotals(cudaStream_t stream, PrefixSpace space, uint32_t count);

// ---- scan.cu

struct ScanCounters {
  Counter count;       // Of candidates. Exact, also when the slots have run out.
  Counter non_finite;  // Not zero if any value is Inf or NaN.
};

// The slots that hold one tile's candidates, in the order of the vector.
struct TileFinds {
  uint32_t first_slot;
  uint32_t count;
};

// Keeps the grains of a larger magnitude, and those of the same that come before `tie_end`.
struct Cut {
  THRESHER_PORTABLE bool Keeps(uint64_t grain, float own) const {
    return own > magnitude || (own == magnitude && grain < tie_end);
  }

  float magnitude = 0;
  uint64_t tie_end = uint64_t{1} << 48;
};

struct DeviceScan {
  // The values that are searched for candidates. The rest are only checked for Inf and NaN.
  uint64_t begin;
  uint64_t end;
  Cut cut;
  bool draws;  // Whether the rule has a draw key.
  uint64_t draw_key;
  ScanCounters* counters;
  TileFinds* finds;  // Set for the tiles that are searched.
  uint64_t num_slots;
  uint16_t* offsets;  // The index of a candidate's first value, modulo kTileSize.
  float* magnitudes;
};

// For pieces that are not idle.
cudaError_t LaunchScan(cudaStream_t stream, DeviceGradient gradient, DeviceScan scan);

// ---- picks.cu

// What a scan has left in the slots, as far as the cut keeps it.
struct DeviceCandidates {
  DeviceGradient scanned;  // Ascending.
  uint32_t first_tile;     // Those that were searched.
  uint32_t num_tiles;
  const TileFinds* finds;
  const uint16_t* offsets;
  const float* magnitudes;
  uint32_t num_slots;  // In use.
  Cut cut;
};

// Every grain in [begin, end) of the pieces that are not idle.
struct DeviceGrains {
  DeviceGradient gradient;
  uint64_t begin;
  uint64_t end;
};

// Asks which items hold certain ranks, counting from 1, where an item may stand for several.
struct RankQuery {
  struct Answer {
    uint64_t item;
    uint64_t before;  // The ranks that earlier items hold.
    uint64_t weight;  // Its own.
  };

  const uint64_t* ranks;
  uint32_t size;
  Answer* answers;
  uint64_t* total;  // Starts at zero.
  PrefixSpace space;
};

// Counts magnitudes by their key or, given a key, those that have it by their remaining bits.
struct Histogram {
  static constexpr uint32_t kBins = 1 << 16;
  static constexpr uint32_t kByKey = kBins;

  Counter* bins;  // Start at zero.
  uint32_t key;
};

// Of all the slots, whatever the cut.
cudaError_t LaunchHistogram(cudaStream_t stream, DeviceCandidates candidates, Histogram histogram);
cudaError_t LaunchHistogram(cudaStream_t stream, DeviceGrains grains, Histogram histogram);
// The items are the bins, from the highest down.
cudaError_t LaunchRankBins(cudaStream_t stream, const Counter* bins, RankQuery query);
// The items are the grains with a magnitude in [least, most], from the left.
cudaError_t LaunchRankGrains(cudaStream_t stream, DeviceCandidates candidates, float least,
                             float most, RankQuery query);
cudaError_t LaunchRankGrains(cudaStream_t stream, DeviceGrains grains, float least, float most,
                             RankQuery query);

// A thread deals the candidates of a segment of tiles.
struct DeviceDeal {
  Stripes stripes;
  uint32_t segment_tiles;
  uint32_t num_segments;
  uint32_t* places;  // For each shard, and within that for each segment. Start at zero.
};

// Where a shard's CodedList goes. Places in the code count bits.
struct DeviceList {
  uint64_t begin;  // Of its range.
  uint64_t low_place;
  uint64_t high_place;
  uint64_t key_place;
  uint32_t first;  // How many candidates earlier shards have.
  uint16_t key_base;
  uint8_t low_bits;
  uint8_t key_bits;
};

// Sets each of deal.places to how many candidates come before, and `firsts` to each shard's first.
cudaError_t LaunchCountDealt(cudaStream_t stream, DeviceCandidates candidates, DeviceDeal deal,
                             PrefixSpace space, uint32_t* firsts);
// `code` starts as zeros.
cudaError_t LaunchCodeDealt(cudaStream_t stream, DeviceCandidates candidates, DeviceDeal deal,
                            const DeviceList* lists, uint32_t key_shift, Counter* code);

// ---- gather.cu and commit.cu

// The runs of a selection, or some of them, and the values there.
struct DeviceRuns {
  void* starts;  // 64 bits each if `wide`, or else 32.
  bool wide;
  uint32_t num_starts;
  uint32_t length_bits;
  uint32_t count;  // Of values.
  uint8_t* sent;   // LaunchCommit and LaunchSettle need it only for a narrow wire type.
  const uint8_t* means;
  const float* refunds;  // May be null.
};

// A Selection. Its list, if it has one, has passed CheckEliasFano.
struct DeviceSelection {
  Stripes stripes;
  uint32_t shard;
  uint32_t grain_bits;
  const uint8_t* code;  // Null without a list.
  uint64_t low_bytes;
  uint64_t high_bytes;
  uint32_t low_bits;
  uint64_t begin;
  uint64_t end;
};

// These two set `disorder` for a list that does not ascend within its range. The first writes
// runs.starts, and the second runs.sent.
cudaError_t LaunchDecode(cudaStream_t stream, DeviceSelection selection, DeviceRuns runs,
                         PrefixSpace space, Counter* disorder);
cudaError_t LaunchGather(cudaStream_t stream, DeviceGradient gradient, DeviceRuns runs,
                         WireType wire, Counter* disorder);

// See Backend::Commit.
cudaError_t LaunchCommit(cudaStream_t stream, DeviceGradient gradient, const DeviceRuns* updates,
                         uint32_t num_updates, WireType wire);
// After that, for an update that it was not given.
cudaError_t LaunchSettle(cudaStream_t stream, DeviceGradient gradient, DeviceRuns update,
                         WireType wire);
// See Backend::Share.
cudaError_t LaunchShare(cudaStream_t stream, DeviceGradient weights, Sharing sharing,
                        DeviceRuns update, WireType wire);

// See Backend::Scale.
cudaError_t LaunchScale(cudaStream_t stream, DeviceGradient unsent, DeviceRuns runs, float factor);

cudaError_t LaunchFillWithNan(cudaStream_t stream, DeviceGradient gradient);

// ---- sums.cu

// Writes the moments of each chunk, of kMomentChunk values from the start of a piece.
cudaError_t LaunchSumScores(cudaStream_t stream, DeviceGradient gradient, bool bare,
                            Moments* chunks);

// ---- sweep.cu

// Warps add their findings to one of many sums, so that their atomics seldom meet.
inline constexpr uint32_t kSurveySums = 64;
struct DeviceSums {
  Counter fingerprint;
  double gap_squares;
  double shared_squares;
  Counter num_steady;
  Counter num_turned;
};

// Both arrays start as zeros.
struct DeviceSurvey {
  DeviceSums* sums;
  Counter* largest_bits;  // For each piece.
};

// For any sweep but kAbsorb.
cudaError_t LaunchSweep(cudaStream_t stream, Sweep sweep, DeviceGradient weights, Sharing sharing,
                        DeviceSurvey survey);

// A run of tiles.
struct DeviceChunk {
  uint64_t origin;  // The index with which the arrays θ, e and a begin. A multiple of kTileSize.
  uint32_t first_block;
  uint32_t num_blocks;
};

cudaError_t LaunchAbsorb(cudaStream_t stream, DeviceGradient weights, DeviceChunk chunk,
                         Sharing sharing, DeviceSurvey survey);

}  // namespace thresher::gpu
