// The part of ReplicaMachine that starts an exchange, waits for it and applies it.
#include "absl/strings/str_join.h"
#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "common/wire/bit_packing.h"
#include "worker/replica/machine.h"

namespace thresher {
namespace {

using enum Replica::Outcome;

constexpr uint64_t kStepsBetweenChecks = 99;

std::string NameStrays(const wire::ReplicaStatus& joint) {
  const auto unlisted = static_cast<int>(joint.num_strays()) - joint.strays_size();
  return absl::StrCat(joint.num_strays() == 1 ? "rank " : "ranks ",
                      absl::StrJoin(joint.strays(), ", "),
                      unlisted > 0 ? absl::StrFormat(" and %d more", unlisted) : "");
}

absl::Status CheckEqual(const wire::ReplicaStatus& joint, bool sends_gradients) {
  if (joint.strays().empty()) return absl::OkStatus();
  const char* const advice =
      sends_gradients ? "every rank needs the same checkpoint, and the same optimizer state and "
                        "rounding, or else check_replicas turned off"
                      : "load every rank's state from the same checkpoint";
  return BlameRank(Precondition("the replicas have drifted apart: the %s of %s differ from those "
                                "of rank %d; %s",
                                sends_gradients ? "weights" : "shared weights", NameStrays(joint),
                                joint.typical(), advice),
                   Cause::kMismatch, joint.strays(0));
}

absl::Status PushGradients(Worker& worker, std::span<const Buffer> gradients,
                           const GradientNotes& notes) {
  THRESHER_RETURN_IF_ERROR(worker.SetLossScale(notes.loss_scale));
  if (notes.norm) THRESHER_RETURN_IF_ERROR(worker.SetGradientNorm(*notes.norm));
  for (size_t tensor = 0; tensor < notes.unused.size(); ++tensor) {
    if (notes.unused[tensor]) THRESHER_RETURN_IF_ERROR(worker.MarkUnused(tensor));
  }
  return worker.PushAll(gradients);
}

absl::Status CheckDevice(std::span<const Buffer> gradients, std::optional<int> device) {
  for (const Buffer& buffer : gradients) {
    if (buffer.size == 0 || buffer.cuda_device == device) continue;
    return Invalid("a gradient is %s and the weights are %s", DescribeDevice(buffer.cuda_device),
                   DescribeDevice(device));
  }
  return absl::OkStatus();
}

}  // namespace

void ReplicaMachine::BeforeStep(std::span<const Buffer> gradients, GradientNotes& notes) {
  absl::Status obstacle = CheckTraining();
  if (!sends_gradients())
    obstacle.Update(Precondition("this replica sends updates, not gradients"));
  if (late_) obstacle.Update(JobHasFinished(step_));
  if (notes.settings.size() > kMaxSettingsBytes) {
    obstacle.Update(Invalid("the settings have %d bytes; the limit is %d", notes.settings.size(),
                            kMaxSettingsBytes));
  }
  if (!Admits(obstacle)) return;
  gradients_ = gradients;
  gradient_notes_ = &notes;
  sent_ = false;
  call_ = &ReplicaMachine::RunBeforeStep;
}

absl::Status ReplicaMachine::RunBeforeStep() {
  if (change_ != Change::kNone) return Announce();
  if (!sent_) {
    if (const absl::Status refused = SealGradients(); !refused.ok()) return EndCall(refused);
    BeginTraining();
    started_ = sent_ = true;
    // An elastic job's workers have begun at different steps.
    unchecked_steps_ = ((rosters_ != nullptr ? step_ : unchecked_steps_) + 1) % kStepsBetweenChecks;
    mark_ = {step_};
  }
  if (started_) return AwaitExchange();
  // All others can have been waiting for a sync in this round, while this worker was dropped.
  if (joint_.waiting()) return EndCall();
  THRESHER_RETURN_IF_ERROR(notes_.Read(joint_));
  UnpackBits(joint_.unused(), gradient_notes_->unused);
  gradient_notes_->settings = joint_.settings();
  return EndCall();
}

absl::Status ReplicaMachine::SealGradients() {
  const GradientNotes& notes = *gradient_notes_;
  THRESHER_RETURN_IF_ERROR(CheckDevice(gradients_, worker_.carried().device()));
  wire::ReplicaStatus own;
  THRESHER_RETURN_IF_ERROR(notes_.Write(worker_.carried().progress().step, own));
  own.set_steps(step_);
  own.set_unused(PackBits(notes.unused));
  own.set_settings(notes.settings);
  if (check_replicas_ && unchecked_steps_ == 0) {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, weights_->FingerprintOfWeights());
    own.set_fingerprint(fingerprint);
  }
  absl::Status status = PushGradients(worker_, gradients_, notes);
  for (size_t i = 0; worker_.needs_weights() && i < config_.layout.tensors().size(); ++i) {
    if (status.ok()) status = worker_.PushWeights({&i, 1}, weights_->buffer(i));
  }
  worker_.SetReplicaStatus(std::move(own), meter_.effort());
  if (status.ok()) status = worker_.Seal();
  if (!status.ok()) worker_.CancelStep().IgnoreError();
  return status;
}

