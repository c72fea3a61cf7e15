// From every rank's Values to a shard's Result.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/job_spec.h"
#include "common/wire/message.h"

namespace thresher {

// What the ranks' headers have said about their values in a round.
struct Senders {
  std::vector<bool> idle;  // Empty, or whether each rank is left out. At least one is not.
  float lag = 0;           // The largest.
};

// A message whose payload is the means of `count` values from each rank.
absl::StatusOr<Message> SumValues(const JobShape& shape, std::span<const Payload> values,
                                  uint64_t count, const Senders& senders);

// A Result with the means of the largest sums of each rank's pairs, at a shard of `shard_size`.
absl::StatusOr<Message> SumPairs(const JobShape& shape, uint64_t step, uint64_t shard_size,
                                 std::span<const Message> values);

}  // namespace thresher
