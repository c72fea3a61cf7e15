// An elastic job at one shard: its rosters, which change as workers come and go.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "server/dealer.h"
#include "server/elastic/coordinator.h"
#include "server/elastic/roster_rounds.h"

namespace thresher {

// Does no I/O and reads no clock.
class ElasticJob {
 public:
  // For the job that `first` describes, who is still to be admitted. `uptime` is the shard's. Its
  // rounds get a share of `budget`. `followers` outlives this.
  ElasticJob(JobId id, const Applicant& first, const Budget& budget, ShardEvents events,
             std::shared_ptr<JobMemory> memory, absl::Duration uptime, Followers& followers);
  ~ElasticJob();
  ElasticJob(const ElasticJob&) = delete;
  ElasticJob& operator=(const ElasticJob&) = delete;

  // Fails if the applicant's job is another than this one.
  absl::Status Compare(const Applicant& applicant) const;

  Membership& members() { return members_; }
  const Membership& members() const { return members_; }
  // For an applicant that has passed Compare.
  void Admit(Applicant applicant);
  // Takes anything but Hello and Heartbeat. Returns false if the peer must say Hello again.
  bool Handle(const PeerId& peer, const Message& message, absl::Time now);
  // Fills in `echo` if the heartbeat is from a worker that is connected.
  void TakeHeartbeat(const wire::Header& heartbeat, absl::Time now, wire::Echo& echo);
  // Finds the dead and the late.
  void Age(absl::Duration elapsed, absl::Time now);

  // Takes a Fetch, from a worker or a follower.
  void PassOn(uint64_t sender, const Message& request);
  // Acts on what the keeper has said last, or on its absence.
  void HearKeeper();
  // Nothing unless this is the lead shard.
  std::optional<FollowedJob> ForFollowers() const;

  const std::shared_ptr<const wire::JobSpec>& spec() const { return spec_; }
  uint32_t shard() const { return shard_; }
  void Describe(wire::ShardStatus::Job& status) const;

 private:
  void TakeStatus(uint64_t worker, const wire::MemberStatus& status);
  void Remove(uint64_t worker, wire::Drop why);
  void Welcome(uint64_t worker);
  bool Send(uint64_t worker, Message message);
  // Acts on what the coordinator has decided.
  void Announce();

  const JobId id_;
  const ShardEvents events_;
  const std::shared_ptr<const wire::JobSpec> spec_;
  const uint32_t shard_;
  Followers& followers_;
  Membership members_;
  Dealer dealer_;
  uint64_t transferred_bytes_ = 0;
  const std::shared_ptr<JobMemory> memory_;
  std::optional<Coordinator> coordinator_;  // At the lead shard.
  RosterRounds rounds_;
};

}  // namespace thresher
