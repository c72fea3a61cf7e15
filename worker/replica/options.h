// A replica's options, checked and in the form that ranks compare.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/sharing.h"
#include "thresher/replica.h"
#include "worker/config.h"

namespace thresher {

absl::Status CheckSamples(double samples);

// All but the layout.
absl::StatusOr<wire::Replication> ReplicationOf(const ReplicaOptions& options);

absl::StatusOr<Config> ReplicaConfig(const ReplicaOptions& given,
                                     const std::vector<Weights>& weights);

// The default for a sparse exchange. There is time for two trips if each has a step to hide in, and
// the user has not asked for the longest delay. Above a density of a half, too few values are left
// for early picks.
inline bool TakesOneTrip(uint32_t every, uint32_t delay, double density) {
  return (delay < 2 || delay == every) && density <= 0.5;
}

inline bool HasMomentum(const wire::Replication& options) {
  return options.outer_momentum() > 0 || options.trend() > 0;
}

// A job that sends fp32 wants no rounding. In bf16, a momentum that decays very slowly would round
// back to itself.
inline DType UnsentType(const Config& config) {
  const bool exact = config.shape.wire() == WireType::kFloat32 ||
                     config.spec.replication().outer_momentum() > 0.97;
  return exact ? DType::kFloat32 : DType::kBFloat16;
}

// The automatic step's trend and advance share the two bytes that another step has for momentum.
inline ArrayType MomentumType(const Config& config) {
  const ArrayType usual = ArrayTypeOf(UnsentType(config));
  const bool small = config.spec.replication().automatic() && usual != ArrayType::kFloat32;
  return small ? ArrayType::kFloat8 : usual;
}

// Without some advance, a change would leave no record of its sign.
inline constexpr float kLeastAdvanceRate = 1.0F / 16;
inline constexpr float kMostAdvanceRate = 2;

// An optimizer's momentum makes its changes lag. The automatic step measures how much, by how few
// of them have turned since the last exchange, and makes up for part of that by an advance.
float AdvanceRate(uint64_t num_steady, uint64_t num_turned);

// From 0 to 1: how much of the automatic step applies after the round that `all` is from. Its parts
// pay off only where workers average out each other's noise. At 0, a worker's weights move as they
// would without thresher.
float StrengthOfStep(const Config& config, const wire::ReplicaStatus& all);

// How long an average value waits to be sent, if the rounds are like the one that `all` is from.
double StepsBetweenSends(const Config& config, const wire::ReplicaStatus& all);

// `arrays`, with the outer step for a result that is the mean over that many workers. `all` is how
// the ranks stand in that round: once all wait for a sync, the momentum rests.
Sharing ForResult(Sharing arrays, const Config& config, int workers,
                  const wire::ReplicaStatus& all);

}  // namespace thresher
