#include "worker/replica/machine.h"

#include "common/status.h"

namespace thresher {
namespace {

bool IsAtRest(ReplicaMachine::State state) { return state <= ReplicaMachine::State::kFinished; }
bool Waits(ReplicaMachine::State state) {
  return !IsAtRest(state) && state <= ReplicaMachine::State::kEnding;
}

}  // namespace

ReplicaMachine::ReplicaMachine(Worker& worker, std::unique_ptr<SharedWeights> weights,
                               const ReplicaOptions& options, Log log)
    : worker_(worker),
      rosters_(worker.roster_client()),
      config_(worker.config()),
      log_(std::move(log)),
      weights_(std::move(weights)),
      program_(config_, options),
      check_replicas_(options.check_replicas),
      starts_later_(options.starts_later),
      notes_(options.notes, config_, *weights_, log_),
      meter_(worker, options.max_megabits),
      samples_(static_cast<float>(options.samples)),
      workers_(static_cast<int>(config_.shape.world_size())),
      member_(static_cast<int>(config_.rank)) {
  if (config_.shape.own_pace()) pacer_.emplace(worker_, *weights_, meter_);
  LendArrays();
}

ReplicaMachine::Work ReplicaMachine::Advance(absl::Time now) {
  if (!busy()) return Work::kNone;
  now_ = now;
  rest_ = absl::ZeroDuration();
  meter_.SetSamples(samples_);
  Work work = Work::kGoOn;
  if (serving_ != 0) {
    if (!has_saved_) return Work::kSave;
    Fail(OfferSnapshot());
  } else if (!failure_.ok()) {
    EndCall(failure_).IgnoreError();
  } else if (Waits(state_)) {
    Fail(RunWaitingState());
    if (std::exchange(waits_, false)) work = Work::kWait;
  } else if (IsAtRest(state_)) {
    Fail((this->*call_)());
    if (std::exchange(sleeps_, false)) work = Work::kSleep;
  } else if (state_ == State::kApplying) {
    work = Work::kCommit;
  } else {
    const absl::StatusOr<bool> done = AdvanceCollectives();
    Fail(done.status());
    if (!done.value_or(true) && worker_.waiting()) work = Work::kWait;
  }
  worker_.SetTrainingStep(step_);
  if (pacer_) pacer_->SetRunning(PacerMayRun());
  if (!busy()) meter_.NoteReturn(now + rest_);
  return busy() ? work : Work::kNone;
}

absl::Time ReplicaMachine::next_tick() const {
  const absl::Time next = worker_.next_tick();
  return transfer_ ? std::min(next, transfer_->next_tick()) : next;
}

void ReplicaMachine::TakeCommit(const absl::StatusOr<StepStats>& stats) {
  Fail(stats.ok() ? Applied(*stats) : stats.status());
}

ReplicaState ReplicaMachine::SaveState() {
  ReplicaState state = checkpoint().Save();
  state.step = step_;
  state.rows_dealt = worker_.rows().dealt();
  if (pacer_) state.exchange.step = pacer_->backlog().first_step().value_or(state.exchange.step);
  state.due = due_;
  state.changes = watch_.changes();
  state.job_id = rosters_ != nullptr ? rosters_->result_log().committed().job : 0;
  if (state.job_id != 0) state.job = config_.job;
  return state;
}

bool ReplicaMachine::Admits(const absl::Status& obstacle) { return (result_ = obstacle).ok(); }

absl::Status ReplicaMachine::CheckTraining() const {
  if (resting_ == State::kFinished) {
    return Precondition("the replica has finished; to train on, make a new one");
  }
  THRESHER_RETURN_IF_ERROR(failure_);
  if (resting_ == State::kMerged) return Precondition("a sync has been begun; end it first");
  if (weights_->shown()) return Precondition("the shared weights are being shown");
  return absl::OkStatus();
}

absl::Status ReplicaMachine::EndCall(const absl::Status& result) {
  result_ = result;
  call_ = nullptr;
  transfer_.reset();
  collectives_.clear();
  return Rest();
}

void ReplicaMachine::Fail(const absl::Status& error) {
  if (failure_.ok() && !error.ok()) failure_ = worker_.Check(error);
}

absl::Status ReplicaMachine::Enter(State state) {
  state_ = state;
  return absl::OkStatus();
}

absl::Status ReplicaMachine::Wait() {
  waits_ = true;
  return absl::OkStatus();
}

absl::Status ReplicaMachine::RunWaitingState() {
  THRESHER_RETURN_IF_ERROR(worker_.failure());
  switch (state_) {
    case State::kOffering: return RunOffering();
    case State::kStandingBy: return RunStandingBy();
    case State::kCatchingUp: return RunCatchingUp();
    case State::kJoining: return RunInRoster(/*pending=*/rosters_->roster() == nullptr);
    case State::kExchanging:
      THRESHER_RETURN_IF_ERROR(worker_.awaited() ? absl::OkStatus() : worker_.Start(now_));
      if (rosters_ != nullptr) return RunInRoster(/*pending=*/worker_.waiting());
      if (const bool serves = Serve(); worker_.waiting()) return serves ? absl::OkStatus() : Wait();
      return Enter(State::kApplying);
    default: return late_ ? RunEndingLate() : RunEnding();
  }
}

const char* NameOf(ReplicaMachine::State state) {
  using enum ReplicaMachine::State;
  switch (state) {
    case kNew: return "new";
    case kTraining: return "training";
    case kMerged: return "merged";
    case kFinished: return "finished";
    case kOffering: return "offering";
    case kStandingBy: return "standing by";
    case kCatchingUp: return "catching up";
    case kJoining: return "joining";
    case kExchanging: return "exchanging";
    case kEnding: return "ending";
    case kApplying: return "applying";
    case kComparing: return "comparing";
    case kMerging: return "merging";
  }
  return "";
}

}  // namespace thresher
