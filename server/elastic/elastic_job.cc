#include "server/elastic/elastic_job.h"

#include <algorithm>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"

namespace thresher {
namespace {

// A signal to stop may arrive within one of the worker's calls, which then ends as interrupted.
// That worker has left, and has not failed.
wire::Drop DropFor(const wire::Bye& bye) {
  const bool has_left = bye.error().empty() || FromWire(bye.fault()).cause == Cause::kInterrupted;
  return has_left ? wire::DROP_LEFT : wire::DROP_FAILED;
}

}  // namespace

ElasticJob::ElasticJob(JobId id, const Applicant& first, const Budget& budget, ShardEvents events,
                       std::shared_ptr<JobMemory> memory, absl::Duration uptime,
                       Followers& followers)
    : id_(std::move(id)),
      events_(events),
      spec_(first.spec),
      shard_(first.shard),
      followers_(followers),
      members_(*spec_, *events.outbox),
      memory_(std::move(memory)),
      rounds_(id_, budget.ForAnotherJob(), events, members_, followers) {
  followers.feed().Clear();
  const JobShape shape(id_.name, *spec_);
  events_.observer->OnElasticJobStarted(id_, shape, shard_ == shape.lead_shard());
  if (shard_ == shape.lead_shard())
    coordinator_.emplace(id_, *spec_, *events_.observer, *memory_, uptime);
}

ElasticJob::~ElasticJob() { events_.observer->OnJobEnded(id_); }

absl::Status ElasticJob::Compare(const Applicant& applicant) const {
  if (const std::optional<Difference> difference = FirstDifference(*spec_, *applicant.spec)) {
    return Blame(Precondition("this worker and the job disagree on %s: the job has %s and this "
                              "worker has %s; give every worker the same options and tensors",
                              difference->field, difference->first, difference->second),
                 {Cause::kMismatch});
  }
  return applicant.CheckShard(shard_);
}

void ElasticJob::Admit(Applicant applicant) {
  const uint64_t worker = applicant.incarnation;
  const bool stranger = !members_.Knows(worker);
  members_.Connect(applicant);
  dealer_.NoteDealt(applicant.rows_dealt);
  // A welcome makes the worker send its status at once.
  if (stranger || applicant.roster_id == kNoRoster) Welcome(worker);
  if (applicant.roster_id == kNoRoster) return;
  if (!coordinator_ ||
      (coordinator_->running() && coordinator_->running()->id() == applicant.roster_id)) {
    rounds_.Admit(std::move(applicant));
  }
}

bool ElasticJob::Handle(const PeerId& peer, const Message& message, absl::Time now) {
  const std::optional<uint64_t> known = members_.WorkerOn(peer);
  if (!known) return false;
  const uint64_t worker = *known;
  const wire::Header& header = message.header;
  members_.TakeMessage(worker, now);
  if (header.has_ping()) return true;
  if (header.has_bye()) {
    // The roster ends before its next report, and a job's last numbers are often its final scores.
    LoggedMeans last = rounds_.job() != nullptr ? rounds_.job()->unreported() : LoggedMeans();
    last.AddAll(header.bye().logged());
    UpdateLogged(last.Take(now), memory_->logged);
    Remove(worker, DropFor(header.bye()));
  } else if (header.has_fetch()) {
    PassOn(worker, message);
  } else if (header.has_rows()) {
    // After a restart, the count of dealt rows is right only once all members have been heard.
    if (coordinator_ && coordinator_->has_formed_a_roster()) {
      Send(worker, dealer_.Deal(worker, header.rows()));
      memory_->rows_dealt = dealer_.dealt();
    }
  } else if (header.has_member_status()) {
    if (coordinator_) TakeStatus(worker, header.member_status());
  } else if (header.roster() != kNoRoster) {
    return rounds_.Handle(worker, peer, message, now);
  } else if (header.has_query()) {
    Welcome(worker);  // The first may have been lost.
  }
  Announce();
  return true;
}

void ElasticJob::TakeHeartbeat(const wire::Header& heartbeat, absl::Time now, wire::Echo& echo) {
  members_.TakeHeartbeat(heartbeat, now, echo);
  rounds_.TakeHeartbeat(heartbeat);
}

void ElasticJob::Age(absl::Duration elapsed, absl::Time now) {
  for (const auto& [worker, why] : members_.Age(elapsed)) Remove(worker, why);
  if (Job* job = rounds_.job()) job->Report(now);
  if (!coordinator_) return;
  HearKeeper();
  wire::ShardStatus::Job figures;
  if (const Job* job = rounds_.job()) job->Describe(figures);
  UpdateLogged(figures.logged(), memory_->logged);
  Job::Awaited awaited;
  if (const std::optional<wire::Roster>& roster = coordinator_->running()) {
    awaited = rounds_.AwaitedBy(roster->id(), static_cast<uint32_t>(roster->members_size()));
  }
  coordinator_->Age(elapsed, awaited.round, awaited.ranks);
  Announce();
  events_.observer->OnMembership(id_, coordinator_->Describe());
}

void ElasticJob::Describe(wire::ShardStatus::Job& status) const {
  if (const Job* job = rounds_.job()) job->Describe(status);
  status.set_started(true);
  status.set_num_slices(spec_->num_slices());
  status.set_method(CleanReason(spec_->method()));
  status.set_transferred_bytes(transferred_bytes_);
  if (!coordinator_) return;
  *status.mutable_membership() = coordinator_->Describe();
  *status.mutable_logged() = memory_->logged;
  status.set_finished(memory_->end.has_value());
  status.set_world_size(static_cast<uint32_t>(status.membership().members_size()));
  status.set_step(std::max(status.step(), coordinator_->step()));
}

void ElasticJob::TakeStatus(uint64_t worker, const wire::MemberStatus& status) {
  // Workers that were all cut off for a while do not know which rows a dead one had drawn.
  const bool returns = !coordinator_->has_formed_a_roster() &&
                       status.contact() != wire::MemberStatus::CONTACT_NONE &&
                       status.position().job() != 0 && status.position().job() == memory_->job();
  if (returns) dealer_.NoteDealt(memory_->rows_dealt);
  dealer_.NoteDealt(status.rows_dealt());
  followers_.feed().Confirm(status.position().history());
  coordinator_->TakeStatus(worker, status);
}

void ElasticJob::Remove(uint64_t worker, wire::Drop why) {
  members_.Remove(worker);
  rounds_.Remove(worker);
  dealer_.Forget(worker);
  if (coordinator_) coordinator_->Remove(worker, why);
}

void ElasticJob::Welcome(uint64_t worker) {
  Message welcome;
  welcome.header.mutable_welcome()->set_roster_id(kNoRoster);
  welcome.header.mutable_welcome()->set_has_keeper(events_.archive != nullptr &&
                                                   spec_->has_replication());
  Send(worker, std::move(welcome));
}

void ElasticJob::PassOn(uint64_t sender, const Message& request) {
  const uint64_t size_bytes = followers_.PassOn(sender, request, &members_);
  transferred_bytes_ += size_bytes;
  events_.observer->OnTransferred(id_, size_bytes);
}

void ElasticJob::HearKeeper() {
  if (!coordinator_) return;
  const Followers::Keeper* keeper = followers_.KeeperOf(spec_);
  if (keeper != nullptr) {
    coordinator_->TakeKeeper(keeper->id, keeper->status);
  } else {
    coordinator_->RemoveKeeper();
  }
  Announce();
}

std::optional<FollowedJob> ElasticJob::ForFollowers() const {
  if (!coordinator_) return std::nullopt;
  return FollowedJob{spec_, coordinator_->ForFollowers()};
}

bool ElasticJob::Send(uint64_t worker, Message message) {
  message.header.set_roster(kNoRoster);
  return members_.Send(worker, message);
}

void ElasticJob::Announce() {
  if (!coordinator_) return;
  rounds_.KeepOnly(coordinator_->running() ? coordinator_->running()->id() : 0);
  for (auto& [worker, update] : coordinator_->TakeUpdates()) {
    Message message;
    *message.header.mutable_roster_update() = std::move(update);
    Send(worker, std::move(message));
  }
}

}  // namespace thresher
