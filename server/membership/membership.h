// The workers of one job at one shard: who is connected, who has been heard, and who is lost.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/membership/applicant.h"
#include "server/shard_events.h"

namespace thresher {

// A process that has been silent for longer may be dead though its connection is open, as when its
// host has lost power or a forked child holds its sockets. It no longer keeps others from its
// place.
inline constexpr absl::Duration kLongestHeartbeatGap = absl::Seconds(2);

using Drops = std::vector<std::pair<uint64_t, wire::Drop>>;

// A worker is known by its incarnation. What a loss means is the owner's policy: a FixedJob fails,
// and an ElasticJob goes on with another roster. Does no I/O and reads no clock.
class Membership {
 public:
  // `outbox` outlives this.
  Membership(const wire::JobSpec& spec, Outbox& outbox);

  size_t size() const { return members_.size(); }
  bool Knows(uint64_t worker) const { return members_.contains(worker); }
  std::optional<uint64_t> WorkerOn(const PeerId& peer) const;

  // Adds the worker if it is new, and gives it this connection in place of any other.
  void Connect(const Applicant& applicant);
  void Remove(uint64_t worker);
  // Each returns whether the worker is still connected. If not, it may come back on a new
  // connection.
  bool Send(uint64_t worker, const Message& message);
  bool Probe(uint64_t worker);
  void ProbeAll();
  void RefuseAll(const absl::Status& reason, const ShardEvents& events) const;

  void TakeMessage(uint64_t worker, absl::Time now);
  // Fills in `echo` if the worker is connected.
  void TakeHeartbeat(const wire::Header& heartbeat, absl::Time now, wire::Echo& echo);
  // Returns those who have been silent for too long while others were heard, and those who have
  // lost their connection and have stopped their heartbeats. They stay until they are removed.
  Drops Age(absl::Duration elapsed);

  absl::Time HeardAt(uint64_t worker) const { return members_.at(worker).heard_at; }
  // Whether a worker is connected, has been heard of late, and has had at least that many rounds.
  bool HasLiveWorker(uint64_t round, absl::Time now);
  // Whether a worker is connected, and one has been heard of late.
  bool Lively() const { return !Deserted() && silence_ < kLongestHeartbeatGap; }
  // If all are gone or silent, the fault may be this shard's. Those who return make the job anew.
  bool Deserted() const { return by_peer_.empty() || silence_ > silence_limit_; }

 private:
  struct Member {
    std::optional<PeerId> peer;
    uint64_t round = 0;
    uint64_t messages = 1;  // As in Echo.
    absl::Time heard_at;
    absl::Duration unheard;  // Counted only while this shard ran.
    absl::Duration silence;  // Of that, the time in which others were heard.
  };

  void Hear(Member& member, absl::Time now);
  void Detach(Member& member);

  const absl::Duration silence_limit_;
  Outbox& outbox_;
  std::map<uint64_t, Member> members_;
  absl::flat_hash_map<PeerId, uint64_t> by_peer_;
  absl::Duration silence_;  // Since any worker was heard.
};

}  // namespace thresher
