// The part of ReplicaMachine that waits for all workers in a sync, and that ends the job.
#include <algorithm>

#include "common/status.h"
#include "worker/replica/machine.h"
#include "worker/replica/options.h"

namespace thresher {
namespace {

constexpr uint32_t kSparseRounds = 4;  // Of MergeRule::kSparse.

}  // namespace

void ReplicaMachine::BeginSync(const SyncOptions& options) {
  if (!Admits(CheckTraining())) return;
  if (!sync_) sync_ = Sync{.options = options, .step = step_};
  sync_->stage = Sync::Stage::kNew;
  call_ = &ReplicaMachine::RunBeginSync;
}

// The worker takes part in rounds, with its weights held still, until every worker waits too.
absl::Status ReplicaMachine::RunBeginSync() {
  using enum Sync::Stage;
  if (change_ != Change::kNone) return Announce();
  Sync& sync = *sync_;
  if (sync.stage == kNew) {
    BeginTraining();
    weights_->Hold(true);
    SetSyncFlags(/*syncing=*/true, /*merging=*/false);
    sync.missed = late_;
    sync.interrupted = false;
    sync.stage = kDraining;
  }
  if (sync.stage == kDraining && !sync.missed) {
    THRESHER_RETURN_IF_ERROR(pacer_ ? ApplyBacklog() : ResumeExchange());
    if (pacer_) started_ = pacer_->in_round();
    if (pacer_ ? started_ : due_ != 0) return AwaitExchangeOfSync();
    THRESHER_RETURN_IF_ERROR(pacer_ ? AbsorbForSyncAtOwnPace() : AbsorbForSync());
    sync.sparse_rounds = 0;
    sync.stage = kGathering;
  }
  if (sync.stage == kGathering && !sync.missed) return StartRoundOfSync();
  if (sync.stage != kMerged) {
    sync.stage = kMerged;
    stale_ = IsStale();
    if (watch_.suspect()) WarnOfBrokenChange();
    weights_->Hold(false);
    if (!sync.missed) {
      SetSyncFlags(/*syncing=*/true, /*merging=*/true);
      const bool reverts = stale_ || joint_.merge() == static_cast<uint32_t>(MergeRule::kSparse);
      if (reverts && !sends_gradients()) THRESHER_RETURN_IF_ERROR(weights_->Revert());
      return Compare();
    }
  }
  resting_ = State::kMerged;
  return EndCall();
}

absl::Status ReplicaMachine::AbsorbForSync() {
  if (sends_gradients()) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(sync_->finite, Absorb());
  sync_->has_new_steps = step_ % options().every() != 0 && step_ != synced_at_;
  return absl::OkStatus();
}

// The steps since the last exchange go out once. From then on this worker sends zeros, which do not
// thin the mean of those who are still training.
absl::Status ReplicaMachine::StartRoundOfSync() {
  const SyncOptions& wish = sync_->options;
  const bool flushes = std::exchange(sync_->has_new_steps, false) && !jumped_;
  wire::ReplicaStatus own;
  own.set_waiting(!flushes || wish.merge != MergeRule::kSparse);
  own.set_merge(static_cast<uint32_t>(wish.merge));
  own.set_sparse_rounds(sync_->sparse_rounds);
  own.set_trains_on(!wish.last);
  own.set_asks_to_stop(wish.asks_to_stop);
  const bool sends = flushes || (sync_->sparse_rounds > 0 && !IsStale());
  THRESHER_RETURN_IF_ERROR(StartExchange(std::move(own), /*idle=*/!sends));
  return AwaitExchangeOfSync();
}

absl::Status ReplicaMachine::AwaitExchangeOfSync() {
  // A newcomer that began from this step would not know of a sync that is not the last.
  const bool passed = sends_gradients() && sync_->rounds_waited > 0;
  mark_ = {step_, due_, /*stale=*/!sync_->options.last || passed || step_ < joint_.steps()};
  return AwaitExchange();
}

void ReplicaMachine::CountRoundOfSync() {
  const bool sparse =
      !sends_gradients() && joint_.merge() == static_cast<uint32_t>(MergeRule::kSparse);
  if (!joint_.waiting()) {
    ++sync_->rounds_waited;
  } else if (sparse && joint_.sparse_rounds() < kSparseRounds) {
    // All count on from the most that any has had, so that a newcomer stops when the others do.
    sync_->sparse_rounds = joint_.sparse_rounds() + 1;
  } else {
    sync_->stage = Sync::Stage::kGathered;
  }
}

// Counting old weights pulls the mean back, and leaving them out drops their unsent change. Leaving
// them out costs less once they lag by more than the time that an average value waits to be sent.
bool ReplicaMachine::IsStale() const {
  if (sends_gradients()) return sync_->rounds_waited > 0;
  if (!sync_->finite || jumped_ || watch_.suspect() || missed_edit_) return true;
  uint64_t lag = std::max(joint_.steps(), step_) - step_;
  if (!pacer_) lag = std::min(lag, sync_->rounds_waited * options().every());
  const double waiting_steps = StepsBetweenSends(config_, joint_);
  const auto is_long = [&](uint64_t steps) {
    return static_cast<double>(steps) > waiting_steps || 10 * steps > step_ - synced_at_ + lag;
  };
  // One that has gone back to the shared weights needs as long to catch up.
  return is_long(lag) || (broken_at_ > synced_at_ && !is_long(step_ - broken_at_));
}

void ReplicaMachine::EndSync() {
  absl::Status obstacle = failure_;
  if (resting_ != State::kMerged) obstacle.Update(Precondition("no sync has been begun"));
  if (Admits(obstacle)) call_ = &ReplicaMachine::RunEndSync;
}

absl::Status ReplicaMachine::RunEndSync() {
  const bool has_roster = rosters_ != nullptr && !sync_->missed && !sync_->interrupted;
  if (std::exchange(sync_->stage, Sync::Stage::kClosed) == Sync::Stage::kClosed || !has_roster) {
    return ConfirmSync();
  }
  // A barrier, so that nobody ends the roster before all have their last part of the weights.
  collectives_.push_back(Collective::Compare({}));
  return Enter(State::kMerging);
}

absl::Status ReplicaMachine::ConfirmSync() {
  THRESHER_RETURN_IF_ERROR(worker_.failure());
  if (sync_->interrupted) return RepeatSync();
  const bool last = IsLastSync();
  // The program may have changed its weights or buffers since it got the final ones.
  if (late_ && last) THRESHER_RETURN_IF_ERROR(Restore());
  if (late_) return CloseSync(last);
  if (last && rosters_ != nullptr) THRESHER_RETURN_IF_ERROR(Enter(State::kEnding));
  if (last || joint_.asks_to_stop()) step_ = std::max(step_, joint_.steps());
  if (!sync_->missed) {
    THRESHER_RETURN_IF_ERROR(weights_->Adopt());
    jumped_ = false;
    watch_.Forget();
    // No record holds a sync, so those who have missed it must fetch the weights.
    rosters_ != nullptr ? worker_.MovePastSync() : worker_.NoteNewWeights(compared_.steps());
  }
  if (rosters_ == nullptr) return CloseSync(last);
  if (!last) {
    SetSyncFlags(/*syncing=*/false, /*merging=*/false);
    if (!sync_->missed) rosters_->AskToJoin(RosterClient::Terms::kNear);
    return CloseSync(last);
  }
  THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, weights_->FingerprintOfWeights());
  // A step can change the rest of a program's state and leave the weights as they were.
  rosters_->Amend().set_final_weights(Mix(fingerprint ^ Mix(step_)) | 1);
  worker_.SetJoining(true, now_);
  mark_ = {step_};
  return absl::OkStatus();
}

