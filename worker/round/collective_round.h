// A round that is not a step: one Collective to each shard, and its Result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/status.h"
#include "common/wire/message.h"

namespace thresher {

class CollectiveRound {
 public:
  explicit CollectiveRound(uint32_t num_shards) : results_(num_shards) {}

  // A repeat is ignored.
  absl::Status Handle(uint32_t shard, const Message& reply) {
    if (!reply.header.has_result()) return Invalid("it answered a collective as if it were a step");
    if (WaitsFor(shard)) results_[shard] = reply;
    return absl::OkStatus();
  }

  bool WaitsFor(uint32_t shard) const { return !results_[shard].header.has_result(); }
  bool complete() const {
    return std::ranges::all_of(results_, [](const Message& m) { return m.header.has_result(); });
  }
  std::vector<Message> TakeResults() { return std::move(results_); }

 private:
  std::vector<Message> results_;
};

}  // namespace thresher
