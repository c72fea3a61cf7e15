// One row of `thresher bench`: a job that is timed and checked.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "thresher/options.h"

namespace thresher::cli {

struct BenchRow {
  absl::Duration time;  // Median, until the slowest worker is done.
  // Means for one step and one worker.
  double selected = 0;
  double sent_bytes = 0;
  double received_bytes = 0;
  // Elements that ever differed between ranks, or at which results and residuals do not add up to
  // the gradients that were fed in.
  uint64_t wrong = 0;
};

// Runs every rank of `options` on a thread of its own.
absl::StatusOr<BenchRow> RunBenchJob(const ClientOptions& options, uint64_t size, int warmup,
                                     int steps);

}  // namespace thresher::cli
