#include "worker/elastic/roster_client.h"

#include <algorithm>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/job/plan.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr absl::Duration kStatusInterval = absl::Milliseconds(250);
// The lead shard says at once when a roster ends, so these only make up for a lost connection.
constexpr absl::Duration kStatusIntervalInRoster = absl::Seconds(1);
// Members of one roster differ by a round. A worker that is much further behind would hold the job
// up while it took the steps between.
constexpr uint64_t kNearRounds = 2;

// Records are kept so that a short absence costs no transfer, and for longer while one is under
// way.
uint64_t KeptBytes(uint64_t num_values, bool in_demand) {
  return in_demand ? std::max(uint64_t{64} << 20, 8 * num_values)
                   : std::max(uint64_t{1} << 20, num_values / 2);
}

const char* Describe(wire::Drop why) {
  switch (why) {
    case wire::DROP_LATE: return "it has held the others up for too long";
    case wire::DROP_CUT_OFF: return "it could not reach every shard";
    default: return "the job has not heard from it in time";
  }
}

}  // namespace

absl::Status JobHasFinished(uint64_t step) {
  return Blame(
      Precondition("the job has finished at step %d, without this worker; its workers have "
                   "the final weights, as has its keeper if there is one. To train again, give the "
                   "job another name, or run "
                   "`thresher forget` with this one",
                   step),
      {Cause::kJobFinished});
}

RosterClient::RosterClient(const Config& config, uint64_t worker, ResultLog& result_log,
                           std::vector<Outgoing>& outbox, Log log)
    : config_(config),
      worker_(worker),
      log_(std::move(log)),
      session_(config, worker, outbox, {.roster = kNoRoster}),
      result_log_(result_log) {
  status_.set_founders(config.founders);
  status_.set_precedence(config.precedence);
}

absl::StatusOr<bool> RosterClient::Handle(uint32_t shard, const Message& message, absl::Time now) {
  const wire::Header& header = message.header;
  if (header.has_roster_update()) {
    THRESHER_RETURN_IF_ERROR(TakeUpdate(header.roster_update()));
    return header.roster_update().fetching();
  }
  if (header.has_fetch()) return fetcher_.TakeAnswer(message, now);
  THRESHER_RETURN_IF_ERROR(session_.Handle(shard, message, now).status());
  if (header.has_welcome() || header.has_rejoin()) fetcher_.Resend(shard);
  if (header.has_welcome() && shard == config_.shape.lead_shard()) {
    introduced_ = false;
    Amend();
  }
  return false;
}

void RosterClient::Tick(absl::Time now) {
  // A process that has been frozen for this long has been dropped, even if nobody has told it.
  if (now - std::exchange(ticked_, now) > SilenceLimit(config_.spec)) NoteLapse();
  Mend();
  fetcher_.Tick({update_.donors().data(), static_cast<size_t>(update_.donors_size())},
                update_.keeper(), now);
  if (const bool cut_off = FirstShardDown().has_value(); cut_off != status_.cut_off()) {
    Amend().set_cut_off(cut_off);
  }
  status_.set_expects_keeper(session_.has_keeper());
  if (now >= next_query_) {
    next_query_ = now + kStatusInterval;
    for (uint32_t shard = 0; shard < config_.shape.num_shards(); ++shard) {
      if (!session_.welcomed(shard)) session_.Query(shard);
    }
  }
  if (now < next_status_) return;
  const bool in_roster = is(wire::MemberStatus::STATE_IN_ROSTER);
  next_status_ = now + (in_roster ? kStatusIntervalInRoster : kStatusInterval);
  status_.set_serial(status_.serial() + 1);
  status_.set_rows_dealt(session_.rows_dealt());
  *status_.mutable_position() = ToWire(result_log_.head());
  Message message;
  wire::MemberStatus& sent = *message.header.mutable_member_status() = status_;
  if (!std::exchange(introduced_, true) || !in_roster || status_.final_weights() != 0) {
    for (const wire::Roster::Member& member : roster_.members())
      sent.add_last_members(member.worker());
  }
  session_.Post(config_.shape.lead_shard(), std::move(message));
}

void RosterClient::StandBy() { SetState(wire::MemberStatus::STATE_STANDING_BY); }

void RosterClient::AskToJoin(Terms terms) {
  terms_ = terms;
  status_.set_floats(terms == Terms::kAnywhere);
  SetState(wire::MemberStatus::STATE_READY);
}

