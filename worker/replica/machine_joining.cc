// The part of ReplicaMachine that enters a job, loads checkpoints, and keeps up with an elastic
// job.
#include "common/faults.h"
#include "common/status.h"
#include "worker/replica/machine.h"

namespace thresher {
namespace {

// A copy is also garbled if the job's members change their minds about who is furthest.
constexpr int kMostGarbled = 5;

}  // namespace

void ReplicaMachine::Restart() {
  absl::Status obstacle = CheckTraining();
  if (resting_ != State::kNew || (step_ > 0 && rosters_ == nullptr)) {
    obstacle.Update(Precondition("a replica can restart only before its first step"));
  }
  if (!Admits(obstacle)) return;
  if (change_ == Change::kNone || rosters_ == nullptr) change_ = Change::kWeights;
  call_ = &ReplicaMachine::RunStart;
}

absl::Status ReplicaMachine::RunStart() {
  if (change_ == Change::kCreated && starts_later_ && rosters_ == nullptr) {
    change_ = Change::kNone;
    THRESHER_RETURN_IF_ERROR(weights_->Adopt());
  }
  return change_ != Change::kNone ? Announce() : EndCall();
}

void ReplicaMachine::LoadState(const ReplicaState& state, absl::Status flaw,
                               std::function<absl::Status()> load_values) {
  if (!Admits(CheckTraining())) return;
  to_load_ = &state;
  flaw_of_values_ = std::move(flaw);
  load_values_ = std::move(load_values);
  call_ = &ReplicaMachine::RunLoad;
}

absl::Status ReplicaMachine::RunLoad() {
  const ReplicaState& state = *to_load_;
  const absl::Status flaw = checkpoint().Check(state, flaw_of_values_);
  const absl::StatusOr<bool> superseded = flaw.ok() ? IsSuperseded(state) : flaw;
  if (!superseded.ok()) return EndCall(WithContext(superseded.status(), "cannot load the state"));
  if (*superseded) {
    log_.Info(absl::StrFormat("job %s is at step %d, so the state of step %d is not used",
                              Quote(config_.job), step_, state.step));
    change_ = Change::kSetAside;
    THRESHER_RETURN_IF_ERROR(Restore());
    return EndCall();
  }
  if (late_) return EndCall(JobHasFinished(step_));
  if (started_) return AwaitExchange();
  if (rosters_ == nullptr) worker_.NoteNewWeights(std::nullopt);
  if (pacer_ && pacer_->in_round()) THRESHER_RETURN_IF_ERROR(worker_.Forfeit());
  // Without a delay, what was under way goes with the next exchange.
  const bool under_way = state.due != 0 && options().delay() > 0 && !pacer_;
  THRESHER_RETURN_IF_ERROR(load_values_());
  THRESHER_RETURN_IF_ERROR(checkpoint().Load(state));
  absorbed_ = under_way;
  step_ = state.step;
  due_ = under_way ? std::min(state.due, step_ + options().delay()) : 0;
  watch_ = {};
  watch_.changes() = state.changes;
  unchecked_steps_ = 0;
  jumped_ = sent_ = false;
  change_ = Change::kLoaded;
  RestartPace();
  steps_since_state_ = 0;
  rate_limit_.ForgetLeader();
  worker_.rows().Resume(state.rows_dealt);
  if (rosters_ == nullptr) return EndCall();
  fetched_.reset();
  loaded_job_ = IdOf(state);
  THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, weights_->FingerprintOfShared());
  worker_.Reposition(LoadedPosition(fingerprint));
  // With gradients the weights are in the model's own checkpoint, which may be loaded later.
  rosters_->Amend().set_fetching(sends_gradients());
  rosters_->Amend().set_contact(wire::MemberStatus::CONTACT_NONE);
  rosters_->AskToJoin(RosterClient::Terms::kNear);
  return EndCall();
}

absl::StatusOr<bool> ReplicaMachine::IsSuperseded(const ReplicaState& state) const {
  if (rosters_ != nullptr && resting_ != State::kNew) {
    return Precondition(
        "an elastic job never goes back, so a state is loaded before the first step");
  }
  if (pacer_ && resting_ != State::kNew) {
    return Precondition("at the workers' own pace, a state is loaded before the first step");
  }
  if (!fetched_) return false;
  const uint64_t running = fetched_->step.header.position().job();
  const uint64_t step = fetched_->step.header.step();
  if (running != 0 && IdOf(state) != running && (IdOf(state) != 0 || state.step > step)) {
    return Blame(Precondition("it is from step %d of another run than the job %s that is running "
                              "now, at step %d; stop that job's workers, or give this run a name "
                              "of its own",
                              state.step, Quote(config_.job), step),
                 {Cause::kMismatch});
  }
  return step >= std::max<uint64_t>(1, state.step);
}

