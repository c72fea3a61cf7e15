// The payloads of Picks and Selection. Indices are in the shard's local numbering.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "common/message.h"
#include "common/range.h"

namespace thresher {

struct PickList {
  void clear() {
    indices.clear();
    keys.clear();
  }

  std::vector<uint64_t> indices;
  std::vector<uint16_t> keys;  // A magnitude key for each index, or none if nothing is trimmed.
};

// Makes `message` the Picks of `picks`, whose indices ascend strictly within `range`.
void WritePicks(const PickList& picks, Range range, Message& message);

// Appends the picks in `message` to `out`.
absl::Status ReadPicks(const Message& message, uint64_t shard_size, PickList& out);

void WriteSelection(std::span<const uint64_t> indices, uint64_t shard_size, Message& message);

// Appends the indices in `message` to `out`.
absl::Status ReadSelection(const Message& message, uint64_t shard_size, std::vector<uint64_t>& out);

}  // namespace thresher
