// Whole replicas under a seeded schedule of faults.
#pragma once

#include <cstdint>
#include <ostream>

#include "absl/status/status.h"
#include "thresher/replica_options.h"

namespace thresher::test {

// Runs a fixed or an elastic job to its end. Fails with the first invariant that is broken, of
// those that docs/internals/testing.md lists. Writes each event to `trace`, if that is given.
absl::Status RunReplicaChurn(uint64_t seed, Pace pace = Pace::kLockstep,
                             std::ostream* trace = nullptr);

// The same for an elastic job with a keeper and a follower, at either pace.
absl::Status RunKeptChurn(uint64_t seed, std::ostream* trace = nullptr);

}  // namespace thresher::test
