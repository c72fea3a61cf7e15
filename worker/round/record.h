// One round's results as a run of bytes, from which a worker that missed them can commit the round.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/job_spec.h"
#include "common/job/position.h"
#include "common/wire/message.h"
#include "worker/step/step.h"

namespace thresher {

struct Record {
  Position before;
  Position after;
  Payload bytes;
};

// Gathers the replies of one round.
class Recorder {
 public:
  // `early` is as in Progress. It takes the place of the round's own selections.
  explicit Recorder(uint32_t num_shards, std::span<const CodedList> early = {});

  // Takes a reply that the exchange has accepted. A repeat is ignored.
  void Note(uint32_t shard, const Message& reply);
  // Once every shard has given its result.
  Record Finish(const Position& before, uint64_t roster, uint64_t job, const JobShape& shape) const;

 private:
  struct Part {
    std::optional<Message> selection;
    std::vector<Payload> means;
    std::optional<wire::Result> result;
  };

  std::vector<Part> parts_;
};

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
