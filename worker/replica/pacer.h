// Takes part in the job's rounds for a replica at its own pace, while the program has the weights.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "worker/replica/backlog.h"
#include "worker/replica/meter.h"

namespace thresher {

// Every member answers every round. It sends its change if the machine has offered that, waits a
// little if an offer is about to come, and otherwise sits the round out. Results go into the
// backlog.
//
// While it is running, its owner calls Tick and Worker::Begin, and once has_result(),
// Worker::Finish and TakeCommit. It shares nothing with the machine's calls that begin without the
// worker. Does no I/O and reads no clock.
class Pacer {
 public:
  // All three outlive this.
  Pacer(Worker& worker, SharedWeights& weights, Meter& meter)
      : worker_(worker), weights_(weights), meter_(meter), backlog_(worker.config(), weights) {}

  bool running() const { return running_ && !worker_.ended(); }
  void Tick(absl::Time now);
  absl::Time next_tick() const;
  bool has_result() const { return in_round() && !worker_.waiting() && !worker_.ended(); }
  void TakeCommit(const StepStats& stats, absl::Time now);

  // ---- For the machine.

  void SetRunning(bool running) { running_ = running; }
  // What it says in a round that it sits out, and in how many more steps an offer can come.
  void SetStanding(wire::ReplicaStatus own, uint64_t steps_to_offer);

  struct Offer {
    wire::ReplicaStatus own;
    uint64_t steps = 0;
    bool idle = false;  // The change is only to be judged.
  };
  // The unsent change must then hold still until its result has been applied.
  absl::Status MakeOffer(Offer offer);
  bool holds_change() const { return holds_change_; }
  // Takes back an offer that has not been sent. Returns its steps.
  uint64_t Withdraw();

  bool in_round() const { return round_.has_value(); }
  // Answers the next round now, unless it is in one.
  void Answer(absl::Time now);
  const Backlog& backlog() const { return backlog_; }
  absl::StatusOr<std::vector<Backlog::Round>> ApplyBacklog();
  // Forgets all, once the worker has no step.
  void Reset();

 private:
  struct Fingerprint {
    uint64_t step = 0;
    uint64_t value = 0;
  };

  absl::Time WhenToSitOut(const StepStats& stats, absl::Time now);
  absl::Status CheckFingerprint(const StepStats& stats) const;

  Worker& worker_;
  SharedWeights& weights_;
  Meter& meter_;
  Backlog backlog_;
  bool running_ = false;
  wire::ReplicaStatus standing_;
  uint64_t steps_to_offer_ = 0;
  std::optional<Offer> offer_;
  bool holds_change_ = false;
  std::optional<Fingerprint> fingerprint_;  // Of the shared weights, at the last offer.
  std::optional<Backlog::Round> round_;
  bool sits_out_ = false;
  std::vector<int64_t> peaks_;  // See SharedWeights.
  absl::Time sit_out_at_ = absl::InfinitePast();
  absl::Duration lull_;  // How long it waits after rounds that nobody has sent in.
};

}  // namespace thresher
