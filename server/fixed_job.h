// A job that is not elastic, at one shard: one roster, which fails when it loses a member.
#pragma once

#include "server/dealer.h"
#include "server/job.h"

namespace thresher {

// Does no I/O and reads no clock.
class FixedJob {
 public:
  // Welcomes every member. `followers` outlives this.
  FixedJob(const JobId& id, const Roster& roster, Budget budget, ShardEvents events,
           Followers& followers);

  Membership& members() { return members_; }
  const Membership& members() const { return members_; }
  Job& rounds() { return rounds_; }
  const Job& rounds() const { return rounds_; }

  // Takes back a member on a new connection, unless it is gone for good.
  void Readmit(const Applicant& applicant);
  // Takes anything but Hello and Heartbeat. Returns false if the peer is not a member's.
  bool Handle(const PeerId& peer, const Message& message, absl::Time now);
  void TakeHeartbeat(const wire::Header& heartbeat, absl::Time now, wire::Echo& echo);
  // Fails the rounds that need a member who has been silent for too long.
  void Age(absl::Duration elapsed);

  // Nothing unless this is the lead shard.
  std::optional<FollowedJob> ForFollowers() const;

 private:
  const JobId id_;
  const absl::Duration silence_limit_;
  const ShardEvents events_;
  const std::shared_ptr<const wire::JobSpec> spec_;
  Followers& followers_;
  Membership members_;
  Dealer dealer_;
  Job rounds_;
};

}  // namespace thresher
