// A replica's whole protocol, as a state machine. docs/internals/architecture.md has a drawing of
// it.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/status.h"
#include "thresher/replica.h"
#include "worker/replica/change_watch.h"
#include "worker/replica/checkpoint.h"
#include "worker/replica/collective.h"
#include "worker/replica/note_carrier.h"
#include "worker/replica/pacer.h"
#include "worker/replica/program_state.h"
#include "worker/replica/rate_limit.h"
#include "worker/replica/state_transfer.h"

namespace thresher {

// Its owner begins one of the program's calls, and then calls Advance and does the work that this
// hands back, until there is none. All the while, the owner gives the worker its messages and
// ticks. Does no I/O and reads no clock, so the simulation drives the same code as worker/io does.
//
// machine.cc has the loop, and the other files have the states that their names say.
class ReplicaMachine {  // NOLINT(clang-analyzer-optin.performance.Padding): grouped by topic.
 public:
  enum class State : uint8_t {
    // Between the program's calls, the replica rests in one of these.
    kNew,  // Before the first step.
    kTraining,
    kMerged,  // Between BeginSync and EndSync.
    kFinished,

    // In these it waits for the job.
    kOffering,    // The program's weights or checkpoint, to an elastic job.
    kStandingBy,  // Until the lead shard says how far the job has got.
    kCatchingUp,  // By a StateTransfer.
    kJoining,     // Until it is in a roster.
    kExchanging,  // Until a round's results are here.
    kEnding,      // Until the lead shard has recorded the job's end.

    // In these it works on the weights.
    kApplying,   // A round's results.
    kComparing,  // The workers' weights.
    kMerging,    // Copying or averaging.
  };

  enum class Work : uint8_t {
    kNone,    // The call is over, and result() says how it went.
    kGoOn,    // Call Advance again.
    kWait,    // For a message, or until next_tick().
    kSleep,   // For a moment, though the worker awaits nothing.
    kCommit,  // Call Worker::Finish, and pass what that returns to TakeCommit.
    kSave,    // Call Save, which can take long. It does not touch the worker.
  };

  // Begins the call that enters the job. `worker` outlives every call, and `weights` are its own.
  ReplicaMachine(Worker& worker, std::unique_ptr<SharedWeights> weights,
                 const ReplicaOptions& options, Log log);

  // ---- Each of these begins the call of Replica that has its name. They do not touch the worker,
  // which may be busy in the background. Their arguments stay valid until the call is over.

  void BeforeStep(std::span<const Buffer> gradients, GradientNotes& notes);
  // `snapshot_wanted` says whether a newcomer or a follower is waiting for one.
  void AfterStep(bool snapshot_wanted);
  void BeginSync(const SyncOptions& options);
  void EndSync();
  void Restart();
  // It does not read the tensors. `flaw` is what Holding::Check has said of those, and
  // `load_values` puts them in place.
  void LoadState(const ReplicaState& state, absl::Status flaw,
                 std::function<absl::Status()> load_values);
  void Broadcast(std::span<std::byte> bytes);
  void Average(std::span<float> values);
  // Takes effect with the next call.
  void SetSamples(float samples) { samples_ = samples; }

  // ---- The loop.

  bool busy() const { return call_ != nullptr; }
  State state() const { return state_; }
  Work Advance(absl::Time now);
  absl::Time next_tick() const;
  void TakeCommit(const absl::StatusOr<StepStats>& stats);
  // Has the program save its state for a newcomer or a follower.
  void Save();
  // Null in lockstep. Between calls, and during Save, the owner advances it in the machine's place.
  Pacer* pacer() { return pacer_ ? &*pacer_ : nullptr; }

  // ---- Between calls.

  const absl::Status& result() const { return result_; }
  Replica::Outcome outcome() const { return outcome_; }  // Of AfterStep.
  bool syncing() const { return sync_.has_value(); }     // Whether EndSync is to give false.
  // Refuses all later calls.
  void NoteClosed() { failure_.Update(Precondition("the replica is closed")); }

