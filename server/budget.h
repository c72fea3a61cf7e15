// Bounds the memory that peers can make a shard hold.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "common/message.h"

namespace thresher {

// Bytes count until the last copy of their Charge is gone, which may happen on any thread.
using Charge = std::shared_ptr<const void>;

// One job's share. No job may take more than half of the limit, so none can starve the others.
class Budget {
 public:
  explicit Budget(uint64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  // Another share of the same limit.
  Budget ForAnotherJob() const;

  absl::StatusOr<Charge> Take(uint64_t size_bytes) const;
  // The payload, counted for as long as it is kept or queued anywhere.
  absl::StatusOr<Payload> Keep(const Payload& payload) const;

  uint64_t total_bytes() const { return *total_; }

 private:
  using Counter = std::atomic<uint64_t>;

  uint64_t limit_bytes_;
  std::shared_ptr<Counter> total_ = std::make_shared<Counter>(0);
  std::shared_ptr<Counter> own_ = std::make_shared<Counter>(0);
};

}  // namespace thresher
