// What a shard does for replicas, beyond their sums.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/wire/message.h"

namespace thresher {

// From each rank's Collective, a message with the result's payload.
absl::StatusOr<Message> AnswerCollectives(std::span<const Message> collectives);

// From each rank's Values or Collective, their joint status, if they all gave one.
std::optional<wire::ReplicaStatus> JoinStatuses(std::span<const Message> parts);

struct Judgement {
  bool skips = false;            // The round's means hold an edit, or a broken rank's change.
  std::vector<uint32_t> broken;  // The ranks whose change is dropped.
};

// From each rank's Values, and their joint status.
Judgement JudgeChanges(std::span<const Message> parts, const wire::ReplicaStatus& all);

}  // namespace thresher
