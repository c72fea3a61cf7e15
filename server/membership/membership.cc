#include "server/membership/membership.h"

#include <algorithm>

#include "common/faults.h"
#include "common/invariant.h"
#include "common/status.h"

namespace thresher {

Membership::Membership(JobId id, const Roster& roster, ShardEvents events)
    : id_(std::move(id)),
      silence_limit_(SilenceLimit(roster.spec())),
      roster_id_(roster.id),
      events_(events) {
  THRESHER_ASSERT(roster.members.size() == roster.spec().world_size());
  for (const Applicant& applicant : roster.members) {
    THRESHER_ASSERT(applicant.rank == members_.size());
    members_.emplace_back().incarnation = applicant.incarnation;
  }
}

void Membership::Admit(const Applicant& applicant) {
  THRESHER_ASSERT(HasMember(applicant.rank, applicant.incarnation));
  THRESHER_ASSERT(departure(applicant.rank).ok());
  Detach(applicant.rank);
  // A connection stands for one rank.
  if (Has(applicant.peer)) Detach(RankOf(applicant.peer));
  Hear(applicant.rank, applicant.round, applicant.heard_at);
  members_[applicant.rank].peer = applicant.peer;
  ranks_[applicant.peer] = applicant.rank;
  events_.observer->OnResending(id_, applicant.resending);
  Message welcome;
  welcome.header.mutable_welcome()->set_roster_id(roster_id_);
  events_.outbox->Send(applicant.peer, welcome);
}

void Membership::Detach(uint32_t rank) {
  std::optional<PeerId>& peer = members_[rank].peer;
  if (peer) ranks_.erase(*peer);
  peer.reset();
}

bool Membership::Probe(uint32_t rank) {
  if (rank >= size()) return false;
  if (peer(rank) && !events_.outbox->IsConnected(*peer(rank))) Detach(rank);
  return peer(rank).has_value();
}

void Membership::ProbeAll() {
  for (uint32_t rank = 0; rank < size(); ++rank) Probe(rank);
}

void Membership::Hear(uint32_t rank, uint64_t round, absl::Time now) {
  Member& member = members_[rank];
  member.heard_at = now;
  member.finished = std::max(member.finished, round);
  member.silence = silence_ = absl::ZeroDuration();
}

void Membership::Age(absl::Duration elapsed) {
  silence_ += elapsed;
  const auto is_witness = [&](const Member& other) {
    return other.departure.ok() && other.silence < silence_limit_ / 2;
  };
  for (uint32_t rank = 0; rank < size(); ++rank) {
    Member& member = members_[rank];
    if (silence_ > silence_limit_) Detach(rank);
    if (!member.departure.ok() || silence_ > silence_limit_ / 2 + elapsed) continue;
    if ((member.silence += elapsed) <= silence_limit_) continue;
    if (std::ranges::none_of(members_, is_witness)) continue;
    events_.observer->OnWorkerLost(id_, rank);
    const absl::Status loss = absl::AbortedError(absl::StrFormat(
        "rank %d has given no sign of life for %s: it is dead, frozen or cut off; restart every "
        "rank from the last checkpoint",
        rank, absl::FormatDuration(silence_limit_)));
    Leave(rank, BlameRank(loss, Cause::kRankLost, rank));
  }
}

void Membership::Dismiss(uint32_t rank, const absl::Status& reason) {
  THRESHER_ASSERT(!reason.ok());
  if (peer(rank)) events_.Refuse(*peer(rank), reason);
  members_[rank].departure.Update(reason);
  Detach(rank);
}

void Membership::Leave(uint32_t rank, const absl::Status& reason) {
  Dismiss(rank, reason);
  leavers_.push_back(rank);
}

}  // namespace thresher
