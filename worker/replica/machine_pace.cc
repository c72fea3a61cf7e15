// The part of ReplicaMachine that ends a step at the worker's own pace. Its Pacer does the rounds.
#include <algorithm>
#include <cmath>

#include "common/job/limits.h"
#include "common/status.h"
#include "worker/replica/machine.h"

namespace thresher {
namespace {

// A worker whose steps take up to this many times the fastest's counts as its equal.
constexpr double kAboutEqual = 1.25;
// By then a program can have seen which of its objects count the steps, and must skip with it.
constexpr uint64_t kStepsBeforeSkipping = 3;
// No edit is likely to move a weight by more than this many times the largest.
constexpr float kWildChange = 4;

// A round lasts `every` of the fastest worker's steps, and so fewer of a slower one's.
uint64_t StepsInOffer(const Meter& meter, uint32_t every) {
  if (meter.step_time() == absl::ZeroDuration()) return every;
  const double speed = absl::FDivDuration(meter.JobStepTime(), meter.step_time());
  return std::max<uint64_t>(1, static_cast<uint64_t>(std::lround(every * speed)));
}

// It must catch up first, or has loaded a checkpoint and does not know yet who goes on from there.
bool LacksAJob(const RosterClient& rosters) {
  return rosters.adrift() || rosters.status().contact() == wire::MemberStatus::CONTACT_NONE;
}

}  // namespace

absl::Status ReplicaMachine::RunStepAtOwnPace() {
  if (!counted_) {
    CountStep();
    meter_.NoteCall(now_);
    ++new_steps_;
    ++steps_ahead_;
    ++all_taken_;
    rate_limit_.CountStep();
    ++steps_since_state_;
  }
  THRESHER_RETURN_IF_ERROR(worker_.failure());
  THRESHER_RETURN_IF_ERROR(ApplyBacklog());
  Serve();
  if (serving_ != 0) return absl::OkStatus();
  // A state transfer goes to the beginning of the donor's step, and the program is at its own end.
  step_ = mark_.step + 1;
  const uint64_t in_offer = StepsInOffer(meter_, options().every());
  if (new_steps_ >= in_offer && !pacer_->holds_change() && outcome_ != Replica::Outcome::kEdited) {
    THRESHER_RETURN_IF_ERROR(OfferChange());
  }
  const bool must_wait =
      steps_ahead_ >= kMaxStepsAhead || (rosters_ != nullptr && LacksAJob(*rosters_));
  if (!must_wait) KeepUpWithJob();
  pacer_->SetStanding(Standing(), in_offer - std::min(in_offer - 1, new_steps_));
  if (!must_wait) {
    rest_ = meter_.RestTime();
    return EndCall();
  }
  sleeps_ = !pacer_->in_round() && now_ < meter_.next_allowed();
  if (sleeps_) return absl::OkStatus();
  pacer_->Answer(now_);
  started_ = true;
  return AwaitExchange();
}

absl::Status ReplicaMachine::ApplyBacklog() {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Backlog::Round> rounds, pacer_->ApplyBacklog());
  for (const Backlog::Round& round : rounds) {
    steps_ahead_ = 0;
    rate_limit_.TakeResult(round.joint);
    outcome_ = std::max(outcome_, Replica::Outcome::kMoved);
    THRESHER_RETURN_IF_ERROR(NoteResult(round.joint, round.stats));
    THRESHER_RETURN_IF_ERROR(JudgeAtOwnPace(round));
  }
  if (rosters_ != nullptr && rosters_->roster() != nullptr) {
    workers_ = rosters_->workers();
    member_ = static_cast<int>(rosters_->member());
  }
  return absl::OkStatus();
}

// The lead shard says that there has been an edit in every round until the first worker syncs.
absl::Status ReplicaMachine::JudgeAtOwnPace(const Backlog::Round& round) {
  if (joint_.jumped() && !sync_) {
    if (outcome_ == Replica::Outcome::kEdited) return absl::OkStatus();
    missed_edit_ = !holds_jump_;
    return Judge();
  }
  if (!holds_jump_) return round.offered ? Judge() : absl::OkStatus();
  if (!round.told_jump || !joint_.suspicion().refuted()) return absl::OkStatus();
  holds_jump_ = false;
  // An offer that is still to be sent has the jump in it, and not the change.
  if (!pacer_->in_round()) new_steps_ += pacer_->Withdraw();
  THRESHER_RETURN_IF_ERROR(Judge());
  suspicion_.set_wild(false);
  return absl::OkStatus();
}