  SharedWeights& weights() { return *weights_; }
  // Without tensors.
  ReplicaState SaveState();

  uint64_t step() const { return step_; }
  uint64_t skipped_steps() const { return skipped_steps_; }
  // For how long the owner must hold the program back after the last call.
  absl::Duration rest() const { return rest_; }
  void LimitRates(std::span<float> rates) { rate_limit_.Apply(rates); }
  int workers() const { return workers_; }
  int member() const { return member_; }
  const std::optional<StepStats>& stats() const { return stats_; }
  bool finished() const { return late_ || resting_ == State::kFinished; }
  bool stop_requested() const { return stop_requested_; }
  bool left_out() const { return stale_ && !compared_.stale(); }

 private:
  // Runs whenever the replica is at rest during a call. It enters a state, or ends the call.
  using Call = absl::Status (ReplicaMachine::*)();

  // Where the program's loop stands, for a newcomer to begin from: the step that it is in, and
  // `due_` as it was when that step began.
  struct LoopMark {
    uint64_t step = 0;
    uint64_t due = 0;
    bool stale = false;  // Its weights or schedule are behind the job's, and of no use to others.
  };

  // What the program has done to the replica that the other workers have yet to learn of.
  enum class Change : uint8_t {
    kNone,
    kCreated,
    kWeights,   // It may have changed them.
    kLoaded,    // A checkpoint.
    kSetAside,  // It has loaded a checkpoint that the job has left behind.
  };

  // From the first BeginSync until an EndSync gives true.
  struct Sync {
    enum class Stage : uint8_t { kNew, kDraining, kGathering, kGathered, kMerged, kClosed };

    SyncOptions options;
    uint64_t step = 0;  // At which it began.
    Stage stage = Stage::kNew;
    uint64_t rounds_waited = 0;  // In which others were still training.
    uint32_t sparse_rounds = 0;
    bool finite = true;
    bool has_new_steps = false;
    bool missed = false;  // The others have had the sync, and this worker has fetched its result.
    bool interrupted = false;  // The roster has changed before this worker had all of the result.
  };

  const wire::Replication& options() const { return config_.spec.replication(); }
  bool sends_gradients() const { return options().sends_gradients(); }
  Checkpoint checkpoint() { return {config_, worker_.carried(), *weights_}; }

  // ---- machine.cc

  // Refuses the call that is being begun if there is an obstacle. Returns whether there is none.
  bool Admits(const absl::Status& obstacle);
  absl::Status CheckTraining() const;
  absl::Status EndCall(const absl::Status& result = absl::OkStatus());
  void Fail(const absl::Status& error);
  absl::Status Enter(State state);
  absl::Status Rest() { return Enter(resting_); }
  absl::Status Wait();
  // Leaves the state if it can, and otherwise calls Wait.
  absl::Status RunWaitingState();

  // ---- machine_steps.cc

  absl::Status RunBeforeStep();
  absl::Status SealGradients();
  absl::Status RunAfterStep();
  void CountStep();
  void BeginTraining();
  // Starts the exchange that was under way when a loaded state was saved, or the job's was taken.
  absl::Status ResumeExchange();
  // Returns false if the weights had to go back to the shared ones.
  absl::StatusOr<bool> Absorb();
  // Whether the change that has been noted may be an edit.
  absl::StatusOr<bool> HasJumped();
  absl::Status StartExchangeOfSteps();
  // For a round that sends the unsent change, or else zeros.
  absl::Status StartExchange(wire::ReplicaStatus own, bool idle);
  absl::Status AwaitExchange();
  absl::Status Applied(const StepStats& stats);
  // What follows from any result that has been applied, but for Judge.
  absl::Status NoteResult(const wire::ReplicaStatus& joint, const StepStats& stats);
  // Acts on what the round has shown about the workers' changes.
  absl::Status Judge();
  void WarnOfBrokenChange() const;
  // After a round's results, or after the job's state has come in their place.
  absl::Status EndExchange(bool jumped);

