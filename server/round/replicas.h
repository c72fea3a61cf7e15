// What a shard does for replicas, beyond their sums.
#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "common/wire/message.h"

namespace thresher {

// From each rank's Collective, a message with the result's payload.
absl::StatusOr<Message> AnswerCollectives(std::span<const Message> collectives);

// From each rank's Values or Collective, sets the result's joint status, if the ranks gave
// theirs.
void JoinStatuses(std::span<const Message> parts, wire::Result& result);

}  // namespace thresher
