// What failed and who is at fault, as data. The words of a message are for people, and may change.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"

namespace thresher {

// The numbers travel between workers and shards, and never change.
enum class Cause : uint8_t {
  kUnknown = 0,  // There is no failure.
  kInvalidArgument = 1,
  kMisuse = 2,  // A call at the wrong time, as on a closed client.
  kInterrupted = 3,
  kSystem = 4,    // The operating system or the device has refused.
  kBadState = 5,  // Saved state is damaged, or from a newer release.

  kRankAbsent = 6,      // It had not joined by the timeout.
  kRankLate = 7,        // It was connected, and had not sent its part by the timeout.
  kRankLost = 8,        // It is dead, frozen or cut off.
  kRankFailed = 9,      // It has said that it failed.
  kRankClosed = 10,     // It has closed its client, and the others still need it.
  kRankTaken = 11,      // Two live processes claim it.
  kRankRestarted = 12,  // It is a new process, and the others are not.
  kMismatch = 13,       // Ranks differ in their options, tensors or state.

  kShardUnreachable = 14,
  kShardSlow = 15,  // It was alive and waiting for nobody, and had not answered by the timeout.
  kKeyRefused = 16,
  kLimit = 17,     // There is no room, in memory or under one of a shard's limits.
  kProtocol = 18,  // A message was malformed, or of another version.

  kJobFinished = 19,  // The elastic job of this name has ended, or may have, without this worker.
  kNoSuchJob = 20,    // There is none of this name to follow or pull.
};

struct Fault {
  bool operator==(const Fault&) const = default;

  Cause cause = Cause::kUnknown;
  // The rank at fault; of several, one. If `shard` is set, the rank in which that shard runs.
  std::optional<int> rank = std::nullopt;
  // The shard at fault, by its place in `servers`. One that only reports a fault is not named.
  std::optional<int> shard = std::nullopt;
};

// For any status that thresher returns.
Fault CauseOf(const absl::Status& status);

// As Python's thresher.Error.cause has it: "rank_lost" for kRankLost.
const char* NameOf(Cause cause);

}  // namespace thresher
