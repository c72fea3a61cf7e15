// What replicas do together outside their steps. Every rank makes the same calls, and each blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "absl/status/statusor.h"
#include "worker/io/driver.h"

namespace thresher {

// Returns how all the ranks stand.
absl::StatusOr<wire::Standing> Meet(Driver& driver, const wire::Standing& own);

// Bytes that are moved a part at a time, from the left. Each function takes the part's offset.
struct ByteStream {
  uint64_t size_bytes;
  std::function<absl::Status(uint64_t, std::span<std::byte>)> read;
  std::function<absl::Status(uint64_t, std::span<const std::byte>)> write;
};

// Reads at `source`, and writes at all the others.
absl::Status CopyFrom(Driver& driver, uint32_t source, const ByteStream& bytes);

// Writes the mean of what the ranks read, but for those that abstain.
absl::Status AverageStream(Driver& driver, DType dtype, bool abstains, const ByteStream& bytes);

// Reads and writes those bytes, which outlive it.
ByteStream InPlace(std::span<std::byte> bytes);

}  // namespace thresher
