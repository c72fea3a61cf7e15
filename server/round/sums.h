// From every rank's Values to a shard's Result.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "common/job/job_spec.h"
#include "common/wire/message.h"
#include "server/round/senders.h"

namespace thresher {

// A message whose payload is the means of `count` values from each rank.
absl::StatusOr<Message> SumValues(const JobShape& shape, std::span<const Payload> values,
                                  uint64_t count, const Senders& senders);

// A Result with the means of the largest sums of each rank's pairs, at a shard of `shard_size`.
absl::StatusOr<Message> SumPairs(const JobShape& shape, uint64_t step, uint64_t shard_size,
                                 std::span<const Message> values);

}  // namespace thresher