bool RosterClient::IsNearHead() const {
  const Position& own = result_log_.head();
  const Position head = FromWire(update_.head());
  if (own == head || head.IsBehind(own)) return true;
  return update_.running() == 0 && dead_end_ != own && head.round > own.round &&
         head.round - own.round <= kNearRounds;
}

bool RosterClient::IsForeign(const wire::Position& position) const {
  const uint64_t own = result_log_.committed().job;
  return own != 0 && position.job() != own;
}

bool RosterClient::IsOvertaken() const {
  const Position head = FromWire(update_.head());
  return informed_ && head != result_log_.head() && !head.IsBehind(result_log_.head());
}

wire::MemberStatus& RosterClient::Amend() {
  next_status_ = absl::InfinitePast();
  return status_;
}

void RosterClient::Commit(double threshold, bool in_demand) {
  result_log_.Commit(KeptBytes(config_.shape.num_values(), in_demand));
  session_.SetRound(result_log_.committed().round);
  status_.set_threshold(threshold);
}

void RosterClient::Reposition(const Position& position) {
  result_log_.Reset(position);
  session_.SetRound(position.round);
  StandBy();
}

void RosterClient::MovePastSync() {
  const Position before = result_log_.committed();
  result_log_.Reset(before.After(/*roster=*/0, before.job, /*skipped=*/false, before.trained));
  session_.SetRound(result_log_.committed().round);
  Amend();
}

Session::Delay RosterClient::Explain() const {
  if (const std::optional<uint32_t> shard = FirstShardDown()) {
    return session_.Explain(*shard, absl::InfiniteFuture());
  }
  if (!informed_) return session_.Explain(config_.shape.lead_shard(), absl::InfinitePast());
  if (FromWire(update_.head()) != result_log_.head() && !status_.floats()) {
    return {{Cause::kRankLate},
            absl::StrFormat("it needs the state of step %d from the others, of whom %d are there",
                            update_.training_step(), update_.donors_size())};
  }
  if (update_.running() != 0) return {{Cause::kRankLate}, "the job's members are finishing"};
  return {{Cause::kRankAbsent}, "the job is waiting for " + CleanReason(update_.waiting())};
}

void RosterClient::SetState(wire::MemberStatus::State state) {
  Amend().set_state(state);
  feed_.reset();
  stranded_ = false;
  if (state == wire::MemberStatus::STATE_IN_ROSTER) return;
  status_.set_epoch(status_.epoch() + 1);
  taken_.clear();
  informed_ = false;
}

absl::Status RosterClient::TakeUpdate(const wire::RosterUpdate& update) {
  if (update.epoch() != status_.epoch()) return absl::OkStatus();
  THRESHER_RETURN_IF_ERROR(ExplainRejection(update));
  job_has_ended_ |= update.ended();
  if (update.dropped() != wire::DROP_NONE) {
    CastOut(update.dropped());
  } else if (!is(wire::MemberStatus::STATE_IN_ROSTER)) {
    update_ = update;
    informed_ = true;
    furthest_step_ = std::max(furthest_step_, update.head().step());
    if (is(wire::MemberStatus::STATE_READY) && update.has_roster())
      return JoinRoster(update.roster());
  } else if (update.running() != 0 && update.running() != roster_.id()) {
    // Its roster may have been replaced before the lead shard heard that it had joined.
    if (update.has_roster()) return JoinRoster(update.roster());
    CastOut(wire::DROP_SILENT);
  } else if (update.running() == 0) {
    status_.merging() ? StandBy() : AskToJoin(Terms::kNear);
  }
  return absl::OkStatus();
}

