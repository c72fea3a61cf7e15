// Reads the record of a round, from which a worker that missed its results can commit it.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/job_spec.h"
#include "common/wire/recorder.h"
#include "worker/step/step.h"

namespace thresher {

// A record, checked and ready to be read. It points into the record's bytes.
struct Results {
  // `bytes` begin with a record, and may go on after it.
  static absl::StatusOr<Results> Open(const Payload& bytes, const JobShape& shape);

  // One for each shard, without what this worker has sent.
  std::vector<Update> Updates() const;
  // Concludes the step with these results. This worker sent the values of `sent`, which is the
  // step's gradient or else is idle.
  absl::StatusOr<StepStats> Commit(Step& step, const Gradient& sent) const;

  Record record;
  wire::RecordHeader header;
  // For each shard, unless the round was skipped.
  std::vector<Selection> selections;
  std::vector<const uint8_t*> means;
};

}  // namespace thresher
