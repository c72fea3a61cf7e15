// When a replica starts an exchange and applies it, and how it begins and ends.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "thresher/replica.h"
#include "worker/io/driver.h"
#include "worker/io/joiner.h"
#include "worker/replica/checkpoint.h"
#include "worker/replica/shared_weights.h"

namespace thresher {

// See Replica for the calls.
class ReplicaLoop {
 public:
  // `weights` are those of `worker`. Throws zmq::error_t.
  ReplicaLoop(std::unique_ptr<Worker> worker, std::unique_ptr<SharedWeights> weights,
              const ReplicaOptions& options, Log log);

  Driver& driver() { return driver_; }
  const Config& config() const { return driver_.worker().config(); }
  uint64_t step() const { return step_; }
  const std::optional<StepStats>& stats() const { return stats_; }
  bool finished() const { return finished_; }
  bool stop_requested() const { return stop_requested_; }
  bool left_out() const { return stale_ && !met_.stale(); }
  int workers() const;
  int member() const;

  // Returns call(weights), made under the driver's lock.
  template <typename Call>
  auto WithWeights(Call call) {
    return driver_.With([&](Worker&) { return call(*weights_); }, Stopwatch::kCopy);
  }

  // Comes first.
  absl::Status Enter();
  absl::StatusOr<StepStats> BeforeStep(std::span<const Buffer> gradients, GradientNotes& notes);
  absl::StatusOr<Replica::Outcome> AfterStep();
  void Close();

  // replica_sync.cc has these.
  absl::Status Restart();
  absl::Status Sync(const SyncOptions& sync);
  absl::Status BeginSync(const SyncOptions& sync);
  absl::StatusOr<bool> EndSync();
  absl::Status Broadcast(std::span<std::byte> bytes);
  absl::Status Average(std::span<float> values);

  absl::StatusOr<ReplicaState> SaveState(Checkpoint::Kind kind);
  absl::StatusOr<std::vector<float>> SaveArray(size_t tensor, ReplicaState::Array array);
  absl::Status LoadState(const ReplicaState& state);

 private:
  const wire::Replication& options() const { return config().spec.replication(); }
  absl::Status CheckTraining() const;
  // Ends the replica if `status` is an error. Returns the failure, if there is one.
  absl::Status Check(const absl::Status& status);

  // Leaves the state of rest.
  void BeginTraining();
  // Stops short after a jump.
  absl::StatusOr<Replica::Outcome> Advance();
  // Starts the exchange that was under way when a loaded state was saved, or the job's was taken.
  absl::Status ResumeExchange();
  // Returns false if the weights had to go back to the shared ones.
  absl::StatusOr<bool> Absorb();
  // Adds what the program sends beside a step's values.
  absl::Status AddNotes(wire::Standing& own);
  // For a step that sends the unsent change, or else zeros.
  absl::Status StartExchange(wire::Standing own, bool idle);
  absl::Status StartExchangeOfSteps();
  // Applies the round's results. If this worker was dropped meanwhile, loads the job's current
  // state instead.
  absl::Status AwaitExchange();
  // Goes on from where the job's state, which has replaced this replica's, was taken.
  void Jump(const LoopMark& mark);
  // Acts on what has come beside a step's result.
  absl::Status ReadNotes();

  // ---- replica_sync.cc has these.

  // Takes part in rounds, with the weights held still, until every worker waits for a sync.
  absl::Status WaitForAll();
  absl::Status AwaitExchangeOfSync();
  // Whether the others have trained on for too long since this worker's last step.
  bool HasFallenBehind() const;
  // Compares the ranks' own weights, and merges them if they differ.
  absl::Status MergeWeights(MergeRule merge);
  // Fails unless asides may be made now.
  absl::Status CheckAtRest() const;
  // Runs asides, unless earlier ones of this sync were interrupted. A worker that leaves an elastic
  // job during asides interrupts them, and does not end the replica.
  absl::Status RunAsides(absl::FunctionRef<absl::Status()> asides);

  // From BeginSync to EndSync, and on while they are repeated.
  struct Syncing {
    SyncOptions options;
    uint64_t step = 0;           // At which it began.
    uint64_t rounds_waited = 0;  // In which others were still training.
    bool begun = false;          // Whether EndSync comes next.
    bool missed = false;         // The job has had the sync while this worker was dropped.
  };

  const Log log_;
  const bool check_replicas_;
  const bool starts_later_;
  const Notes notes_;
  const std::unique_ptr<SharedWeights> weights_;  // Outlives an exchange in the background.
  Driver driver_;
  std::optional<Joiner> joiner_;  // In an elastic job.
  LoopMark mark_;
  bool jumped_ = false;  // Since the last step, so that it has nothing to send.
  std::optional<Syncing> syncing_;
  uint64_t synced_at_ = 0;    // The step of the last sync.
  bool stale_ = false;        // Whether this worker does not count in the present or last sync.
  wire::Standing met_;        // From the last comparison of the ranks' own weights.
  bool interrupted_ = false;  // See RunAsides.
  bool stop_requested_ = false;
  int hashes_left_ = 3;  // How many more exchanges look for workers with the same data.
  uint64_t step_ = 0;
  uint64_t due_ = 0;  // As in ReplicaState.
  uint64_t unchecked_steps_ = 0;
  bool started_ = false;   // Whether the driver has an exchange.
  bool averaged_ = false;  // Whether BeforeStep has been called for this step.
  bool at_rest_ = true;
  bool finished_ = false;
  wire::Standing all_;  // From the last result.
  std::optional<StepStats> stats_;
  absl::Status failure_;
};

}  // namespace thresher
