// The rounds of an elastic job at one shard. Each roster is a Job of its own.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "server/job.h"

namespace thresher {

// Judges nobody: a roster that cannot go on is dissolved by the lead shard. Does no I/O and reads
// no clock.
class RosterRounds {
 public:
  // `members` and `followers` outlive this.
  RosterRounds(JobId id, Budget budget, ShardEvents events, Membership& members,
               Followers& followers)
      : id_(std::move(id)),
        budget_(std::move(budget)),
        events_(events),
        members_(members),
        followers_(followers) {}

  // For a Hello that names a roster. Its job starts once all of its ranks have said one.
  void Admit(Applicant applicant);
  // Returns false if the worker must say Hello again.
  bool Handle(uint64_t worker, const PeerId& peer, const Message& message, absl::Time now);
  void TakeHeartbeat(const wire::Header& heartbeat);

  // Each ends the job if that is its roster, or one of its workers.
  void KeepOnly(uint64_t roster);
  void Remove(uint64_t worker);

  // Whom the roster, of that many workers, is waiting for.
  Job::Awaited AwaitedBy(uint64_t roster, uint32_t size) const;
  // Null unless a roster is running here.
  Job* job() { return job_ ? &*job_ : nullptr; }
  const Job* job() const { return job_ ? &*job_ : nullptr; }

 private:
  void StartIfWhole(const Applicant& last);
  std::vector<uint32_t> Absent(uint64_t roster, uint32_t size) const;

  const JobId id_;
  const Budget budget_;
  const ShardEvents events_;
  Membership& members_;
  Followers& followers_;
  std::map<uint64_t, Applicant> applicants_;  // By worker.
  std::optional<Job> job_;
};

}  // namespace thresher
