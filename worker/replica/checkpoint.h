// A replica's checkpoint without its values, which a Holding has.
#pragma once

#include "absl/status/statusor.h"
#include "proto/state.pb.h"
#include "thresher/replica_state.h"
#include "worker/replica/shared_weights.h"

namespace thresher {

// These two leave out the tensors.
wire::ReplicaHeader HeaderOfProgress(const ReplicaState& state);
ReplicaState ProgressIn(const wire::ReplicaHeader& header);

// Without what only its own worker can use, and without an exchange under way.
ReplicaState PortableProgress(const ReplicaState& state);

// All but a state's `step` and `due`, which the caller keeps.
struct Checkpoint {
  ReplicaState Save() const;
  // `values` is what Holding::Check has said.
  absl::Status Check(const ReplicaState& state, const absl::Status& values) const;
  // For a state that has passed Check, once its values are in place.
  absl::Status Load(const ReplicaState& state) const;

  const Config& config;
  CarriedState& carried;
  SharedWeights& weights;
};

}  // namespace thresher