absl::Status RosterClient::JoinRoster(const wire::Roster& roster) {
  const auto own = std::ranges::find(roster.members(), worker_, &wire::Roster::Member::worker);
  if (own == roster.members().end() || roster.members_size() > int{kMaxElasticWorkers} ||
      roster.id() <= kNoRoster) {
    return Invalid("it has sent a roster that makes no sense");
  }
  THRESHER_RETURN_IF_ERROR(Validate(Assignment{roster.threshold(), {}}, 0));
  // The same statuses give the same id again, and replies from the first time may be under way.
  if (std::ranges::count(taken_, roster.id()) > 0) {
    AskToJoin(terms_);
    return absl::OkStatus();
  }
  const Position position = FromWire(roster.position());
  if (position != result_log_.head()) {
    if (terms_ != Terms::kAnywhere || position.IsBehind(result_log_.head())) {
      AskToJoin(terms_);
      return absl::OkStatus();
    }
    result_log_.Reset(position);
    session_.SetRound(position.round);
  }
  WarnIfForsaken(roster);
  roster_ = roster;
  taken_.push_back(roster.id());
  terms_ = Terms::kNear;
  rank_ = static_cast<uint32_t>(own - roster.members().begin());
  status_.set_founded(true);
  status_.set_contact(wire::MemberStatus::CONTACT_CURRENT);
  status_.set_floats(false);
  status_.set_roster(roster.id());
  status_.set_generation(roster.generation());
  status_.set_job_of_roster(roster.job());
  status_.set_member(own->number() + 1);
  SetState(wire::MemberStatus::STATE_IN_ROSTER);
  return absl::OkStatus();
}

void RosterClient::CastOut(wire::Drop why) {
  if (!is(wire::MemberStatus::STATE_STANDING_BY) && !status_.merging()) {
    log_.Warn(absl::StrFormat("job %s, step %d: this worker was dropped, since %s; it will rejoin",
                              Quote(config_.job), step(), Describe(why)));
  }
  cast_out_ = true;
  NoteLapse();
  StandBy();
}

void RosterClient::WarnIfForsaken(const wire::Roster& roster) {
  const bool alone = std::exchange(cast_out_, false) && roster.members_size() == 1 && workers() > 1;
  if (std::exchange(furthest_step_, 0) <= roster.position().step() + 1 && !alone) return;
  log_.Warn(absl::StrFormat(
      "job %s: the members that were ahead have died, so this worker goes on from step "
      "%d without what they have trained since",
      Quote(config_.job), step()));
}

void RosterClient::NoteLapse() {
  if (status_.contact() == wire::MemberStatus::CONTACT_CURRENT) {
    Amend().set_contact(wire::MemberStatus::CONTACT_LAPSED);
  }
}

uint64_t RosterClient::step() const {
  return config_.spec.has_replication() ? status_.training_step() : result_log_.committed().step;
}

absl::Status RosterClient::ExplainRejection(const wire::RosterUpdate& update) const {
  switch (update.rejection()) {
    case wire::RosterUpdate::REJECTION_NONE: return absl::OkStatus();
    case wire::RosterUpdate::REJECTION_FINISHED: return JobHasFinished(update.training_step());
    case wire::RosterUpdate::REJECTION_KEPT:
      return Blame(Precondition("%s", CleanReason(update.waiting())), {Cause::kMismatch});
    case wire::RosterUpdate::REJECTION_MAYBE_FINISHED:
      return Blame(
          Precondition("the other workers have gone while this one was away, and the shard "
                       "was restarted, so the job may have finished; if it has not, "
                       "resume it from its last checkpoint"),
          {Cause::kJobFinished});
    default:
      return Blame(
          Precondition("this worker's weights are from step %d of another run than the job "
                       "that has this name now, at step %d; stop that job's workers, or "
                       "give this run a name of its own. If a keeper holds that job, `thresher "
                       "forget --unfinished` frees the name",
                       step(), update.training_step()),
          {Cause::kMismatch});
  }
}

void RosterClient::Mend() {
  if (!is(wire::MemberStatus::STATE_READY) || !informed_ || terms_ == Terms::kAnywhere) return;
  if (feed_) {
    for (Record& record : feed_->Advance(fetcher_, config_.shape, {})) {
      result_log_.Append(std::move(record));
      Amend();
    }
    if (feed_->failed()) dead_end_ = result_log_.head();
  }
  const Position& own = result_log_.head();
  const Position head = FromWire(update_.head());
  const bool lacking = own != head && !head.IsBehind(own);
  const bool near = head.round - own.round <= kNearRounds || terms_ == Terms::kCaughtUp;
  stranded_ = lacking && (head.round <= own.round || !near || dead_end_ == own);
  if (!lacking || stranded_) {
    feed_.reset();
  } else if (!feed_) {
    feed_.emplace(own).Advance(fetcher_, config_.shape, {});
  }
}

std::optional<uint32_t> RosterClient::FirstShardDown() const {
  for (uint32_t shard = 0; shard < config_.shape.num_shards(); ++shard) {
    if (!session_.IsUp(shard)) return shard;
  }
  return std::nullopt;
}

}  // namespace thresher
