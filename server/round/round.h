// One exchange of one job at one shard: picks in, selection out, values in, result out, and
// relays passed on meanwhile. Or else a collective from each rank, and a result.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/job/job_spec.h"
#include "common/wire/index_messages.h"
#include "common/wire/message.h"
#include "server/budget.h"
#include "server/controllers/controller.h"
#include "server/controllers/load_monitor.h"
#include "server/round/arrivals.h"
#include "server/round/chunks.h"
#include "server/shard_events.h"

namespace thresher {

// What the rounds of a job share.
struct JobContext {
  bool leads() const { return shard == shape.lead_shard(); }

  JobShape shape;
  uint32_t shard = 0;
  std::unique_ptr<Controller> controller;  // Null unless the job is steered.
  Budget budget;
};

// The replies depend on what the ranks sent, never on the order of arrival.
// Does no I/O and reads no clock.
class Round {
 public:
  // `job` outlives the round.
  Round(const JobContext& job, uint64_t step, absl::Time now);

  // Takes Ready, Picks, a Chunk, Values, a Relay or a Collective. A repeat is ignored.
  // After an error the round can never complete.
  absl::Status Add(uint32_t rank, const Message& message, absl::Time now);

  void NoteTrainingStep(uint64_t step) {
    summary_.training_step = std::max(summary_.training_step, step);
  }
  uint64_t step() const { return summary_.step; }
  absl::Time started() const { return started_; }
  bool complete() const { return complete_; }

  // Whether the round cannot go on until it hears from `rank`.
  bool WaitsFor(uint32_t rank) const;
  // Whether the round still needs a message from `rank`, now or at a later stage.
  bool Needs(uint32_t rank) const { return !contributed_.Has(rank) || WaitsFor(rank); }

  // How far a rank has read its replies.
  struct Cursor {
    size_t own = 0;
    size_t common = 0;
  };
  // The rank's next reply, if there is one yet and the rank has begun the round. The result comes
  // last.
  std::optional<Message> NextReply(uint32_t rank, Cursor& cursor) const;
  // How many replies there are that go to every rank.
  size_t num_common() const { return common_.size(); }
  std::span<const Message> common() const { return common_; }
  // Once it is complete: whether its values lie at the selection of the round before.
  bool early() const { return early_; }

  // Whole once the round is complete.
  const RoundSummary& summary() const { return summary_; }

 private:
  struct Part {
    bool picked = false;
    std::vector<Message> relays;  // For this rank.
  };

  bool picking() const {
    return !summary_.collective && job_.shape.picks() && num_picked_ < parts_.size();
  }
  // The first message says whether the round is a collective.
  absl::Status CheckKind(uint32_t rank, const Message& message);
  // Once all ranks have begun the round.
  void NoteTarget();
  absl::Status SumChunks();
  absl::Status AddPicks(uint32_t rank, const Message& message);
  absl::Status AddRelay(uint32_t rank, const Message& message);
  absl::Status AddChunk(uint32_t rank, const Message& message);
  absl::Status Keep(Message& message) const;
  absl::Status FinishPicking();
  absl::Status FinishSumming();
  absl::Status FinishCollective();
  absl::Status Complete(Message result, std::optional<wire::ReplicaStatus> joint);
  absl::StatusOr<Message> Sum();
  void NoteTimes(absl::Time now);

  const JobContext& job_;
  absl::Time started_;
  uint64_t shard_size_;  // In grains, as is the next.
  uint64_t selected_;
  std::vector<Part> parts_;
  Senders senders_;
  std::vector<CodedList> picks_;
  std::vector<Charge> pick_charges_;
  std::vector<Charge> relay_charges_;  // For their headers.
  ChunkSums chunks_;
  std::vector<Message> values_;
  Arrivals present_;
  Arrivals contributed_;
  uint32_t num_picked_ = 0;
  absl::flat_hash_set<std::pair<uint32_t, uint32_t>> relayed_;  // Receiver, or n for all; stage.
  std::optional<LoadMonitor> monitor_;                          // At the lead shard, while picking.
  Loads loads_;                                                 // What the monitor has gathered.
  std::optional<Plan> next_plan_;
  std::vector<Message> common_;
  std::optional<uint32_t> first_rank_;
  std::optional<uint32_t> source_;  // Of a copy.
  bool complete_ = false;
  bool early_ = false;
  bool tells_waits_ = false;  // The ranks measure their links, and must leave their waits out.
  RoundSummary summary_;
};

}  // namespace thresher
