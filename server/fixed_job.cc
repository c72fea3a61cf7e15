#include "server/fixed_job.h"

#include "common/faults.h"
#include "common/status.h"

namespace thresher {

FixedJob::FixedJob(const JobId& id, const Roster& roster, Budget budget, ShardEvents events,
                   Followers& followers)
    : id_(id),
      silence_limit_(SilenceLimit(roster.spec())),
      events_(events),
      spec_(roster.members[0].spec),
      followers_(followers),
      members_(roster.spec(), *events.outbox),
      rounds_(id, roster, std::move(budget), events, members_, followers) {
  followers.feed().Clear();
  for (const Applicant& applicant : roster.members) {
    members_.Connect(applicant);
    dealer_.NoteDealt(applicant.rows_dealt);
  }
  for (const Applicant& applicant : roster.members) rounds_.Admit(applicant);
}

void FixedJob::Readmit(const Applicant& applicant) {
  if (const absl::Status obstacle = rounds_.CheckReturn(applicant); !obstacle.ok()) {
    return events_.Refuse(applicant.peer, obstacle);
  }
  members_.Connect(applicant);
  rounds_.Admit(applicant);
}

bool FixedJob::Handle(const PeerId& peer, const Message& message, absl::Time now) {
  const std::optional<uint64_t> worker = members_.WorkerOn(peer);
  if (!worker) return false;
  members_.TakeMessage(*worker, now);
  if (message.header.has_bye()) {
    const uint32_t rank = rounds_.RankOf(*worker);
    members_.Remove(*worker);
    const bool failed = !message.header.bye().error().empty();
    events_.observer->OnRankGone(id_, rank, failed ? wire::DROP_FAILED : wire::DROP_LEFT);
    rounds_.Lose(rank, DepartureError(rank, message.header.bye()));
  } else if (message.header.has_rows()) {
    members_.Send(*worker, dealer_.Deal(*worker, message.header.rows()));
  } else if (message.header.has_fetch()) {
    followers_.PassOn(*worker, message, &members_);
  } else if (!message.header.has_ping()) {
    rounds_.Handle(peer, message, now);
  }
  return true;
}

void FixedJob::TakeHeartbeat(const wire::Header& heartbeat, absl::Time now, wire::Echo& echo) {
  members_.TakeHeartbeat(heartbeat, now, echo);
  rounds_.TakeHeartbeat(heartbeat);
}

std::optional<FollowedJob> FixedJob::ForFollowers() const {
  if (!rounds_.leads()) return std::nullopt;
  FollowedJob job = {spec_, {}};
  job.update.set_running(true);
  job.update.set_job(rounds_.roster_id());
  for (uint32_t rank = 0; rank < rounds_.size() && job.update.donors_size() < kMaxListedRanks;
       ++rank) {
    if (members_.Knows(rounds_.WorkerAt(rank))) job.update.add_donors(rounds_.WorkerAt(rank));
  }
  return job;
}

// A worker that has only lost its connection gets the whole silence limit to come back.
void FixedJob::Age(absl::Duration elapsed) {
  for (const auto& [worker, why] : members_.Age(elapsed)) {
    if (why != wire::DROP_SILENT || !members_.Knows(worker)) continue;
    const uint32_t rank = rounds_.RankOf(worker);
    events_.observer->OnWorkerLost(id_, rank);
    events_.observer->OnRankGone(id_, rank, why);
    const absl::Status loss = absl::AbortedError(absl::StrFormat(
        "rank %d has given no sign of life for %s: it is dead, frozen or cut off; restart every "
        "rank from the last checkpoint",
        rank, absl::FormatDuration(silence_limit_)));
    rounds_.Lose(rank, BlameRank(loss, Cause::kRankLost, rank));
  }
}

}  // namespace thresher
