// The sum of the values that come in chunks, ahead of a round's Values.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/job_spec.h"
#include "common/wire/message.h"
#include "server/budget.h"
#include "server/round/sums.h"
#include "thresher/buffer.h"

namespace thresher {

class ChunkSums {
 public:
  // `shape` outlives this.
  explicit ChunkSums(const JobShape& shape) : shape_(shape), chunks_(shape.world_size()) {}

  // Frees all that it holds. Nothing may be added afterwards.
  void Clear() {
    chunks_ = {};
    charges_.clear();
  }

  // Takes a rank's next Chunk. A repeat is ignored.
  absl::Status Add(uint32_t rank, const Message& chunk, const Budget& budget);
  // The next Chunk of means, once every rank that sends values has sent its part of that.
  absl::StatusOr<std::optional<Message>> SumNext(const Senders& senders);

  // Once every rank has sent its Values: how many of the `selected` values were in no chunk, and so
  // must be in each Values.
  absl::StatusOr<uint64_t> Remaining(uint64_t selected) const;

 private:
  const JobShape& shape_;
  std::vector<std::vector<Payload>> chunks_;  // By rank and number. Emptied once summed.
  // Held to the end, so that what a job needs does not depend on how far apart its ranks are.
  std::vector<Charge> charges_;
  uint32_t num_summed_ = 0;
  size_t num_ready_ = 0;  // Ranks that have sent the next one to be summed.
  uint64_t values_summed_ = 0;
};

}  // namespace thresher