void ReplicaMachine::AfterStep(bool snapshot_wanted) {
  absl::Status obstacle = CheckTraining();
  if (late_) obstacle.Update(JobHasFinished(step_));
  if (sends_gradients() && !sent_) {
    obstacle.Update(Precondition("this replica sends gradients, and has had none for this step"));
  }
  if (!Admits(obstacle)) return;
  outcome_ = kNothing;
  sent_ = counted_ = false;
  skipped_steps_ = 0;
  if (change_ == Change::kNone && !pacer_) {
    CountStep();
    // Most steps need nothing of the worker, and so must not wait for its background.
    if (sends_gradients()) return;
    const bool exchanges = due_ != 0 ? !started_ || step_ >= due_ : step_ % options().every() == 0;
    if (!exchanges && !snapshot_wanted) return;
  }
  call_ = &ReplicaMachine::RunAfterStep;
}

absl::Status ReplicaMachine::RunAfterStep() {
  // The step may have begun from stale weights, and is then dropped.
  if (change_ != Change::kNone) return Announce();
  if (late_) return EndCall();
  if (pacer_) return RunStepAtOwnPace();
  if (!counted_) CountStep();
  meter_.NoteCall(now_);
  // Once a result has been applied, the mark is out of date.
  if (outcome_ == kNothing) {
    Serve();
    if (serving_ != 0) return absl::OkStatus();
  }
  // A jump goes to the beginning of the donor's step, and the program is at the end of its own.
  step_ = mark_.step + 1;
  THRESHER_RETURN_IF_ERROR(ResumeExchange());
  if (due_ == 0 && !sent_ && step_ % options().every() == 0) {
    THRESHER_ASSIGN_OR_RETURN(const bool finite, Absorb());
    THRESHER_RETURN_IF_ERROR(StartExchangeOfSteps());
    sent_ = true;
    due_ = step_ + options().delay();
    outcome_ = std::max(outcome_, finite ? kStarted : kReverted);
  }
  return due_ != 0 && step_ >= due_ ? AwaitExchange() : EndCall();
}

void ReplicaMachine::CountStep() {
  BeginTraining();
  mark_ = {step_++, due_};
  jumped_ = false;
  counted_ = true;
  meter_.CountStep();
}

void ReplicaMachine::BeginTraining() {
  state_ = resting_ = State::kTraining;
  if (!late_) fetched_.reset();
}

absl::Status ReplicaMachine::ResumeExchange() {
  if (due_ == 0 || started_) return absl::OkStatus();
  if (!absorbed_) {
    THRESHER_ASSIGN_OR_RETURN(const bool finite, Absorb());
    outcome_ = std::max(outcome_, finite ? kStarted : kReverted);
  }
  return StartExchangeOfSteps();
}

absl::StatusOr<bool> ReplicaMachine::Absorb() {
  // Absorbing shrinks a change in the weights. An edit must stay whole until its sync, so the
  // blocks with unusually large changes are left out at first.
  const float limit = watch_.most_usual();
  THRESHER_ASSIGN_OR_RETURN(const float largest, weights_->Absorb(limit));
  const bool finite = IsFinite(largest);
  if (largest > 0 || options().decay() > 0) outcome_ = std::max(outcome_, kMoved);
  // What a program does to its weights between two syncs, with no step, is meant as it is.
  if (step_ != synced_at_ || !finite) watch_.Note(largest);
  if (!finite) {
    log_.Warn(absl::StrFormat(
        "job %s, step %d: the weights of rank %d hold Inf or NaN, so it has gone back to the "
        "shared weights",
        Quote(config_.job), step_, member_));
  } else if (largest > limit && !weights_->held() && outcome_ != Replica::Outcome::kEdited) {
    THRESHER_ASSIGN_OR_RETURN(const bool jumped, HasJumped());
    if (!jumped) THRESHER_RETURN_IF_ERROR(weights_->AbsorbTheRest());
  }
  return finite;
}

absl::StatusOr<bool> ReplicaMachine::HasJumped() {
  // A job's first change has no earlier one to be compared with. In lockstep it has the others'.
  if (worker_.carried().progress().step == 0) return pacer_ ? IsWild() : false;
  if (pacer_ && watch_.takes_jump_for_rate()) return IsWild();
  THRESHER_ASSIGN_OR_RETURN(const float size,
                            watch_.lacks_a_past() ? weights_->LargestShared() : 0.0F);
  return watch_.HasJumped(size);
}