  // ---- machine_pace.cc

  absl::Status RunStepAtOwnPace();
  // Applies the results that have come since the last call.
  absl::Status ApplyBacklog();
  absl::Status JudgeAtOwnPace(const Backlog::Round& round);
  absl::Status OfferChange();
  absl::Status AbsorbForSyncAtOwnPace();
  // As in Suspicion.
  absl::StatusOr<bool> IsWild();
  // What the worker says of itself in every round.
  wire::ReplicaStatus Standing() const;
  void KeepUpWithJob();
  // After a sync, a load or a state transfer, nothing of the earlier steps is left to send.
  void RestartPace();
  bool PacerMayRun() const;
  // Of the job's steps since RestartPace.
  float ShareSkipped() const;

  // ---- machine_joining.cc

  absl::Status RunStart();
  absl::Status RunLoad();
  // Whether a running elastic job takes the place of the checkpoint. Fails if neither may win.
  absl::StatusOr<bool> IsSuperseded(const ReplicaState& state) const;
  uint64_t IdOf(const ReplicaState& state) const;
  Position LoadedPosition(uint64_t fingerprint) const;
  // Lets the other workers learn of `change_`.
  absl::Status Announce();
  absl::Status RunOffering();
  // Fails if the program has loaded only a part of its checkpoint.
  absl::Status CheckLoadIsWhole();
  absl::Status StandBy();
  absl::Status RunStandingBy();
  void LetSyncPass(bool on);
  absl::Status RunCatchingUp();
  // For the states in which a member serves the others, until what it waits for has come.
  absl::Status RunInRoster(bool pending);
  absl::Status Joined();
  // After a transfer has brought the weights that the job is to end with.
  absl::Status TakeEnd(uint64_t final_weights);
  absl::Status RunEndingLate();
  // Sets the weights and the program's state from `fetched_`.
  absl::Status Restore();
  // Of what a checkpoint must hold beside the replica's state, and joining can replace.
  absl::StatusOr<uint64_t> HashOfProgramState();

  // ---- machine_serving.cc

  void LendArrays();
  // Returns whether somebody wants a snapshot. It is made before the machine goes on.
  bool Serve();
  absl::Status OfferSnapshot();
  absl::Status CompleteSnapshot(Snapshot& snapshot);
  // The shared ones, as SnapshotRequest has them.
  absl::StatusOr<Payload> CopyWeights();

  // ---- machine_sync.cc

  absl::Status RunBeginSync();
  absl::Status AbsorbForSync();
  absl::Status StartRoundOfSync();
  absl::Status AwaitExchangeOfSync();
  // After each round: whether all wait for the sync, and which rounds are still to come.
  void CountRoundOfSync();
  bool IsStale() const;
  absl::Status RunEndSync();
  absl::Status ConfirmSync();
  absl::Status RunEnding();
  absl::Status RepeatSync();
  absl::Status CloseSync(bool last);
  bool IsLastSync() const { return sync_->options.last && !joint_.trains_on(); }
  // Tells the lead shard whether this worker is in a sync, and whether all members are.
  void SetSyncFlags(bool syncing, bool merging);

  // ---- machine_merging.cc

  void BeginCollective(Collective collective);
  absl::Status RunCollectiveOfProgram();
  absl::Status Compare();
  absl::StatusOr<bool> AdvanceCollectives();
  absl::Status MergeWeights();
  // For ranks of a fixed job that have loaded checkpoints of different steps.
  absl::Status CopyFurthestState();
  void LogProgress(const std::string& what, uint64_t size_bytes);
  absl::Status Merged();
  // After CopyFurthestState.
  absl::Status GoOnFromFurthest(Change change);

  Worker& worker_;
  RosterClient* const rosters_;  // Null unless the job is elastic.
  const Config& config_;
  const Log log_;
  const std::unique_ptr<SharedWeights> weights_;
  const ProgramState program_;
  const bool check_replicas_;
  const bool starts_later_;
  NoteCarrier notes_;
  ChangeWatch watch_;
  Meter meter_;
  std::optional<Pacer> pacer_;
  float samples_;

