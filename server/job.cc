#include "server/job.h"

#include <algorithm>

#include "common/invariant.h"
#include "common/job/position.h"
#include "common/status.h"

namespace thresher {

Job::Job(const JobId& id, const Roster& roster, Budget budget, ShardEvents events,
         Membership& members, Followers& followers)
    : events_(events),
      roster_id_(roster.id),
      roster_tag_(roster.spec().has_elasticity() ? RosterTag(roster.id) : 0),
      // Applicant::FromHello has seen that there is a controller.
      context_{JobShape(id.name, roster.spec()), roster.members[0].shard,
               *MakeController(roster.spec()), std::move(budget)},
      status_(id, context_, roster, *events.observer),
      members_(members),
      table_(context_, roster),
      tap_(context_, roster.id, followers) {
  for (const Applicant& member : roster.members) {
    THRESHER_ASSERT(member.rank == size());
    rank_of_[member.incarnation] = member.rank;
    ranks_.emplace_back().worker = member.incarnation;
  }
}

absl::Status Job::CheckReturn(const Applicant& applicant) const {
  THRESHER_RETURN_IF_ERROR(ranks_[applicant.rank].departure);
  return applicant.CheckShard(context_.shard);
}

void Job::Admit(const Applicant& applicant) {
  Rank& rank = ranks_[applicant.rank];
  if (std::exchange(rank.admitted_on, applicant.peer)) table_.Rewind(applicant.rank);
  rank.finished = std::max(rank.finished, applicant.round);
  status_.NoteResending(applicant.resending);
  Message welcome;
  welcome.header.mutable_welcome()->set_roster_id(roster_id_);
  Send(applicant.rank, std::move(welcome));
}

bool Job::Handle(const PeerId& peer, const Message& message, absl::Time now) {
  const wire::Header& header = message.header;
  const std::optional<uint64_t> worker = members_.WorkerOn(peer);
  if (!worker || !Has(*worker) || header.roster() != roster_tag_) return false;
  const uint32_t rank = RankOf(*worker);
  if (!IsConnected(rank)) return false;
  ranks_[rank].finished = std::max(ranks_[rank].finished, header.round());
  if (header.has_query()) {
    header.query().closing() ? AnswerClosing(rank, header.round())
                             : AnswerQuery(rank, header.round());
    return true;
  }
  if (const absl::Status error = Contribute(rank, message, now); !error.ok()) {
    for (uint32_t each = 0; each < size(); ++each) Dismiss(each, error);
  }
  DismissStranded();
  return true;
}

void Job::TakeHeartbeat(const wire::Header& heartbeat) {
  if (!Has(heartbeat.heartbeat().incarnation())) return;
  const uint32_t rank = RankOf(heartbeat.heartbeat().incarnation());
  ranks_[rank].finished = std::max(ranks_[rank].finished, heartbeat.round());
  tap_.NoteFinished(heartbeat.round());
  status_.NotePhaseTotals(rank, heartbeat.heartbeat().phase_totals());
  status_.NoteLogged(heartbeat.heartbeat());
}

void Job::Lose(uint32_t rank, const absl::Status& reason) {
  Dismiss(rank, reason);
  lost_.push_back(rank);
  DismissStranded();
}

Job::Awaited Job::awaited() const {
  for (const auto& [number, round] : table_.rounds()) {
    if (round.complete()) continue;
    Awaited awaited = {number, {}};
    for (uint32_t rank = 0; rank < size(); ++rank) {
      if (round.WaitsFor(rank)) awaited.ranks.push_back(rank);
    }
    return awaited;
  }
  return {};
}

void Job::Describe(wire::ShardStatus::Job& status) const {
  status_.Describe(status);
  if (const Round* round = table_.FirstOpen()) *status.mutable_waiting() = AwaitedBy(*round);
}

void Job::Report(absl::Time now) {
  const Round* round = table_.FirstOpen();
  if (round == nullptr) return status_.Report({}, now);
  status_.Report({.awaited = AwaitedBy(*round), .waited = now - round->started()}, now);
}

absl::Time Job::Probe(uint32_t rank) {
  const bool connected = rank < size() && members_.Probe(ranks_[rank].worker);
  return connected ? members_.HeardAt(ranks_[rank].worker) : absl::InfinitePast();
}

void Job::ProbeAwaited() {
  for (const auto& [number, round] : table_.rounds()) {
    for (uint32_t rank = 0; rank < size(); ++rank) {
      if (round.WaitsFor(rank)) Probe(rank);
    }
  }
}

bool Job::IsConnected(uint32_t rank) const {
  const Rank& own = ranks_[rank];
  return own.admitted_on && members_.WorkerOn(*own.admitted_on) == own.worker;
}

void Job::Send(uint32_t rank, Message message) {
  message.header.set_roster(roster_tag_);
  if (IsConnected(rank)) members_.Send(ranks_[rank].worker, message);
}

absl::Status Job::Contribute(uint32_t rank, const Message& message, absl::Time now) {
  using Effect = RoundTable::Effect;
  tap_.NoteMessage(message.header);
  THRESHER_ASSIGN_OR_RETURN(const Effect effect, table_.Add(rank, message, now));
  if (effect == Effect::kStale) return absl::OkStatus();
  status_.NoteReceived(message);
  if (effect == Effect::kOwnReplies) {
    SendReplies(rank);
    if (const uint32_t to = message.header.relay().to(); to < size()) SendReplies(to);
    return absl::OkStatus();
  }
  // Before the replies, so that a worker that has its result also finds it in the metrics.
  if (const uint64_t number = message.header.round(); effect == Effect::kCompleted) {
    status_.NoteRound(number, table_.rounds().at(number).summary());
    tap_.NoteCompleted(number, table_.rounds().at(number));
  }
  for (uint32_t each = 0; each < size(); ++each) SendReplies(each);
  return absl::OkStatus();
}

void Job::SendReplies(uint32_t rank) {
  while (IsConnected(rank)) {
    std::optional<Message> reply = table_.NextReply(rank);
    if (!reply) return;
    status_.NoteSent(*reply);
    Send(rank, *std::move(reply));
  }
}

void Job::Dismiss(uint32_t rank, const absl::Status& reason) {
  Rank& own = ranks_[rank];
  if (IsConnected(rank)) events_.Refuse(own.admitted_on.value_or(""), reason);
  own.departure.Update(reason);
  own.admitted_on.reset();
  // An elastic job learns of it from the worker's Bye, or from its silence.
  if (roster_tag_ == 0) members_.Remove(own.worker);
}

// Only those in a round that can no longer complete: a slower rank may still finish the one before.
// The latest round comes first, since an earlier one may need the ranks that are refused in it.
void Job::DismissStranded() {
  // NOLINTNEXTLINE(modernize-loop-convert): clang 14 cannot compile libstdc++'s views.
  for (auto entry = table_.rounds().rbegin(); entry != table_.rounds().rend(); ++entry) {
    const auto& [number, round] = *entry;
    const auto missing =
        std::ranges::find_if(lost_, [&open = round](uint32_t r) { return open.Needs(r); });
    if (missing == lost_.end()) continue;
    const absl::Status reason = ranks_[*missing].departure;
    for (uint32_t rank = 0; rank < size(); ++rank) {
      if (table_.RoundOf(rank) != number || !ranks_[rank].departure.ok()) continue;
      Dismiss(rank, reason);
      lost_.push_back(rank);
    }
  }
}

wire::Waiting Job::AwaitedBy(const Round& round) const {
  wire::Waiting waiting;
  for (uint32_t rank = 0; rank < size(); ++rank) {
    if (!round.WaitsFor(rank)) continue;
    IsConnected(rank) ? waiting.add_late(rank) : waiting.add_disconnected(rank);
  }
  Abridge(waiting);
  return waiting;
}

void Job::AnswerQuery(uint32_t rank, uint64_t number) {
  Message reply;
  reply.header.set_round(number);
  wire::Waiting& waiting = *reply.header.mutable_waiting();
  if (const Round* round = table_.Find(number)) {
    if (round->complete()) events_.observer->OnResultAwaited();
    waiting = AwaitedBy(*round);
  }
  Send(rank, std::move(reply));
}

void Job::AnswerClosing(uint32_t rank, uint64_t number) {
  Message reply;
  reply.header.set_round(number);
  wire::Waiting& waiting = *reply.header.mutable_waiting();
  for (uint32_t other = 0; other < size(); ++other) {
    if (ranks_[other].departure.ok() && ranks_[other].finished < number) waiting.add_late(other);
  }
  Abridge(waiting);
  waiting.set_all_finished(waiting.late().empty());
  // All hear it once, since this shard may be gone by the time that they close.
  const bool news = waiting.all_finished() && std::exchange(all_finished_, number) != number;
  for (uint32_t other = 0; other < size(); ++other) {
    if (news || other == rank) Send(other, reply);
  }
}

}  // namespace thresher
