// How several processes that hold one copy of a model become one worker.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace thresher {

// Which values of a tensor a rank holds. Each value is in the part of exactly one rank of a site.
struct TensorPart {
  struct Run {
    uint64_t begin = 0;
    uint64_t size = 0;
  };

  uint64_t whole_size = 0;
  std::vector<Run> runs;  // They ascend, and lie end to end in the rank's buffer.
};

// Each rank makes a Replica of its parts, and then makes the same calls in the same order. The
// first rank speaks for the site, so its options and arguments count, and all get its results.
// Handover and Notes are called on every rank, and what the first rank's return is used.
//
// The other workers see only whole tensors, so the sites of a job may differ in size and layout.
struct SiteOptions {
  int rank = 0;
  int size = 1;
  // The IP address at which the other ranks can reach the first. It listens on ports of its choice,
  // and admits only those who have had its key from `gather`.
  std::string host = "127.0.0.1";
  // Returns what each rank has passed, in their order. Only Replica::Create calls it.
  std::function<absl::StatusOr<std::vector<std::string>>(const std::string& own)> gather;
  // How long a rank waits for another that is alive to make the same call.
  absl::Duration patience = absl::Hours(1);
};

}  // namespace thresher
