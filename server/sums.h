// From every rank's Values to a shard's Result.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "common/job_spec.h"
#include "common/message.h"

namespace thresher {

// A message whose payload is the means of `count` values from each rank.
absl::StatusOr<Message> SumValues(WireType wire, std::span<const Payload> values, uint64_t count);

// Sums `values`, which are by rank and all finite, as the job's scheme says. `selected` is how many
// indices were picked at this shard, or its size, and becomes how many the step has selected here.
// `remaining` of them have not come in chunks.
absl::StatusOr<Message> Sum(const JobShape& shape, uint64_t step, std::span<const Message> values,
                            uint64_t remaining, uint64_t& selected);

}  // namespace thresher