// Until the end is recorded, the job may yet go on without this worker, and end with other weights.
absl::Status ReplicaMachine::RunEnding() {
  const bool has_ended = rosters_->job_has_ended();
  if (!has_ended && !rosters_->IsOvertaken()) return Serve() ? absl::OkStatus() : Wait();
  worker_.SetJoining(false, now_);
  if (has_ended) return CloseSync(/*last=*/true);
  rosters_->Amend().clear_final_weights();
  return RepeatSync();
}

absl::Status ReplicaMachine::RepeatSync() {
  SetSyncFlags(/*syncing=*/true, /*merging=*/false);
  rosters_->AskToJoin(RosterClient::Terms::kNear);
  resting_ = State::kTraining;
  return EndCall();
}

absl::Status ReplicaMachine::CloseSync(bool last) {
  unchecked_steps_ = 0;
  synced_at_ = step_;
  RestartPace();
  sync_->rounds_waited = 0;
  // One that has finished stays for the later syncs of those who have not.
  if (last || !sync_->options.last) sync_.reset();
  resting_ = last ? State::kFinished : State::kTraining;
  return EndCall();
}

void ReplicaMachine::SetSyncFlags(bool syncing, bool merging) {
  if (rosters_ == nullptr) return;
  rosters_->Amend().set_syncing(syncing);
  rosters_->Amend().set_finishing(syncing && sync_->options.last);
  rosters_->Amend().set_merging(merging);
}

}  // namespace thresher
