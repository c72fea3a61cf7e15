// Between a replica's arrays and a ReplicaState.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "thresher/replica_state.h"
#include "worker/replica/shared_weights.h"

namespace thresher {

// In the order of a file.
inline constexpr std::array<std::pair<const char*, ReplicaState::Array>, 6> kReplicaArrays = {
    {{"shared", &ReplicaState::Arrays::shared},
     {"momentum", &ReplicaState::Arrays::momentum},
     {"residuals", &ReplicaState::Arrays::residual},
     {"weights", &ReplicaState::Arrays::weights},
     {"base", &ReplicaState::Arrays::base},
     {"advance", &ReplicaState::Arrays::advance}}};

// Bit i is set if the state has array i. Fails unless all of a tensor's are equally long.
absl::StatusOr<uint32_t> ArraysIn(const ReplicaState& state);
uint64_t SizeOf(const ReplicaState::Arrays& tensor);

// All but a state's `step` and `due`, which the caller keeps.
struct Checkpoint {
  enum class Kind : uint8_t { kExact, kPortable, kProgress };  // The last has no values.

  absl::StatusOr<ReplicaState> Save(Kind kind) const;
  absl::StatusOr<std::vector<float>> SaveArray(size_t tensor, ReplicaState::Array array) const;
  absl::Status Check(const ReplicaState& state) const;
  // For a state that has passed Check.
  absl::Status Load(const ReplicaState& state) const;

  const Config& config;
  CarriedState& carried;
  SharedWeights& weights;
};

}  // namespace thresher
