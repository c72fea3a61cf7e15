// From every rank's Values to a shard's Result.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "common/job_spec.h"
#include "common/message.h"

namespace thresher {

// Sums `values`, which are by rank and all finite, as the job's scheme says. `selected` is how many
// indices were picked at this shard, or its size, and becomes how many the step has selected here.
absl::StatusOr<Message> Sum(const JobShape& shape, uint64_t step, std::span<const Message> values,
                            uint64_t& selected);

}  // namespace thresher