  State state_ = State::kNew;
  State resting_ = State::kNew;  // To which the others return.
  absl::Time now_;
  bool waits_ = false;
  absl::Status failure_;

  // ---- The call.
  Call call_ = &ReplicaMachine::RunStart;
  absl::Status result_;
  Replica::Outcome outcome_ = Replica::Outcome::kNothing;
  std::span<const Buffer> gradients_;
  GradientNotes* gradient_notes_ = nullptr;
  const ReplicaState* to_load_ = nullptr;
  absl::Status flaw_of_values_;
  std::function<absl::Status()> load_values_;
  bool counted_ = false;  // Whether AfterStep has counted its step.
  bool sent_ = false;     // Whether this step has started its exchange.

  // ---- Training.
  uint64_t step_ = 0;
  uint64_t due_ = 0;  // As in ReplicaState.
  LoopMark mark_;
  bool absorbed_ = false;  // Whether the exchange that is to be resumed has its change already.
  bool started_ = false;   // Whether the worker has an exchange.
  bool jumped_ = false;  // To the job's state since the last step, so that it has nothing to send.
  uint64_t unchecked_steps_ = 0;
  wire::ReplicaStatus joint_;  // From the last result.
  std::optional<StepStats> stats_;
  bool stop_requested_ = false;
  int workers_;
  int member_;

  // ---- At its own pace.
  uint64_t new_steps_ = 0;          // That it has taken itself, since its change was last absorbed.
  uint64_t steps_ahead_ = 0;        // Likewise, since the last result.
  uint64_t skipped_steps_ = 0;      // In the last AfterStep.
  uint64_t steps_since_state_ = 0;  // Since a load or a state transfer.
  uint64_t all_taken_ = 0;          // These two count from RestartPace.
  uint64_t all_skipped_ = 0;
  absl::Duration rest_;
  RateLimit rate_limit_;
  bool sleeps_ = false;  // It has run ahead as far as it may, and `max_megabits` allows no round.
  wire::Suspicion suspicion_;
  bool holds_jump_ = false;   // Its change has jumped, and the others have yet to show why.
  bool missed_edit_ = false;  // The sync that is due is for an edit that its weights lack.

  // ---- Joining.
  Change change_ = Change::kCreated;
  uint64_t loaded_job_ = 0;
  uint64_t fingerprint_ = 0;  // Of the weights, as they were last offered or set.
  // HashOfProgramState as the program made it, and as entering the job has changed it.
  uint64_t first_hash_ = 0;
  std::optional<uint64_t> fetched_hash_;
  bool entered_ = false;
  std::optional<StateTransfer> transfer_;
  std::optional<StateTransfer::Snapshots> fetched_;  // Until the next step, if there is one.
  bool jumping_ = false;  // Whether it has fetched the job's state since it stood by.
  bool late_ = false;     // The job has ended without this worker, which has fetched its end.
  uint64_t num_transfers_ = 0;
  int num_garbled_ = 0;
  Donor::Want want_;
  uint64_t serving_ = 0;  // The key of the snapshot that is being made.
  bool has_saved_ = false;
  absl::StatusOr<Snapshot> saved_;
  absl::Status last_refusal_;  // Why the last snapshot could not be made.

  // ---- Syncing.
  std::optional<Sync> sync_;
  uint64_t synced_at_ = 0;        // The step of the last sync.
  uint64_t broken_at_ = 0;        // The step at which it was last found broken.
  bool stale_ = false;            // Whether this worker does not count in the present or last sync.
  wire::ReplicaStatus compared_;  // From the last comparison.
  std::deque<Collective> collectives_;
  std::optional<ProgressLog> progress_;  // While weights are being merged.
  uint64_t merged_bytes_ = 0;
  uint64_t merging_bytes_ = 0;
};

const char* NameOf(ReplicaMachine::State state);

}  // namespace thresher
