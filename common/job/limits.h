// Every bound that thresher enforces, with its reason.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace thresher {

// A shard sizes tables by these before it has seen any values.
inline constexpr uint32_t kMaxWorkers = 1U << 14;
inline constexpr uint32_t kMaxShards = 1U << 10;
inline constexpr uint32_t kMaxSlices = 1U << 8;
// The first rank of a site has three connections to each other.
inline constexpr uint32_t kMaxRanksOfSite = 1U << 8;
inline constexpr uint32_t kMaxTensors = 1U << 20;

// Keeps the product of a count and a rank within 64 bits.
inline constexpr uint64_t kMaxVectorSize = uint64_t{1} << 40;

// A grain lies within one warp's part of a CUDA tile. Longer ones would save no bytes to speak of.
inline constexpr uint32_t kMaxGrain = 64;

// Far beyond what trains. It keeps a density above the least that the search for one tries.
inline constexpr double kMaxCompression = 1e6;

// Job and run names are in every header and in metric labels.
inline constexpr size_t kMaxJobNameBytes = 128;
inline constexpr size_t kMaxTensorNameBytes = 1024;

// A shard parses a job's description before it can check it. Room for 100,000 long names.
inline constexpr size_t kMaxSpecBytes = size_t{64} << 20;

// Below this, an ordinary hiccup of the scheduler would pass for a death.
inline constexpr uint32_t kMinHeartbeatMilliseconds = 1000;
inline constexpr uint32_t kMaxHeartbeatMilliseconds = 24 * 3600 * 1000;

// Key files are read whole, and an allow-list again and again. Room for 100,000 keys.
inline constexpr size_t kMaxKeyFileBytes = size_t{16} << 20;

// Reasons and notes are cut to this, so that a header always fits one frame.
inline constexpr size_t kMaxReasonBytes = 4096;

// Replies without a payload are not charged to a job, so they must stay small.
inline constexpr int kMaxListedRanks = 16;

// Bound the series that one job can give Prometheus.
inline constexpr size_t kMaxShownPartitions = 64;
inline constexpr size_t kMaxShownRanks = 32;

// Keeps a load report, and the lead shard's work on it, small.
inline constexpr uint32_t kMaxReportQuantiles = 256;

// ZeroMQ allocates a whole frame on reading its length, and sees progress only frame by frame.
inline constexpr size_t kMaxFrameBytes = size_t{256} << 10;

// The shortest chunk of values is still long beside its header. A shard keeps a record of each
// chunk until the round ends. ChunkBytes picks the length.
inline constexpr uint64_t kChunkBytes = uint64_t{64} << 10;
inline constexpr uint32_t kMaxChunks = 4096;

// A worker that follows the protocol has the most replies outstanding in a ring all-reduce, which
// takes 2(n - 1) relays. The bound also covers kMaxChunks.
inline constexpr int kMaxQueuedReplies = 2 * kMaxWorkers + 1024;

// What a shard is sent of weights in a first round. It holds two rounds, and so little of a large
// model. On a long link the rounds grow, until a worker sends kMaxCollectiveBytes in each.
inline constexpr uint64_t kCollectiveBytes = uint64_t{4} << 20;
inline constexpr uint64_t kMaxCollectiveBytes = uint64_t{64} << 20;

// What one connection has under way at most, with Linux's defaults. See common/net/bundle.h.
inline constexpr uint64_t kWindowBytes = uint64_t{3} << 20;
// The lanes to one shard fill 2 Gbit/s at a round trip of 200 ms. Each takes two of a worker's file
// descriptors, so it opens fewer where there are many shards.
inline constexpr uint32_t kMaxLanes = 16;
inline constexpr uint32_t kMaxLanesOfWorker = 64;
constexpr uint32_t MostLanes(uint32_t num_shards) {
  return std::clamp(kMaxLanesOfWorker / num_shards, 1U, kMaxLanes);
}

// A replica's settings and its note travel in a header, beside a bit for each tensor.
inline constexpr size_t kMaxSettingsBytes = size_t{32} << 10;
inline constexpr size_t kMaxRates = 4096;
inline constexpr size_t kMaxNoteBytes = size_t{64} << 10;

// A roster travels in one header.
inline constexpr uint32_t kMaxElasticWorkers = 1024;
// What the lead shard keeps of a worker's status.
inline constexpr size_t kMaxMemberStatusBytes = 256;

// Short enough that a round's message never waits long behind one.
inline constexpr uint64_t kFetchBytes = uint64_t{32} << 10;
// What a shard holds of one job's fetches, and what each costs it beside its own bytes.
inline constexpr uint64_t kMaxFetchBytesHeld = uint64_t{64} << 20;
inline constexpr uint64_t kFetchOverheadBytes = 512;

// Of one job. A shard answers each ten times a second.
inline constexpr size_t kMaxFollowers = 256;
// A follower gets the model's untrained tensors in snapshots of this size, so that no worker has to
// copy a large frozen model at once.
inline constexpr uint64_t kSnapshotTensorBytes = uint64_t{64} << 20;

// The names that a job may log. They travel with heartbeats, and are in metric labels.
inline constexpr size_t kMaxLoggedNames = 16;
inline constexpr size_t kMaxLoggedNameBytes = 64;

// The elastic jobs that a shard remembers after their workers have gone. Each takes under 3 KiB.
inline constexpr size_t kMaxRememberedJobs = 1U << 14;

// At its own pace, a worker that has taken this many steps since the last result waits for the
// next.
inline constexpr uint64_t kMaxStepsAhead = 128;
// Equal workers stay within this many steps of each other. So one that is no further behind skips
// no step, and keeps its own learning rates.
inline constexpr uint64_t kSlackSteps = 8;
// Below this an automatic density would spoil the model, so the rounds grow longer instead.
inline constexpr double kMinSteeredDensity = 0.004;
// Keeps the count of dealt rows far from overflowing.
inline constexpr uint64_t kMaxRowsAtOnce = uint64_t{1} << 32;
// A host's name is cut to this, since it is in metric labels.
inline constexpr size_t kMaxHostBytes = 64;

inline constexpr int kMaxThreads = 256;

}  // namespace thresher
