// A shard's whole protocol logic: routes each message to its lobby, job or elastic job.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "server/elastic/elastic_job.h"
#include "server/fixed_job.h"
#include "server/membership/lobby.h"
#include "server/shard_events.h"

namespace thresher {

struct ShardLimits {
  size_t max_jobs = SIZE_MAX;
  uint64_t max_connections = UINT64_MAX;
  uint64_t max_buffered_bytes = uint64_t{1} << 62;
};

// Does no I/O and reads no clock. Nothing that a peer sends can stop it. Not thread-safe.
// shard_inquiries.cc has what it tells of its jobs, and shard.cc the rest.
class Shard {
 public:
  Shard(ShardEvents events, absl::Time started, ShardLimits limits = {})
      : events_(events),
        started_(started),
        limits_(limits),
        budget_(limits.max_buffered_bytes),
        lobby_budget_(limits.max_buffered_bytes) {}

  // `client` is as in JobId.
  void Handle(const PeerId& peer, const Message& message, absl::Time now,
              const std::string& client = "", Rights rights = {});
  // The client's jobs, with those that have finished or are kept.
  wire::ShardStatus Describe(const std::string& client) const;

  uint64_t buffered_bytes() const { return budget_.total_bytes() + lobby_budget_.total_bytes(); }

  // Judges conflicts and silences that have stood long enough, and forgets deserted jobs.
  void Tick(absl::Time now);
  // Whether it has no workers. It may have followers.
  bool idle() const;
  // When Tick is next due.
  absl::Time next_tick() const { return names_.empty() ? absl::InfiniteFuture() : next_tick_; }

 private:
  using Key = std::pair<JobId, std::string>;  // With the run id.

  // A new run may form, and start, while the survivors of an old one are still connected.
  struct Runs {
    Runs(ShardEvents events, const Budget& budget)
        : followers(budget, *events.outbox), lobby(events) {}
    // Drops deserted jobs. Returns whether nothing is left.
    bool Prune(absl::Time now);
    // False if only followers or the record of a failure are left, which count towards no limit on
    // jobs or connections.
    bool occupied() const { return !jobs.empty() || !lobby.empty() || elastic; }
    // Two for each worker, also for those yet to come. A new run takes over an old one's.
    uint64_t NumConnections() const;

    Followers followers;
    Lobby lobby;
    std::list<FixedJob> jobs;
    std::optional<ElasticJob> elastic;  // In place of those two, for an elastic job.
  };

  void HandleHello(const Key& key, const PeerId& peer, const Message& hello, absl::Time now);
  void HandleFollower(const Key& key, const PeerId& peer, const Message& message);
  // Fails if the name is taken by a job that is not the applicant's, and that has more to lose.
  // Otherwise it ends that job.
  absl::Status MakeWay(Runs& runs, const Applicant& applicant, absl::Time now) const;
  std::shared_ptr<JobMemory> MemoryOf(const Key& key);
  // Forgets jobs whose connections are all gone.
  void Sweep(absl::Time now);
  // Keeps the remembered failures fewer than max_jobs.
  void ForgetOldestFailure();
  // Fails if the job can be seen not to fit this shard.
  absl::Status CheckRoom(const Key& key, const Applicant& applicant) const;
  void AnswerHeartbeat(const Key& key, const PeerId& peer, const wire::Header& heartbeat,
                       absl::Time now);
  void AnswerInquiry(const std::string& client, const PeerId& peer, const wire::Inquiry& inquiry);
  // Lets the name of a finished job be used again. Returns whether there was one.
  absl::StatusOr<bool> Forget(const std::string& client, const wire::Inquiry& inquiry);
  // Describes each run in an entry of its own, which `add` makes.
  static void DescribeRuns(const Runs& runs, absl::FunctionRef<wire::ShardStatus::Job&()> add);
  // Tells the keeper that the job is wanted, if it is.
  void AttendToArchive(const Key& key, const Runs& runs) const;
  // Hands the message to the peer's job or lobby. Returns false if the peer must say Hello again.
  bool Route(const Key& key, Runs& runs, const PeerId& peer, const Message& message,
             absl::Time now) const;
  // Whether a rank that `lobby` lacks is waiting for the same job under another client's key.
  bool IsSplitByKeys(const Key& key, const Lobby& lobby) const;
  // Starts a job that is ready.
  void Settle(const Key& key, Runs& runs, absl::Time now);

  ShardEvents events_;
  absl::Time started_;
  ShardLimits limits_;
  Budget budget_;
  Budget lobby_budget_;  // One share for all who are not in a job, apart from the jobs' own.
  std::map<Key, Runs> names_;
  std::map<Key, std::shared_ptr<JobMemory>> memories_;
  std::deque<Key> remembered_;  // The oldest first.
  absl::Time next_tick_ = absl::InfinitePast();
  absl::Time swept_at_ = absl::InfinitePast();
};

}  // namespace thresher
