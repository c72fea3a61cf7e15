// The lead shard's part in an elastic job: decides who is in each roster, and when the job ends.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "common/job/position.h"
#include "server/elastic/job_memory.h"
#include "server/shard_events.h"

namespace thresher {

// Any change dissolves the running roster. The next forms once every member that is still alive has
// stopped and has reached the furthest position. It learns all that from the workers' statuses, so
// a job goes on after a restart of the shard. Does no I/O and reads no clock.
//
// A keeper's state counts as that of a worker that stands by. Rounds never wait for the keeper. A
// job without members waits for its first word, and the end waits until it has the final weights.
// coordinator_keeper.cc has these rules.
class Coordinator {
 public:
  // `observer` and `memory` outlive this. `uptime` is the shard's.
  Coordinator(JobId id, const wire::JobSpec& spec, ShardObserver& observer, JobMemory& memory,
              absl::Duration uptime);

  void TakeStatus(uint64_t worker, const wire::MemberStatus& status);
  // For a worker that the shard no longer knows.
  void Remove(uint64_t worker, wire::Drop why);
  // `awaited` has the ranks that the running roster's open `round` is waiting for, ascending.
  void Age(absl::Duration elapsed, uint64_t round, std::span<const uint32_t> awaited);

  void TakeKeeper(uint64_t keeper, const wire::KeeperStatus& status);
  void RemoveKeeper();
  wire::FollowUpdate ForFollowers() const;

  const std::optional<wire::Roster>& running() const { return running_; }
  bool has_formed_a_roster() const { return last_roster_ != 0; }
  // The workers that are due an update: those that have sent a status, or all after a change.
  std::vector<std::pair<uint64_t, wire::RosterUpdate>> TakeUpdates();

  wire::MembershipStatus Describe() const;
  // As users count steps.
  uint64_t step() const { return LookAtHead().training_step; }

 private:
  using Rejection = wire::RosterUpdate::Rejection;

  struct Candidate {
    bool is(wire::MemberStatus::State state) const {
      return dropped == wire::DROP_NONE && status.state() == state;
    }
    Position position() const { return FromWire(status.position()); }
    uint64_t job() const { return status.position().job(); }

    wire::MemberStatus status;             // Without `last_members`.
    wire::Drop dropped = wire::DROP_NONE;  // Until its next epoch.
    // A roster has formed without this member, which is closing or catching up. It counts as lost
    // only once it is dropped, when the cause is known.
    bool sits_out = false;
    uint64_t last_job = 0;  // Of the last roster that it has been put into here.
    absl::Duration cut_off_for;
    std::optional<absl::Duration> late_for;         // While anyone waits for it.
    std::optional<absl::Duration> outnumbered_for;  // While half of the roster does.
  };

  // How the candidates stand.
  struct View {
    bool IsForeign(const Candidate& one) const { return one.job() != 0 && one.job() != job; }

    uint64_t job = 0;  // 0 if none of them has trained.
    Position head;
    uint64_t training_step = 0;  // Of the worker at the head.
    uint64_t final_weights = 0;
    std::vector<uint64_t> donors;
    std::vector<uint64_t> ready;    // These could be in a roster now.
    std::vector<uint64_t> awaited;  // These will be ready once they have stopped or caught up.
    std::vector<uint64_t> done;     // These hold the final weights.
    size_t unheard = 0;             // Members from before this shard's restart.
    uint32_t needed = 1;
    bool founding = true;
  };

  View Look() const;
  View LookAtHead() const;  // Leaves the lists empty.
  // Makes the keeper the donor, if it is at the head and no worker is.
  void FallBackOnKeeper(View& view) const;
  bool IsAnotherFetching(uint64_t worker) const;
  size_t CountUnheard() const;
  // The id of the job that this name stands for now.
  uint64_t ChooseJob() const;
  const Candidate* FindFurthest(uint64_t job) const;
  Rejection Judge(const Candidate& candidate, const View& view) const;
  // Whether the job may have ended, without those who are here, before this shard was started.
  bool MayHaveEnded(const View& view) const;
  bool WantsToJoin(uint64_t worker, const Candidate& candidate) const;
  const wire::Roster::Member* FindInRoster(uint64_t worker) const;

  bool AreAllDone(const View& view) const;
  void End(uint64_t final_weights, uint64_t training_step);

  uint64_t kept_job() const { return kept_.position().job(); }
  // Whether a shard has a keeper, which has yet to say what it holds.
  bool LacksKeeper() const;
  // Whether the keeper's job has the name, and not `chosen`, which the workers alone would give it.
  bool KeeperHasName(uint64_t chosen) const;
  bool KeeperHasEnd(const View& view) const;
  // Whether the end is not to be announced yet, though all members hold the final weights.
  bool EndAwaitsKeeper(const View& view) const;
  // Whether no job may begin here, since it would take the place of the keeper's.
  bool KeeperRefuses() const;
  // For a worker that has missed the end.
  void OfferEnd(const Candidate& candidate, wire::RosterUpdate& update) const;

  // Dissolves the roster if a member has left it or another is ready. Then ends the job or forms
  // the next roster, if it can.
  void Settle();
  bool MustDissolve() const;
  void Form(const View& view);
  // Returns the id for the roster that is being formed, and remembers it.
  uint64_t NameJob(const View& view);
  void Drop(uint64_t worker, wire::Drop why);
  void AgeCutOff(absl::Duration elapsed);
  void AgeLate(absl::Duration elapsed, std::span<const uint64_t> awaited,
               std::span<const uint64_t> punctual);
  // Whether one who waits for it is about to time out, and may go on without it.
  bool IsStuck(const Candidate& late, std::span<const uint64_t> punctual, size_t num_late) const;
  std::string Obstacle(const View& view) const;
  wire::RosterUpdate UpdateFor(uint64_t worker, std::optional<View>& view) const;

  const JobId id_;
  ShardObserver& observer_;
  JobMemory& memory_;
  const bool has_replicas_;
  const uint32_t min_workers_;
  const std::optional<absl::Duration> grace_;
  const absl::Duration silence_limit_;
  const absl::Duration first_uptime_;
  std::map<uint64_t, Candidate> candidates_;
  std::optional<wire::Roster> running_;
  uint64_t last_roster_ = 0;
  // Those of the last roster who have not been dropped since. Until this shard has formed a roster,
  // it learns of them from the statuses.
  std::set<uint64_t> members_;
  // Until then: all whom the statuses have named, and all who have been dropped.
  std::set<uint64_t> named_;
  std::set<uint64_t> gone_;
  absl::Duration age_;
  uint64_t awaited_round_ = 0;
  std::set<uint64_t> to_notify_;
  bool changed_ = false;
  uint64_t joins_ = 0;
  std::vector<uint64_t> drops_;
  uint64_t keeper_ = 0;  // 0 if there is none, and `kept_` is then empty.
  wire::KeeperStatus kept_;
  absl::Duration keeper_stalled_;  // While the end has waited for it, and it has fetched nothing.
};

}  // namespace thresher
