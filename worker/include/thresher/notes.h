// How a program sends a little of its own with a replica's exchanges, such as a model's buffers.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace thresher {

// At most 64 KiB. What comes back is the note of the first worker that has sent one, with the mean
// of the values of all that are on the same topic.
struct Note {
  uint32_t topic = 0;
  std::vector<float> values;
  std::string data;
};

// Each is optional, runs on the program's thread within a call of the replica, and must not call
// the replica.
struct Notes {
  // As an exchange starts. `exchange` counts them, and is the same on all workers.
  std::function<absl::StatusOr<std::optional<Note>>(uint64_t exchange)> write;
  // As its result is applied, if any worker has sent a note.
  std::function<absl::Status(const Note& note)> read;
  // A hash of the batches that this worker has begun with, or 0. Workers that give the same are
  // warned that they train on the same data.
  std::function<absl::StatusOr<uint64_t>()> hash_batches;
};

}  // namespace thresher
