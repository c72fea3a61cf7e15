// Those who follow one job at one shard, and the fetches between them and its workers.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "server/follow/result_feed.h"
#include "server/membership/membership.h"

namespace thresher {

// What followers get to know of a job that has workers.
struct FollowedJob {
  std::shared_ptr<const wire::JobSpec> spec;
  wire::FollowUpdate update;  // With `head`, `donors`, `running`, `job` and `final_weights`.
};

// A follower is in no roster, and nobody waits for it. It may come before the job's workers, and
// stay after them. Does no I/O and reads no clock.
class Followers {
 public:
  struct Keeper {
    uint64_t id = 0;
    wire::KeeperStatus status;
  };

  // `outbox` outlives this. The results and the fetches each get a share of `budget`.
  Followers(const Budget& budget, Outbox& outbox);

  bool empty() const { return followers_.empty(); }
  size_t CountOthersThanKeeper() const { return followers_.size() - (keeper_ ? 1 : 0); }
  bool Knows(uint64_t follower, const PeerId& peer) const;
  // Null unless it has spoken with that spec in mind.
  const Keeper* KeeperOf(const std::shared_ptr<const wire::JobSpec>& spec);
  ResultFeed& feed() { return feed_; }

  absl::Status TakeFollow(const PeerId& peer, const Message& follow);
  // For one that TakeFollow has accepted. Only the lead shard has a `job`.
  void Answer(const wire::Header& follow, const std::optional<FollowedJob>& job);
  void Remove(uint64_t follower);
  void RemoveKeeper();
  void Age(absl::Duration elapsed);

  // Takes a Fetch to a follower, to one of `workers` if there are any, or to the shard itself.
  // Returns how many bytes it has passed on.
  uint64_t PassOn(uint64_t sender, const Message& request, Membership* workers);

 private:
  struct Follower {
    PeerId peer;
    std::optional<uint64_t> round;  // From which it needs results.
    absl::Duration silence;
  };
  struct Spec {
    static Spec Of(Payload bytes);

    uint64_t hash = 0;
    Payload bytes;
  };

  const Spec& SpecOf(const std::shared_ptr<const wire::JobSpec>& spec);
  // Makes the keeper the only donor in an update that describes a job with `spec`.
  void PointToKeeper(const Spec& spec, wire::FollowUpdate& update) const;
  bool Send(uint64_t receiver, const Message& message, Membership* workers);

  Outbox& outbox_;
  const Budget fetch_share_;
  const Budget fetch_limit_;  // So that fetches cannot take the room of rounds.
  ResultFeed feed_;
  bool leads_ = false;
  std::map<uint64_t, Follower> followers_;
  std::optional<Keeper> keeper_;
  uint64_t spec_seen_by_keeper_ = 0;
  Spec kept_spec_;  // It stands in while the job has no workers.
  std::weak_ptr<const wire::JobSpec> live_source_;
  Spec live_spec_;
};

}  // namespace thresher
