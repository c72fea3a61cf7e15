// One exchange of one job at one shard: picks in, selection out, values in, result out.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/index_messages.h"
#include "common/job_spec.h"
#include "common/message.h"
#include "server/controllers/controller.h"
#include "server/load_monitor.h"
#include "server/shard_events.h"

namespace thresher {

// What the rounds of a job share.
struct JobContext {
  bool leads() const { return shard == shape.lead_shard(); }

  JobShape shape;
  uint32_t shard = 0;
  std::unique_ptr<Controller> controller;  // Null in a dense job.
};

// The replies depend on what the ranks sent, never on the order of arrival.
// Does no I/O and reads no clock.
class Round {
 public:
  // `job` outlives the round.
  Round(const JobContext& job, uint64_t step, absl::Time now);

  // Takes Picks or Values, each at most once from a rank: a repeat is ignored.
  // After an error the round can never complete.
  absl::Status Add(uint32_t rank, const Message& message, absl::Time now);

  uint64_t step() const { return summary_.step; }
  bool complete() const { return result_.has_value(); }

  // Whether the round cannot go on until it hears from `rank`.
  bool WaitsFor(uint32_t rank) const;

  // The replies that exist so far are numbered from 0, in the order of sending.
  size_t num_replies() const { return (selection_ ? 1U : 0U) + (result_ ? 1U : 0U); }
  Message Reply(size_t number, uint32_t rank) const;

  // Whole once the round is complete.
  const RoundSummary& summary() const { return summary_; }

 private:
  struct Part {
    bool picked = false;
    bool contributed = false;
    bool non_finite = false;
    Payload values;
  };

  bool picking() const { return !job_.shape.dense() && !selection_; }
  absl::Status AddPicks(uint32_t rank, const Message& message);
  absl::Status FinishPicking();
  absl::Status FinishSumming();

  const JobContext& job_;
  absl::Time started_;
  std::vector<Part> parts_;
  std::vector<PickList> picks_;
  uint32_t num_picked_ = 0;
  uint32_t num_contributed_ = 0;
  std::optional<LoadMonitor> monitor_;  // At the lead shard, while picking.
  std::optional<Plan> next_plan_;
  std::optional<Message> selection_;
  std::optional<Message> result_;
  RoundSummary summary_;
};

}  // namespace thresher
