#include "cli/cost_model.h"

#include <algorithm>
#include <cmath>

#include "common/job/limits.h"
#include "common/values.h"
#include "common/wire/chunk_bytes.h"
#include "worker/options/compression.h"
#include "worker/replica/meter.h"
#include "worker/replica/options.h"

namespace thresher::cli {
namespace {

// What Ethernet, IP and TCP leave of a link.
constexpr double kPayloadShare = 1448.0 / 1514;
constexpr double kBackwardShare = 2.0 / 3;
constexpr double kMagnitudeBytes = 1;
constexpr double kLeanMagnitudeBytes = 0.75;

// Fitted to runs on one core; see docs/reference/planning.md.
constexpr double kSecondsPerGrain = 12e-9;  // A worker decodes, gathers and settles it.
constexpr double kSecondsPerValue = 4e-9;
constexpr double kSecondsPerCandidate = 20e-9;  // Its owner collects and codes it.
constexpr double kShardSecondsPerCandidate = 10e-9;
constexpr double kSecondsPerByte = 2e-9;  // Sent or received, with encryption.

// Fitted to the study; see docs/reference/planning.md.
constexpr double kExtraStepsAtOnePercent = 0.3;
constexpr double kExtraStepsOfLateness = 0.1;  // For each doubling of every + delay beyond 2.
constexpr double kExtraStepsPower = 0.7;

double IndexBytes(double density) { return (2 - std::log2(std::min(density, 1.0))) / 8; }

// One worker's messages in a step, to or from all shards.
struct Traffic {
  double candidates = 0;
  double picks = 0;
  double selection = 0;
  double values = 0;  // The means take as many.
};

Traffic TrafficOf(const Scenario& job) {
  const double selected = job.density * job.parameters;
  const double values = selected * static_cast<double>(BlockBytes(job.wire)) /
                        static_cast<double>(BlockValues(job.wire));
  if (job.density == 1) return {.values = values};
  // See trim::Quota.
  const bool lean = job.grain > 1 || IsNarrow(job.wire);
  const double spread = lean ? std::clamp(job.workers / 4.0, 1.5, 2.0) : 2;
  const double candidates = std::min(spread * selected, job.parameters) / job.grain / job.workers;
  const double key_bytes = lean ? kLeanMagnitudeBytes : kMagnitudeBytes;
  return {candidates, candidates * (IndexBytes(spread * job.density) + key_bytes),
          selected / job.grain * IndexBytes(job.density), values};
}

// What a replica does while its optimizer waits: a sweep reads θ, and reads and writes the weights,
// e and the advance. A result then changes the selected values.
double SweepSeconds(const Scenario& job) {
  return 18 * job.parameters / job.memory_rate + job.density * job.parameters * kSecondsPerValue;
}

// The scan reads g, and e in one partition. The commit reads and writes both.
double WorkerSeconds(const Scenario& job, const Traffic& traffic) {
  const double reads = job.density == 1 ? 3 : 1.0 / job.workers;
  const double passes = 4 * job.parameters * (reads + (job.sends_updates ? 0 : 5));
  const double selected = job.density == 1 ? 0 : job.density * job.parameters;
  return passes / job.memory_rate + (job.sends_updates ? SweepSeconds(job) : 0) +
         selected / job.grain * kSecondsPerGrain + selected * kSecondsPerValue +
         traffic.candidates * kSecondsPerCandidate;
}

}  // namespace

double ExchangeBytes(const Scenario& job) {
  const Traffic traffic = TrafficOf(job);
  return traffic.picks + traffic.selection + 2 * traffic.values;
}

double ExchangeSeconds(const Scenario& job, uint32_t shards) {
  const Traffic traffic = TrafficOf(job);
  const double n = job.workers;
  const double count = shards == kEmbedded ? n : shards;
  const double load = n / count;  // A shard's traffic, as a multiple of a worker's.
  const double indices = traffic.picks + traffic.selection;
  // What TCP's windows let through to all shards.
  const double lanes = count * MostLanes(static_cast<uint32_t>(count));
  const double link_rate = std::min(job.link_rate, lanes * kWindowBytes / job.round_trip_seconds);
  double link = 0;
  double cipher = ExchangeBytes(job) * kSecondsPerByte;
  if (shards == kEmbedded) {
    // A host's link carries both a worker's and a shard's messages, but not those between the two.
    link = (n - 1) / n * (indices + 2 * traffic.values) / link_rate;
    cipher *= 2 * (n - 1) / n;
  } else {
    // The means come down while the values go up, a chunk behind them.
    const uint64_t chunk_bytes =
        ChunkBytes(job.wire, static_cast<uint64_t>(traffic.values / count));
    const double lag = std::min(traffic.values, count * static_cast<double>(chunk_bytes));
    link = (indices + traffic.values + lag) / std::min(link_rate, job.shard_link_rate / load);
    cipher *= std::max(1.0, load);
  }
  const bool picks_early = job.sends_updates && TakesOneTrip(job.every, job.delay, job.density);
  // Only the values are encrypted while others are under way.
  const double overlapping = 2 * traffic.values / ExchangeBytes(job) * cipher;
  return WorkerSeconds(job, traffic) + load * traffic.candidates * kShardSecondsPerCandidate +
         std::max(link / kPayloadShare, overlapping) + (cipher - overlapping) +
         (job.density == 1 || picks_early ? 1 : 2) * job.round_trip_seconds;
}

double HiddenSeconds(const Scenario& job, uint32_t shards) {
  if (!job.sends_updates) return 0;
  return std::min(ExchangeSeconds(job, shards) - SweepSeconds(job),
                  job.delay * job.compute_seconds);
}

double StepSeconds(const Scenario& job, uint32_t shards) {
  return job.compute_seconds +
         (ExchangeSeconds(job, shards) - HiddenSeconds(job, shards)) / job.every;
}

Scenario WithSteeredDensity(Scenario job, uint32_t shards) {
  ClientOptions format;
  SetSteeredFormat(format);
  job.grain = static_cast<uint32_t>(format.grain);
  job.wire = format.wire;
  job.density = format.density;
  const double allowed = absl::ToDoubleSeconds(TimeForBytes(
      absl::Seconds(job.compute_seconds), job.delay, absl::Seconds(job.round_trip_seconds)));
  // As a worker does, it takes the link's time to be in proportion to the density.
  for (int round = 0; round < 10; ++round) {
    const double time =
        ExchangeSeconds(job, shards) - WorkerSeconds(job, TrafficOf(job)) - job.round_trip_seconds;
    job.density = std::clamp(job.density * allowed / time, kMinSteeredDensity, *format.density);
  }
  return job;
}

double RoundSteps(const Scenario& job, uint32_t shards) {
  const double steps = (ExchangeSeconds(job, shards) - SweepSeconds(job)) / job.compute_seconds;
  return std::clamp<double>(std::ceil(steps), job.every, kMaxStepsAhead);
}

double StepSecondsAtOwnPace(const Scenario& job, uint32_t shards) {
  const double steps = RoundSteps(job, shards);
  return std::max(job.compute_seconds + SweepSeconds(job) / steps,
                  ExchangeSeconds(job, shards) / steps);
}

uint32_t ShardsNeeded(const Scenario& job) {
  const auto step = [&](uint32_t shards) { return StepSeconds(job, shards); };
  // More than one for each worker would mostly add machines.
  double best = step(1);
  for (uint32_t shards = 2; shards <= std::min(job.workers, kMaxShards); ++shards) {
    best = std::min(best, step(shards));
  }
  uint32_t needed = 1;
  while (step(needed) > 1.05 * best) ++needed;
  return needed;
}

double AllReduceStepSeconds(const Scenario& job, double bytes_per_value) {
  const double hops = 2.0 * (job.workers - 1);
  const double ring =
      hops * (bytes_per_value * job.parameters / job.workers / (job.link_rate * kPayloadShare) +
              job.round_trip_seconds / 2);
  return job.compute_seconds + std::max(0.0, ring - kBackwardShare * job.compute_seconds);
}

double ExtraSteps(const Scenario& job) {
  if (job.density == 1 && !job.sends_updates) return 0;
  const double doublings = job.sends_updates ? std::log2((job.every + job.delay) / 2.0) : 0;
  return kExtraStepsOfLateness * std::max(0.0, doublings) +
         kExtraStepsAtOnePercent * std::pow(0.01 * job.every / job.density, kExtraStepsPower);
}

}  // namespace thresher::cli
