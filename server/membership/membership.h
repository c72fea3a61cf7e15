// The ranks of one run at one shard: who is connected, who has been heard, and who is gone.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/membership/lobby.h"
#include "server/shard_events.h"

namespace thresher {

// Knows nothing of what is in a round. Does no I/O and reads no clock.
class Membership {
 public:
  // Nobody is connected until admitted.
  Membership(JobId id, const Roster& roster, ShardEvents events);

  uint32_t size() const { return static_cast<uint32_t>(members_.size()); }
  bool HasMember(uint32_t rank, uint64_t incarnation) const {
    return rank < members_.size() && members_[rank].incarnation == incarnation;
  }
  bool Has(const PeerId& peer) const { return ranks_.contains(peer); }
  uint32_t RankOf(const PeerId& peer) const { return ranks_.at(peer); }
  // Its connection, if it has one.
  const std::optional<PeerId>& peer(uint32_t rank) const { return members_[rank].peer; }
  // Whether no connection is left.
  bool Deserted() const { return ranks_.empty(); }

  // Gives the applicant's rank this connection in place of any other, and welcomes it.
  void Admit(const Applicant& applicant);
  // Forgets the rank's connection. It may come back on another.
  void Detach(uint32_t rank);
  // Pings `rank`, and returns whether it is still connected. If not, detaches it.
  bool Probe(uint32_t rank);
  void ProbeAll();

  // Notes a sign of life from a rank that is in `round`, and so has finished those before.
  void Hear(uint32_t rank, uint64_t round, absl::Time now);
  void CountMessage(uint32_t rank) { ++members_[rank].messages; }
  uint64_t messages(uint32_t rank) const { return members_[rank].messages; }
  absl::Time HeardAt(uint32_t rank) const { return members_[rank].heard_at; }
  // Whether a member is connected, and one has been heard of late.
  bool Lively() const { return !Deserted() && silence_ < kLongestHeartbeatGap; }
  // Whether `rank` has neither left nor said that it has finished the rounds before `round`.
  bool IsBehind(uint32_t rank, uint64_t round) const {
    return members_[rank].departure.ok() && members_[rank].finished < round;
  }
  // Declares dead those that have been silent for too long while others were heard. If all are
  // silent, the fault may be this shard's, and it only forgets them.
  void Age(absl::Duration elapsed);

  // Refuses the rank, now and whenever it comes back.
  void Dismiss(uint32_t rank, const absl::Status& reason);
  // Dismisses a rank that has closed or died, and adds it to leavers(): no round that needs it can
  // complete.
  void Leave(uint32_t rank, const absl::Status& reason);
  std::span<const uint32_t> leavers() const { return leavers_; }
  // Why the rank is gone for good, if it is.
  const absl::Status& departure(uint32_t rank) const { return members_[rank].departure; }

 private:
  struct Member {
    uint64_t incarnation = 0;
    std::optional<PeerId> peer;
    uint64_t messages = 1;   // As in Echo.
    uint64_t finished = 0;   // How many rounds it has said that it has finished.
    absl::Duration silence;  // Counted only while other ranks were heard.
    absl::Time heard_at;
    absl::Status departure;
  };

  const JobId id_;
  const absl::Duration silence_limit_;
  const uint64_t roster_id_;
  const ShardEvents events_;
  std::vector<Member> members_;
  absl::flat_hash_map<PeerId, uint32_t> ranks_;
  std::vector<uint32_t> leavers_;
  absl::Duration silence_;  // Since any member was heard.
};

}  // namespace thresher