// Under another name, a checkpoint begins a new job.
uint64_t ReplicaMachine::IdOf(const ReplicaState& state) const {
  return state.job == config_.job ? state.job_id : 0;
}

// The weights stand for the step at which their last exchange began, as a member's do.
Position ReplicaMachine::LoadedPosition(uint64_t fingerprint) const {
  const uint64_t every = std::max(1U, options().every());
  const uint64_t last = step_ - step_ % every;
  const uint64_t trained = due_ != 0 || sends_gradients() ? last - std::min(last, every) : last;
  return Position::Loaded(worker_.carried().progress().step, fingerprint ^ Mix(step_), loaded_job_,
                          trained);
}

absl::Status ReplicaMachine::Announce() {
  if (rosters_ != nullptr) return Enter(State::kOffering);
  worker_.NoteNewWeights(std::nullopt);
  return Compare();
}

absl::Status ReplicaMachine::CheckLoadIsWhole() {
  if (change_ != Change::kLoaded || !fetched_hash_ || step_ == 0) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(const uint64_t hash, HashOfProgramState());
  if (hash != fetched_hash_) return absl::OkStatus();
  return Precondition(
      "the replica's state of step %d has been loaded, but %s still what this worker got from the "
      "others when it joined; load all of a checkpoint after the replica is made",
      step_, sends_gradients() ? "the weights are" : "the schedule and other state are");
}

absl::Status ReplicaMachine::RunOffering() {
  THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, weights_->FingerprintOfWeights());
  const bool changed =
      std::exchange(fingerprint_, fingerprint) != fingerprint || change_ != Change::kWeights;
  THRESHER_ASSIGN_OR_RETURN(const uint64_t rest, program_.HashOfStart());
  if (change_ == Change::kCreated) {
    THRESHER_ASSIGN_OR_RETURN(first_hash_, HashOfProgramState());
  }
  THRESHER_RETURN_IF_ERROR(CheckLoadIsWhole());
  const Change change = std::exchange(change_, Change::kNone);
  THRESHER_RETURN_IF_ERROR(Rest());
  // With updates, a checkpoint has set the weights and the position already.
  if (!changed || (change == Change::kLoaded && !sends_gradients())) {
    return absl::OkStatus();
  }
  if (fetched_ && (late_ || fetched_->step.header.step() > 0)) return Restore();
  fetched_.reset();
  const uint64_t hash = Mix(Mix(fingerprint) ^ rest);
  Position position = Position::Loaded(0, hash);
  if (change == Change::kCreated) {
    position = {.history = hash};
  } else if (change == Change::kLoaded) {
    position = LoadedPosition(hash);
  }
  worker_.Reposition(position);
  rosters_->Amend().set_fetching(false);
  if (change == Change::kCreated) {
    THRESHER_RETURN_IF_ERROR(StandBy());
  } else {
    rosters_->AskToJoin(RosterClient::Terms::kNear);
  }
  return weights_->Adopt();
}

absl::Status ReplicaMachine::StandBy() {
  if (!worker_.joining()) worker_.SetJoining(true, now_);
  rosters_->StandBy();
  return Enter(State::kStandingBy);
}

absl::Status ReplicaMachine::RunStandingBy() {
  // While two jobs claim the name, it waits for the lead shard to choose, and to refuse one.
  if (rosters_->update() == nullptr || rosters_->IsForeign(rosters_->update()->head()))
    return Wait();
  if (rosters_->IsNearHead()) {
    rosters_->AskToJoin(RosterClient::Terms::kNear);
    return Enter(State::kJoining);
  }
  LetSyncPass(true);
  THRESHER_RETURN_IF_ERROR(Enter(State::kCatchingUp));
  THRESHER_ASSIGN_OR_RETURN(wire::SnapshotRequest request, program_.Request());
  transfer_.emplace(worker_, *weights_, log_, std::move(request),
                    Mix(worker_.incarnation() + ++num_transfers_));
  return transfer_->Begin(program_.has_bulk(), /*asks_keeper=*/num_garbled_ == 0);
}

// Members give no state during a sync that is not the last. So they must not wait in that sync for
// a worker that needs their state.
void ReplicaMachine::LetSyncPass(bool on) {
  if (sync_ && !sync_->options.last) SetSyncFlags(/*syncing=*/!on, /*merging=*/false);
}

