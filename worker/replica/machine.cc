#include "worker/replica/machine.h"

#include "common/faults.h"
#include "common/status.h"

namespace thresher {
namespace {

// Slices that are waiting vote this often, so that one of them with news never waits for long.
constexpr absl::Duration kVoteInterval = absl::Milliseconds(250);

bool IsAtRest(ReplicaMachine::State state) { return state <= ReplicaMachine::State::kFinished; }
bool Votes(ReplicaMachine::State state) {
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
      handover_(options.handover),
      check_replicas_(options.check_replicas),
      starts_later_(options.starts_later),
      num_voters_(config_.elastic() ? config_.shape.num_slices() : 1),
      notes_(options.notes, config_, *weights_, log_),
      meter_(worker, options.max_megabits),
      samples_(static_cast<float>(options.samples)),
      workers_(static_cast<int>(config_.shape.world_size())),
      member_(static_cast<int>(config_.rank)) {
  if (config_.shape.own_pace()) pacer_.emplace(worker_, *weights_, meter_);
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
  } else if (Votes(state_)) {
    work = RunVote();
  } else if (!failure_.ok()) {
    EndCall(failure_).IgnoreError();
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
  absl::Time next = worker_.next_tick();
  if (num_voters_ > 1 && Votes(state_)) next = std::min(next, next_vote_);
  return transfer_ ? std::min(next, transfer_->next_tick()) : next;
}

void ReplicaMachine::TakeVotes(absl::StatusOr<std::vector<Vote>> votes) {
  Fail(votes.status());
  votes_ = std::move(votes).value_or(std::vector<Vote>{{.error = true}});
}

void ReplicaMachine::TakeCommit(const absl::StatusOr<StepStats>& stats) {
  Fail(stats.ok() ? Applied(*stats) : stats.status());
}

absl::StatusOr<ReplicaState> ReplicaMachine::SaveState(Checkpoint::Kind kind) {
  THRESHER_ASSIGN_OR_RETURN(ReplicaState state, checkpoint().Save(kind));
  state.step = step_;
  state.rows_dealt = worker_.rows().dealt();
  if (pacer_) state.exchange.step = pacer_->backlog().first_step().value_or(state.exchange.step);
  state.due = kind == Checkpoint::Kind::kPortable ? 0 : due_;
  if (kind != Checkpoint::Kind::kPortable) state.changes = watch_.changes();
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
  next_vote_ = now_ + kVoteInterval;
  return absl::OkStatus();
}

// A slice that has failed still casts its vote, so that the others do not wait for it.
ReplicaMachine::Work ReplicaMachine::RunVote() {
  if (votes_.empty()) {
    vote_ = {};
    Fail(worker_.failure());
    if (failure_.ok()) Fail(Observe(vote_));
    vote_.error = !failure_.ok();
    const bool has_news = !vote_.pending || vote_.error || vote_.failed || vote_.garbled;
    // `near` and `wanted` count only if all slices have them, which a vote now and then will show.
    const bool may_act = num_voters_ > 1 ? now_ >= next_vote_ : vote_.near || vote_.wanted != 0;
    if (!has_news && !may_act) return Work::kWait;
    if (num_voters_ > 1) return Work::kVote;
    votes_ = {vote_};
  }
  const std::vector<Vote> votes = std::exchange(votes_, {});
  const Tally tally(votes);
  next_vote_ = now_ + kVoteInterval;
  if (tally.Any(&Vote::error)) {
    Fail(Blame(absl::AbortedError("another rank of this site has failed"), {Cause::kRankFailed}));
    EndCall(failure_).IgnoreError();
  } else {
    Fail(Decide(tally));
  }
  return Work::kGoOn;
}

absl::Status ReplicaMachine::Observe(Vote& vote) {
  switch (state_) {
    case State::kOffering: return ObserveOffer(vote);
    case State::kStandingBy:
      // While two jobs claim the name, it waits for the lead shard to choose, and to refuse one.
      vote.pending =
          rosters_->update() == nullptr || rosters_->IsForeign(rosters_->update()->head());
      vote.generation = rosters_->status().generation();
      vote.near = !vote.pending && rosters_->IsNearHead();
      break;
    case State::kCatchingUp: transfer_->Observe(vote, now_); break;
    case State::kJoining:
      vote.pending = rosters_->roster() == nullptr;
      ObserveRoster(vote);
      break;
    case State::kExchanging:
      THRESHER_RETURN_IF_ERROR(worker_.awaited() ? absl::OkStatus() : worker_.Start(now_));
      vote.pending = worker_.waiting();
      if (rosters_ != nullptr) ObserveRoster(vote);
      break;
    case State::kCounting:
      vote.step = joint_.steps();
      vote.merge = joint_.merge();
      vote.sparse_rounds = joint_.sparse_rounds();
      vote.some_train = !joint_.waiting();
      vote.trains_on = joint_.trains_on();
      break;
    case State::kConfirming: vote.failed = sync_->interrupted; break;
    default:
      vote.pending = !rosters_->job_has_ended();
      vote.failed = vote.pending && rosters_->IsOvertaken();
      vote.wanted = FindWant();
  }
  return absl::OkStatus();
}

absl::Status ReplicaMachine::Decide(const Tally& tally) {
  switch (state_) {
    case State::kOffering: return DecideOffer(tally);
    case State::kStandingBy: return DecideStandingBy(tally);
    case State::kCatchingUp: return DecideCatchingUp(tally);
    case State::kJoining:
    case State::kExchanging: return DecideInRoster(tally);
    case State::kCounting: return DecideCount(tally);
    case State::kConfirming: return DecideConfirming(tally);
    default: return DecideEnding(tally);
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
    case kCounting: return "counting";
    case kConfirming: return "confirming";
    case kEnding: return "ending";
    case kApplying: return "applying";
    case kComparing: return "comparing";
    case kMerging: return "merging";
  }
  return "";
}

}  // namespace thresher
