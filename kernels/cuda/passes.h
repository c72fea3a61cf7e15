// The device's passes. Each call queues work on the stream and returns. All pointers are to device
// memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/arithmetic.h"

namespace thresher::gpu {

// One warp takes a tile, and each of its threads every 32nd value of it.
inline constexpr uint64_t kTileSize = 256;

struct DevicePiece {
  uint64_t begin;
  uint64_t end;
  uint64_t first_tile;  // The tiles of the pieces before this one.
  void* data;
  const void* weights;
  float threshold;
  DType dtype;
  DType weight_dtype;
  bool idle;
};

// Any number of pieces, for one launch.
struct DeviceGradient {
  const DevicePiece* pieces;
  uint64_t num_pieces;
  uint64_t num_tiles;
  float* residual;
  Scaling scaling;
};

struct ScanCounters {
  uint64_t count;
  uint64_t non_finite;
};

// Candidates are appended in no order, while there is room. They are counted exactly.
struct DeviceScan {
  uint64_t begin;
  uint64_t end;
  float threshold;
  uint64_t capacity;
  ScanCounters* counters;
  uint64_t* indices;
  float* magnitudes;
};

// Runs, with one wire value for each position.
struct DeviceRuns {
  const void* starts;  // 64 bits each if `wide`, or else 32, to halve the copy.
  bool wide;
  uint32_t length;
  uint64_t count;  // Of positions.
  WireType wire;
  void* values;
  const float* refunds;  // May be null.
};

struct DevicePairs {
  uint64_t size;
  uint64_t* indices;
  float* values;
};

// In a merged list, where the second of two equal indices would be.
inline constexpr uint64_t kHole = UINT64_MAX;

cudaError_t LaunchScan(cudaStream_t stream, DeviceGradient gradient, DeviceScan scan);

// The scan of a rule with a draw key.
cudaError_t LaunchMark(cudaStream_t stream, DeviceGradient gradient, DeviceScan scan, uint64_t key);

// For a gradient whose tiles have kMomentChunk values. Writes the moments of each tile to `tiles`,
// by way of kMomentLanes times as many `lanes`.
cudaError_t LaunchSumScores(cudaStream_t stream, DeviceGradient gradient, bool bare, Moments* lanes,
                            Moments* tiles);

// `sum` is as long as `a` and `b` together.
cudaError_t LaunchMerge(cudaStream_t stream, DevicePairs a, DevicePairs b, DevicePairs sum);

// The temporary memory that sorting `count` candidates may use.
size_t SortScratchBytes(uint64_t count);
// Orders the first `count` candidates by index, which makes the scan deterministic.
cudaError_t LaunchSort(cudaStream_t stream, DeviceScan scan, uint64_t count, char* scratch);

// Writes the contributions to runs.values.
cudaError_t LaunchGather(cudaStream_t stream, DeviceGradient gradient, DeviceRuns runs);
// e = a and g = 0.
cudaError_t LaunchAbsorb(cudaStream_t stream, DeviceGradient gradient);
// After that: takes the contributions out of e, adds the refunds, and writes runs.values into g.
cudaError_t LaunchSettle(cudaStream_t stream, DeviceGradient gradient, DeviceRuns runs);
cudaError_t LaunchFillWithNan(cudaStream_t stream, DeviceGradient gradient);

}  // namespace thresher::gpu
