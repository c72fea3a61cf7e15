// What the lead shard remembers of an elastic job's name, also after its workers have gone.
#pragma once

#include <cstdint>
#include <optional>

namespace thresher {

struct JobMemory {
  struct End {
    uint64_t final_weights = 0;  // Their fingerprint.
    uint64_t training_step = 0;
  };

  uint64_t job = 0;  // The id in the last roster that was formed here.
  // Whether that job began here. If not, its members have come from before this shard's start.
  bool founded_here = false;
  uint64_t previous_job = 0;  // Its workers were all gone when that one began.
  std::optional<End> end;
};

}  // namespace thresher