absl::Status ReplicaMachine::RunCatchingUp() {
  using enum StateTransfer::State;
  THRESHER_ASSIGN_OR_RETURN(const bool has_moved, transfer_->Advance(now_));
  if (!has_moved) return Wait();
  const StateTransfer::State how = transfer_->state();
  if (how < kDone) return absl::OkStatus();
  if (how == kDone) fetched_ = transfer_->TakeSnapshots();
  transfer_.reset();
  LetSyncPass(false);
  if (how == kGarbled && ++num_garbled_ == kMostGarbled) {
    return Blame(absl::DataLossError(
                     "the state that this worker gets from the others does not fit together"),
                 {Cause::kMismatch});
  }
  if (how != kDone) return StandBy();

  num_garbled_ = 0;
  jumping_ = true;
  watch_.Forget();
  const wire::SnapshotHeader& header = fetched_->step.header;
  mark_ = {header.step(), header.due()};
  step_ = mark_.step;
  due_ = mark_.due;
  absorbed_ = false;
  RestartPace();
  steps_since_state_ = 0;
  worker_.rows().NoteDealt(header.rows_dealt());
  if (header.density() > 0) worker_.carried().progress().density = header.density();
  THRESHER_RETURN_IF_ERROR(Enter(State::kJoining));
  THRESHER_RETURN_IF_ERROR(Restore());
  rosters_->Amend().set_fetching(false);
  if (step_ > 0) rosters_->Amend().set_founded(true);
  return header.final_weights() != 0 ? TakeEnd(header.final_weights()) : absl::OkStatus();
}

// The job has no more rounds, so there is no roster to join.
absl::Status ReplicaMachine::TakeEnd(uint64_t final_weights) {
  // A step with a gradient has no result to end with.
  if (worker_.sealed()) return JobHasFinished(step_);
  rosters_->Amend().set_final_weights(final_weights);
  rosters_->StandBy();
  late_ = !sync_ || !sync_->options.last;
  if (late_) return Enter(State::kEnding);
  sync_->missed = true;
  SetSyncFlags(/*syncing=*/true, /*merging=*/true);
  return Joined();
}

absl::Status ReplicaMachine::RunEndingLate() {
  if (rosters_->job_has_ended()) {
    log_.Warn(absl::StrFormat(
        "job %s has finished at step %d, so this worker takes its final weights. To train again, "
        "give the job another name, or run `thresher forget` with this one",
        Quote(config_.job), step_));
    return Joined();
  }
  if (!rosters_->IsOvertaken()) return Serve() ? absl::OkStatus() : Wait();
  late_ = false;
  rosters_->Amend().clear_final_weights();
  return StandBy();
}

absl::Status ReplicaMachine::RunInRoster(bool pending) {
  // With results in hand it may go on, also if the job has moved on without it.
  if (pending && rosters_->adrift()) return StandBy();
  const bool serves = Serve();
  if (pending) return serves ? absl::OkStatus() : Wait();
  workers_ = rosters_->workers();
  member_ = static_cast<int>(rosters_->member());
  return state_ == State::kExchanging ? Enter(State::kApplying) : Joined();
}

absl::Status ReplicaMachine::Joined() {
  worker_.SetJoining(false, now_);
  const bool entering = !std::exchange(entered_, true);
  if (!std::exchange(jumping_, false)) return entering ? Rest() : AwaitExchange();
  joint_.Clear();
  jumped_ = true;
  // A step with a gradient stays open, to get the result of the round that the job is in.
  sent_ = started_ = worker_.sealed();
  if (!entering) {
    if (!late_) fetched_.reset();
    return EndExchange(/*jumped=*/true);
  }
  THRESHER_ASSIGN_OR_RETURN(const uint64_t hash, HashOfProgramState());
  if (hash != first_hash_) fetched_hash_ = hash;
  return Rest();
}

absl::Status ReplicaMachine::Restore() {
  const auto& [bulk, step] = *fetched_;
  THRESHER_RETURN_IF_ERROR(sends_gradients()
                               ? weights_->Write(0, std::as_bytes(step.weights.bytes()))
                               : weights_->Revert());
  THRESHER_ASSIGN_OR_RETURN(fingerprint_, weights_->FingerprintOfWeights());
  if (bulk) THRESHER_RETURN_IF_ERROR(program_.Load(wire::Fetch::ITEM_BULK, *bulk));
  return program_.Load(wire::Fetch::ITEM_STEP, step);
}

absl::StatusOr<uint64_t> ReplicaMachine::HashOfProgramState() {
  return sends_gradients() ? weights_->FingerprintOfWeights() : program_.HashOfStep();
}

}  // namespace thresher