absl::Status ReplicaMachine::StartExchangeOfSteps() {
  wire::ReplicaStatus own;
  if (!jumped_) THRESHER_RETURN_IF_ERROR(notes_.Write(worker_.carried().progress().step, own));
  THRESHER_ASSIGN_OR_RETURN(const bool jumped, HasJumped());
  own.set_jumped(jumped);
  return StartExchange(std::move(own), /*idle=*/jumped_);
}

absl::Status ReplicaMachine::StartExchange(wire::ReplicaStatus own, bool idle) {
  own.set_steps(step_);
  if (!sends_gradients()) {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, weights_->FingerprintOfShared());
    own.set_fingerprint(fingerprint);
  }
  // A worker that lacks an edit is no measure for those that have it.
  if (!missed_edit_) watch_.Describe(own);
  if (pacer_) *own.mutable_suspicion() = suspicion_;
  started_ = true;
  wire::Effort effort = meter_.BeginRound(now_, own);
  effort.set_lag(weights_->sharing().advance_rate);
  if (pacer_) effort.set_steps(static_cast<uint32_t>(std::exchange(new_steps_, 0)));
  worker_.SetReplicaStatus(std::move(own), std::move(effort));
  Worker::Unsent unsent = weights_->unsent(worker_.joint_status());
  unsent.idle = idle || watch_.suspect();
  return worker_.SealUnsent(std::move(unsent));
}

absl::Status ReplicaMachine::AwaitExchange() { return Enter(State::kExchanging); }

absl::Status ReplicaMachine::Applied(const StepStats& stats) {
  started_ = false;
  due_ = 0;
  if (pacer_ && pacer_->in_round()) {
    pacer_->TakeCommit(stats, now_);
    THRESHER_RETURN_IF_ERROR(ApplyBacklog());
  } else {
    meter_.EndRound(stats);
    THRESHER_RETURN_IF_ERROR(NoteResult(worker_.joint_status(), stats));
    if (!sends_gradients()) THRESHER_RETURN_IF_ERROR(Judge());
  }
  return EndExchange(/*jumped=*/false);
}

absl::Status ReplicaMachine::NoteResult(const wire::ReplicaStatus& joint, const StepStats& stats) {
  joint_ = joint;
  stop_requested_ |= joint_.asks_to_stop();
  // A round in which no rank sends anything says nothing about training.
  if (stats.workers > 0 || !stats_) stats_ = stats;
  THRESHER_RETURN_IF_ERROR(CheckEqual(joint_, sends_gradients()));
  return call_ == &ReplicaMachine::RunAfterStep ? notes_.Read(joint_) : absl::OkStatus();
}

// The lead shard has judged alike, and has skipped the round unless its means are sound.
absl::Status ReplicaMachine::Judge() {
  using enum ChangeWatch::Verdict;
  const bool was_suspect = watch_.suspect();
  const bool in_sync = call_ == &ReplicaMachine::RunBeginSync;
  // The job's usual change may be this worker's own, if no other has a recent one. So a wild change
  // is measured against the worker's past.
  if (suspicion_.wild() && joint_.suspicion().refuted()) {
    joint_.set_usual_change(std::max(watch_.changes().usual, kNegligible));
  }
  const ChangeWatch::Verdict verdict = watch_.Judge(joint_, in_sync);
  if (verdict == kBroken) {
    if (!was_suspect) WarnOfBrokenChange();
    broken_at_ = step_;
    meter_.DiscountSteps();
    outcome_ = std::max(outcome_, kReverted);
    THRESHER_RETURN_IF_ERROR(weights_->Revert());
  } else if (verdict == kEdited) {
    log_.Info(
        absl::StrFormat("job %s, step %d: all workers have edited their weights, so they sync",
                        Quote(config_.job), step_));
    outcome_ = Replica::Outcome::kEdited;
  }
  return absl::OkStatus();
}

void ReplicaMachine::WarnOfBrokenChange() const {
  log_.Warn(absl::StrFormat(
      "job %s, step %d: a weight of rank %d has changed by over %g times the job's usual %.3g, so "
      "its change is dropped for as long as that lasts; check its learning rate, data and hardware",
      Quote(config_.job), step_, member_, kFarAboveOthers, joint_.usual_change()));
}

absl::Status ReplicaMachine::EndExchange(bool jumped) {
  outcome_ = std::max(outcome_, kMoved);
  if (call_ != &ReplicaMachine::RunBeginSync) return Rest();
  if (jumped) {
    sync_->missed |= !sync_->options.last && step_ >= sync_->step;
    sync_->rounds_waited = 0;
  } else if (sync_->stage == Sync::Stage::kGathering) {
    CountRoundOfSync();
  }
  return Rest();
}

}  // namespace thresher
