// The part of Worker that carries a step of an elastic job from one roster to the next.
#include <algorithm>

#include "common/invariant.h"
#include "common/status.h"
#include "worker/worker.h"

namespace thresher {

void Worker::AttendToRoster(absl::Time now) {
  const absl::Duration reserve =
      std::max(config_.timeout / 10, std::min(config_.timeout / 2, absl::Seconds(4)));
  const bool was_impatient = roster_client_->status().impatient();
  // The lead shard has made a roster without the member that was stuck, so the wait begins anew.
  if (was_impatient && engine_ && engine_->roster() != impatient_in_ && awaited_) StartClock(now);
  if (const bool impatient = now + reserve >= deadline_; impatient != was_impatient) {
    roster_client_->Amend().set_impatient(impatient);
    impatient_in_ = engine_ ? engine_->roster() : 0;
  }
  roster_client_->Tick(now);
  Check(FollowRoster()).IgnoreError();
}

void Worker::SetJoining(bool joining, absl::Time now) {
  joining_ = joining;
  if (joining) {
    StartClock(now);
  } else if (!awaited_) {
    deadline_ = next_warning_ = absl::InfiniteFuture();
  }
}

void Worker::Reposition(const Position& position) {
  roster_client_->Reposition(position);
  Check(FollowRoster()).IgnoreError();
}

void Worker::MovePastSync() {
  roster_client_->MovePastSync();
  Check(FollowRoster()).IgnoreError();
}

absl::Status Worker::Forfeit() {
  THRESHER_RETURN_IF_ERROR(Check(carried_.ClearResidual()));
  if (unsent_ || !sealed()) return Check(CloseStep());
  input_.gradient = Idle(input_.gradient);
  input_.idle = finite_ = true;
  input_.spoilt = false;
  if (input_.replica_status) input_.replica_status->clear_fingerprint();
  sent_in_.clear();
  return absl::OkStatus();
}

absl::Status Worker::FollowRoster() {
  const wire::Roster* roster = roster_client_->roster();
  carried_.progress().step = result_log_.committed().step;
  if (engine_ && (roster == nullptr || roster->id() != engine_->roster())) {
    if (engine_->HasSentAll()) sent_in_.push_back(engine_->roster());
    engine_.reset();
  }
  if (engine_ || roster == nullptr) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(
      engine_,
      RoundEngine::Create(
          config_.ForRoster(roster_client_->rank(), static_cast<uint32_t>(roster->members_size())),
          incarnation_, outbox_,
          {roster->id(), roster->position().round(), session().rows_dealt()}));
  return absl::OkStatus();
}

absl::Status Worker::DispatchElastic(uint32_t shard, const Message& message, absl::Time now) {
  const wire::Header& header = message.header;
  if (header.roster() <= kNoRoster || header.has_refusal()) {
    THRESHER_ASSIGN_OR_RETURN(const bool fetched, roster_client_->Handle(shard, message, now));
    // A long transfer is no reason to give up.
    if (fetched && (awaited_ || joining_) && !closing_) StartClock(now);
    // A shard that has had to be told of this worker may have lost its roster too.
    if (header.has_welcome() && engine_) engine_->session().Query(shard);
    return FollowRoster();
  }
  if (!engine_ || header.roster() != RosterTag(engine_->roster())) return absl::OkStatus();
  // A restarted lead shard must have a status before it lets a newcomer found the job anew.
  if (header.has_rejoin() && shard == config_.shape.lead_shard()) roster_client_->Amend();
  engine_->session().NoteRowsDealt(session().rows_dealt());  // Its Hello may be the first to come.
  THRESHER_ASSIGN_OR_RETURN(const bool moved, engine_->Handle(shard, message, now));
  if (moved && !collective_ && engine_->complete() && result_log_.next() == nullptr) {
    roster_client_->Append(
        engine_->MakeRecord(result_log_.committed(), roster_client_->roster()->job()));
  }
  return absl::OkStatus();
}

absl::Status Worker::AttemptInRoster() {
  if (!exchanging() || collective_ || roster_client_->status().fetching()) return absl::OkStatus();
  // A replica has weights to catch up first, and asks to join by itself.
  if (!config_.spec.has_replication() && roster_client_->adrift()) {
    roster_client_->AskToJoin(RosterClient::Terms::kAnywhere);
  }
  if (!engine_ || engine_->in_round()) return absl::OkStatus();
  const Position& position = result_log_.committed();
  THRESHER_ASSERT(position.round == engine_->session().round());
  // The round that it has passed over may have counted what it sent.
  if (std::exchange(attempted_at_, position) != position && !sent_in_.empty()) {
    THRESHER_RETURN_IF_ERROR(Forfeit());
  }
  if (position.round == roster_client_->roster()->position().round()) TakeFirstPlan();
  return Attempt();
}

void Worker::TakeFirstPlan() {
  const Config& config = engine_->config();
  const JobShape& shape = config.shape;
  Progress& progress = carried_.progress();
  progress.assignment = engine_->exchange().method().FirstPlan(shape).ForPartition(
      shape.steered() ? shape.OwnedPartition(config.rank, progress.step) : config.rank);
  progress.selection.clear();  // A newcomer has none.
  progress.share = 0;
  const double threshold = roster_client_->roster()->threshold();
  if (shape.steered() && threshold > 0) progress.assignment.threshold = threshold;
}

absl::StatusOr<StepStats> Worker::CommitRecord() {
  THRESHER_ASSIGN_OR_RETURN(const Results results,
                            Results::Open(result_log_.next()->bytes, config_.shape));
  joint_status_ = results.header.replica_status();
  const bool counted = std::ranges::count(sent_in_, results.header.roster()) > 0;
  const Gradient nothing = Idle(input_.gradient);
  Step step = {
      .shape = config_.shape,
      .layout = config_.layout,
      .rank = config_.rank,
      .chunk_bytes = config_.chunk_bytes,
      .progress = {results.record.before.step, {}, {}, {}, joint_status_.pacing().round_density()},
      .backend = &carried_.backend(),
      .gradient = finite_ ? input_.gradient : nothing,
      .apply = input_.apply};
  return results.Commit(step, counted ? input_.gradient : nothing);
}

Gradient Worker::Idle(const Gradient& gradient) {
  if (gradient.pieces.data() != idle_pieces_.data()) {
    idle_pieces_.assign(gradient.pieces.begin(), gradient.pieces.end());
    for (Piece& piece : idle_pieces_) piece.idle = true;
  }
  return {idle_pieces_, gradient.scaling};
}

bool Worker::IsReleasedFromRosters() {
  if (engine_) return engine_->session().released();
  if (!roster_client_->adrift()) roster_client_->StandBy();
  const wire::RosterUpdate* update = roster_client_->update();
  return result_log_.Find(result_log_.head().round - 1) == nullptr ||
         (update != nullptr && !update->mending());
}

}  // namespace thresher
