// A replica's options, checked and in the form that ranks compare.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/sharing.h"
#include "thresher/replica.h"
#include "worker/config.h"

namespace thresher {

// All but the layout.
absl::StatusOr<wire::Replication> ReplicationOf(const ReplicaOptions& options);

absl::StatusOr<Config> ReplicaConfig(const ReplicaOptions& given,
                                     const std::vector<Weights>& weights);

inline bool HasMomentum(const wire::Replication& options) {
  return options.outer_momentum() > 0 || options.trend() > 0;
}

// The type of the unsent change and of the momentum. A job that sends fp32 wants no rounding, and
// in bf16 a momentum that decays very slowly would round back to itself.
inline DType ArrayType(const Config& config) {
  const bool exact = config.shape.wire() == WireType::kFloat32 ||
                     config.spec.replication().outer_momentum() > 0.97;
  return exact ? DType::kFloat32 : DType::kBFloat16;
}

// `arrays`, with the outer step for a result that is the mean over that many workers. `all` is how
// the ranks stand in that round: once all wait for a sync, the momentum rests.
Sharing ForResult(Sharing arrays, const Config& config, int workers,
                  const wire::ReplicaStatus& all);

}  // namespace thresher
