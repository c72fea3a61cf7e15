#include "server/job.h"

#include <algorithm>

#include "common/status.h"

namespace thresher {

Job::Job(const JobId& id, const Roster& roster, Budget budget, ShardEvents events)
    : events_(events),
      // Applicant::FromHello has seen that there is a controller.
      context_{JobShape(id.name, roster.spec()), roster.members[0].shard,
               *MakeController(roster.spec()), std::move(budget)},
      status_(id, context_, roster, *events.observer),
      members_(id, roster, events),
      table_(context_, roster) {
  for (const Applicant& applicant : roster.members) members_.Admit(applicant);
}

void Job::Readmit(const Applicant& applicant) {
  absl::Status obstacle = members_.departure(applicant.rank);
  obstacle.Update(applicant.CheckShard(context_.shard));
  if (!obstacle.ok()) return events_.Refuse(applicant.peer, obstacle);
  table_.Rewind(applicant.rank);
  members_.Admit(applicant);
}

void Job::Handle(const PeerId& peer, const Message& message, absl::Time now) {
  const uint32_t rank = members_.RankOf(peer);
  const wire::Header& header = message.header;
  members_.Hear(rank, header.round(), now);
  members_.CountMessage(rank);
  if (header.has_ping()) return;
  if (header.query().closing()) return AnswerClosing(rank, header.round());
  if (header.has_query()) return AnswerQuery(rank, header.round());
  if (header.has_bye()) {
    members_.Detach(rank);
    members_.Leave(rank, DepartureError(rank, header.bye()));
  } else if (const absl::Status error = Contribute(rank, message, now); !error.ok()) {
    for (uint32_t each = 0; each < members_.size(); ++each) members_.Dismiss(each, error);
  }
  DismissStranded();
}

void Job::TakeHeartbeat(const wire::Header& heartbeat, absl::Time now, wire::Echo& echo) {
  if (!members_.HasMember(heartbeat.rank(), heartbeat.heartbeat().incarnation())) return;
  members_.Hear(heartbeat.rank(), heartbeat.round(), now);
  status_.NotePhaseTotals(heartbeat.rank(), heartbeat.heartbeat().phase_totals());
  if (!members_.peer(heartbeat.rank())) return;
  echo.set_stranger(false);
  echo.set_messages(members_.messages(heartbeat.rank()));
}

void Job::Age(absl::Duration elapsed) {
  members_.Age(elapsed);
  DismissStranded();
}

Job::Awaited Job::awaited() const {
  for (const auto& [number, round] : table_.rounds()) {
    if (round.complete()) continue;
    Awaited awaited = {number, {}};
    for (uint32_t rank = 0; rank < members_.size(); ++rank) {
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

void Job::Report(absl::Time now) const {
  const Round* round = table_.FirstOpen();
  if (round == nullptr) return status_.Report({});
  status_.Report({.awaited = AwaitedBy(*round), .waited = now - round->started()});
}

void Job::ProbeAwaited() {
  for (const auto& [number, round] : table_.rounds()) {
    for (uint32_t rank = 0; rank < members_.size(); ++rank) {
      if (round.WaitsFor(rank)) members_.Probe(rank);
    }
  }
}

absl::Status Job::Contribute(uint32_t rank, const Message& message, absl::Time now) {
  using Effect = RoundTable::Effect;
  THRESHER_ASSIGN_OR_RETURN(const Effect effect, table_.Add(rank, message, now));
  if (effect == Effect::kStale) return absl::OkStatus();
  status_.NoteReceived(message);
  if (effect == Effect::kOwnReplies) {
    SendReplies(rank);
    if (const uint32_t to = message.header.relay().to(); to < members_.size()) SendReplies(to);
    return absl::OkStatus();
  }
  // Before the replies, so that a worker that has its result also finds it in the metrics.
  if (const uint64_t number = message.header.round(); effect == Effect::kCompleted) {
    status_.NoteRound(number, table_.rounds().at(number).summary());
  }
  for (uint32_t each = 0; each < members_.size(); ++each) SendReplies(each);
  return absl::OkStatus();
}

void Job::SendReplies(uint32_t rank) {
  while (const std::optional<PeerId>& peer = members_.peer(rank)) {
    const std::optional<Message> reply = table_.NextReply(rank);
    if (!reply) return;
    status_.NoteSent(*reply);
    if (!events_.outbox->Send(*peer, *reply)) members_.Detach(rank);
  }
}

// Only those in a round that can no longer complete: a slower rank may still finish the one before.
void Job::DismissStranded() {
  for (const auto& [number, round] : table_.rounds()) {
    const std::span<const uint32_t> leavers = members_.leavers();
    const auto missing =
        std::ranges::find_if(leavers, [&open = round](uint32_t r) { return open.Needs(r); });
    if (missing == leavers.end()) continue;
    const absl::Status reason = members_.departure(*missing);
    for (uint32_t rank = 0; rank < members_.size(); ++rank) {
      if (table_.RoundOf(rank) != number || !members_.departure(rank).ok()) continue;
      // After a restart, the round before may still need this rank.
      members_.Leave(rank, reason);
    }
  }
}

wire::Waiting Job::AwaitedBy(const Round& round) const {
  wire::Waiting waiting;
  for (uint32_t rank = 0; rank < members_.size(); ++rank) {
    if (!round.WaitsFor(rank)) continue;
    members_.peer(rank) ? waiting.add_late(rank) : waiting.add_disconnected(rank);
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
  events_.outbox->Send(*members_.peer(rank), reply);
}

void Job::AnswerClosing(uint32_t rank, uint64_t number) {
  Message reply;
  reply.header.set_round(number);
  wire::Waiting& waiting = *reply.header.mutable_waiting();
  for (uint32_t other = 0; other < members_.size(); ++other) {
    if (members_.IsBehind(other, number)) waiting.add_late(other);
  }
  Abridge(waiting);
  waiting.set_all_finished(waiting.late().empty());
  // All hear it once, since this shard may be gone by the time that they close.
  const bool news = waiting.all_finished() && std::exchange(all_finished_, number) != number;
  for (uint32_t other = 0; other < members_.size(); ++other) {
    const std::optional<PeerId>& peer = members_.peer(other);
    if (peer && (news || other == rank)) events_.outbox->Send(*peer, reply);
  }
}

}  // namespace thresher
