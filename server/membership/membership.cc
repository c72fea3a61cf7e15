#include "server/membership/membership.h"

#include <algorithm>

namespace thresher {

Membership::Membership(const wire::JobSpec& spec, Outbox& outbox)
    : silence_limit_(SilenceLimit(spec)), outbox_(outbox) {}

std::optional<uint64_t> Membership::WorkerOn(const PeerId& peer) const {
  const auto found = by_peer_.find(peer);
  return found != by_peer_.end() ? std::optional(found->second) : std::nullopt;
}

void Membership::Connect(const Applicant& applicant) {
  // A connection stands for one worker.
  if (const std::optional<uint64_t> other = WorkerOn(applicant.peer)) Detach(members_.at(*other));
  Member& member = members_[applicant.incarnation];
  Detach(member);
  member.peer = applicant.peer;
  by_peer_[applicant.peer] = applicant.incarnation;
  member.round = applicant.round;
  Hear(member, applicant.heard_at);
}

void Membership::Remove(uint64_t worker) {
  const auto found = members_.find(worker);
  if (found == members_.end()) return;
  Detach(found->second);
  members_.erase(found);
}

bool Membership::Send(uint64_t worker, const Message& message) {
  const auto found = members_.find(worker);
  if (found == members_.end() || !found->second.peer) return false;
  if (!outbox_.Send(*found->second.peer, message)) Detach(found->second);
  return found->second.peer.has_value();
}

bool Membership::Probe(uint64_t worker) {
  Message ping;
  ping.header.mutable_ping();
  return Send(worker, ping);
}

void Membership::ProbeAll() {
  for (const auto& [worker, member] : members_) Probe(worker);
}

void Membership::RefuseAll(const absl::Status& reason, const ShardEvents& events) const {
  for (const auto& [worker, member] : members_) {
    if (member.peer) events.Refuse(*member.peer, reason);
  }
}

void Membership::TakeMessage(uint64_t worker, absl::Time now) {
  Member& member = members_.at(worker);
  ++member.messages;
  Hear(member, now);
}

void Membership::TakeHeartbeat(const wire::Header& heartbeat, absl::Time now, wire::Echo& echo) {
  const auto found = members_.find(heartbeat.heartbeat().incarnation());
  if (found == members_.end()) return;
  Member& member = found->second;
  member.round = heartbeat.round();
  Hear(member, now);
  if (!member.peer) return;
  echo.set_stranger(false);
  echo.set_messages(member.messages);
}

Drops Membership::Age(absl::Duration elapsed) {
  const absl::Duration heartbeat_interval = absl::Milliseconds(std::max<size_t>(250, size()));
  const bool witnessed = silence_ <= silence_limit_ / 2;
  silence_ += elapsed;
  Drops lost;
  for (auto& [worker, member] : members_) {
    // A ping shows whether one that has missed a heartbeat is still connected.
    if (member.unheard + elapsed > heartbeat_interval && member.unheard > absl::ZeroDuration())
      Probe(worker);
    member.unheard += elapsed;
    if (witnessed) member.silence += elapsed;
    if (member.silence > silence_limit_) {
      lost.emplace_back(worker, wire::DROP_SILENT);
    } else if (!member.peer && member.unheard > 2 * heartbeat_interval) {
      // One that is only reconnecting still sends heartbeats.
      lost.emplace_back(worker, wire::DROP_DISCONNECTED);
    }
  }
  return lost;
}

bool Membership::HasLiveWorker(uint64_t round, absl::Time now) {
  return std::ranges::any_of(members_, [&](const auto& entry) {
    const auto& [worker, member] = entry;
    return member.round >= round && now - member.heard_at <= kLongestHeartbeatGap && Probe(worker);
  });
}

void Membership::Hear(Member& member, absl::Time now) {
  member.heard_at = now;
  member.unheard = member.silence = silence_ = absl::ZeroDuration();
}

void Membership::Detach(Member& member) {
  if (member.peer) by_peer_.erase(*member.peer);
  member.peer.reset();
}

}  // namespace thresher
