// How long a step takes with `trim`, and with a ring all-reduce. See docs/reference/planning.md.
#pragma once

#include <cstdint>

#include "thresher/buffer.h"

namespace thresher::cli {

// A job and its machines, in values, bytes and seconds.
struct Scenario {
  double parameters;
  double compute_seconds;  // Forward, backward and the optimizer.
  uint32_t workers;
  double density;
  uint32_t grain;
  WireType wire;
  double link_rate;  // Each way.
  double shard_link_rate;
  double round_trip_seconds;
  double memory_rate;  // Read plus written, in a worker's passes.
  bool sends_updates = false;
  uint32_t every = 1;  // Steps for each exchange.
  uint32_t delay = 0;
};

inline constexpr uint32_t kEmbedded = 0;  // For a number of shards: one inside each worker.

double ExchangeSeconds(const Scenario& job, uint32_t shards);

// The part of that during which a worker goes on computing.
double HiddenSeconds(const Scenario& job, uint32_t shards);

// The mean step, with what is not hidden.
double StepSeconds(const Scenario& job, uint32_t shards);

// These three are for replicas at their own pace, where `compute_seconds` is the fastest one's.
// The job in the format, and at the density, that an automatic compression would settle on.
Scenario WithSteeredDensity(Scenario job, uint32_t shards);
double RoundSteps(const Scenario& job, uint32_t shards);
double StepSecondsAtOwnPace(const Scenario& job, uint32_t shards);

// What a worker sends and receives in an exchange, for shards that stand apart.
double ExchangeBytes(const Scenario& job);

// The fewest shards that stand apart with which a step is within 5% of its best.
uint32_t ShardsNeeded(const Scenario& job);

// A whole step, with the ring at work during backward.
double AllReduceStepSeconds(const Scenario& job, double bytes_per_value);

// How many more steps than dense training it takes to reach that one's loss, as a fraction.
double ExtraSteps(const Scenario& job);

}  // namespace thresher::cli
