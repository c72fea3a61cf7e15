// One round's results as a run of bytes, from which those who were not in the round can apply it.
// A keeper stores these bytes, so their layout is part of its format.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/job/position.h"
#include "common/wire/coded_list.h"
#include "common/wire/message.h"

namespace thresher {

struct Record {
  // `bytes` begin with that header.
  static Record Of(const wire::RecordHeader& header, Payload bytes);

  Position before;
  Position after;
  Payload bytes;
};

// Gathers the replies of one round.
class Recorder {
 public:
  // `early` is as in Progress. It takes the place of the round's own selections.
  explicit Recorder(uint32_t num_shards, std::span<const CodedList> early = {});

  // Takes a reply that the exchange has accepted. A repeat is ignored, as is a second selection.
  void Note(uint32_t shard, const Message& reply);
  // Once every shard has given its result.
  Record Finish(const Position& before, uint64_t roster, uint64_t job, uint32_t lead_shard,
                uint32_t world_size) const;

 private:
  struct Part {
    std::optional<Message> selection;
    std::vector<Payload> means;
    std::optional<wire::Result> result;
  };

  std::vector<Part> parts_;
};

// Turns a Fetch of records into its answer. `nth` gives the records from the one that is asked for
// on, and null after the last.
wire::Fetch::Verdict GiveRecords(absl::FunctionRef<const Record*(uint64_t)> nth, Message& answer);

}  // namespace thresher