absl::Status ReplicaMachine::OfferChange() {
  const uint64_t steps = std::exchange(new_steps_, 0);
  if (!holds_jump_) {
    watch_.SetLength(static_cast<float>(steps) / static_cast<float>(options().every()));
    THRESHER_ASSIGN_OR_RETURN(const bool finite, Absorb());
    outcome_ =
        std::max(outcome_, finite ? Replica::Outcome::kStarted : Replica::Outcome::kReverted);
    THRESHER_ASSIGN_OR_RETURN(holds_jump_, HasJumped());
    THRESHER_ASSIGN_OR_RETURN(const bool wild, holds_jump_ ? IsWild() : false);
    suspicion_.set_wild(wild);
    suspicion_.set_since(suspicion_.until());
    suspicion_.set_until(step_);
  }
  wire::ReplicaStatus own = Standing();
  watch_.Describe(own);
  *own.mutable_pacing() = rate_limit_.own();
  THRESHER_RETURN_IF_ERROR(notes_.Write(worker_.carried().progress().step, own));
  return pacer_->MakeOffer({std::move(own), steps, holds_jump_ || watch_.suspect()});
}

absl::Status ReplicaMachine::AbsorbForSyncAtOwnPace() {
  new_steps_ += pacer_->Withdraw();
  watch_.SetLength(static_cast<float>(new_steps_) / static_cast<float>(options().every()));
  suspicion_.set_until(step_);
  THRESHER_ASSIGN_OR_RETURN(sync_->finite, Absorb());
  THRESHER_ASSIGN_OR_RETURN(const bool wild, IsWild());
  suspicion_.set_wild(wild);
  // The others may have no change in that round, against which a jump could be judged.
  THRESHER_ASSIGN_OR_RETURN(const bool jumped, HasJumped());
  sync_->has_new_steps = new_steps_ > 0 && !jumped && !holds_jump_;
  return absl::OkStatus();
}

absl::StatusOr<bool> ReplicaMachine::IsWild() {
  THRESHER_ASSIGN_OR_RETURN(const float largest, weights_->LargestShared());
  return largest > 0 && watch_.changes().unjudged > kWildChange * largest;
}

wire::ReplicaStatus ReplicaMachine::Standing() const {
  wire::ReplicaStatus own;
  own.set_steps(step_);
  watch_.Describe(own);
  if (!holds_jump_) own.clear_change();
  own.set_jumped(holds_jump_);
  *own.mutable_suspicion() = suspicion_;
  return own;
}

// It goes no further than a step that another worker has reported. So it never passes one at which
// the others wait for a sync, or have ended.
void ReplicaMachine::KeepUpWithJob() {
  const bool slow = meter_.step_time() > kAboutEqual * meter_.JobStepTime();
  if (steps_since_state_ < kStepsBeforeSkipping) return;
  if (joint_.steps() <= step_ + (slow ? 0 : kSlackSteps)) return;
  all_skipped_ += skipped_steps_ = joint_.steps() - step_;
  suspicion_.set_skipped_to(step_ = joint_.steps());
  // Its rate may jump with its schedule, and must not then pass for a fault.
  float& usual = watch_.changes().usual;
  usual = std::max(usual, joint_.suspicion().latest_usual());
}

void ReplicaMachine::RestartPace() {
  if (!pacer_) return;
  new_steps_ = steps_ahead_ = all_taken_ = all_skipped_ = 0;
  holds_jump_ = missed_edit_ = false;
  suspicion_.set_wild(false);
  suspicion_.set_until(step_);
  suspicion_.set_skipped_to(step_);
  pacer_->Reset();
  pacer_->SetStanding(Standing(), options().every());
}

float ReplicaMachine::ShareSkipped() const {
  if (all_skipped_ == 0) return 0;
  return static_cast<float>(all_skipped_) / static_cast<float>(all_skipped_ + all_taken_);
}

// A founder stays out of the rounds until its first step, since it may yet load a checkpoint.
bool ReplicaMachine::PacerMayRun() const {
  if (state_ != resting_ || sync_ || late_ || !failure_.ok()) return false;
  if (state_ == State::kNew) return fetched_ && fetched_->step.header.step() > 0;
  return state_ == State::kTraining;
}

}  // namespace thresher
