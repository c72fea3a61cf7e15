// What the lead shard remembers of an elastic job's name, also after its workers have gone.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "proto/wire.pb.h"

namespace thresher {

struct JobMemory {
  struct End {
    uint64_t final_weights = 0;  // Their fingerprint.
    uint64_t training_step = 0;
  };

  uint64_t job() const { return jobs.empty() ? 0 : jobs.back(); }

  std::vector<uint64_t> jobs;  // The ids of the last few that have had a roster here, in order.
  // Whether the last began here. If not, its members have come from before this shard's start.
  bool founded_here = false;
  std::optional<End> end;
  uint64_t rows_dealt = 0;
  google::protobuf::RepeatedPtrField<wire::Logged> logged;  // The latest.
};

}  // namespace thresher
