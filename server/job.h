// One run of a job at one shard: its members, its open rounds, and who has been told what.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/lobby.h"
#include "server/round.h"
#include "server/shard_events.h"

namespace thresher {

// Does no I/O and reads no clock.
class Job {
 public:
  // Welcomes every member.
  Job(std::string name, const Cohort& cohort, ShardEvents events);
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // If the applicant is a member on a new connection, takes it back and returns true.
  bool Readmit(const Applicant& applicant);

  bool Has(const PeerId& peer) const { return ranks_.contains(peer); }

  // Takes anything but Hello from a peer that the job has.
  void Handle(const PeerId& peer, const Message& message, absl::Time now);

  // Whether `rank` is still connected.
  bool Probe(uint32_t rank);
  void ProbeAll();
  // Probes the ranks that an open round is waiting for.
  void ProbeAwaited();

  // With no connection left, the job can go: workers that return rebuild it.
  bool Deserted() const { return ranks_.empty(); }

 private:
  struct Member {
    uint64_t incarnation = 0;
    std::optional<PeerId> peer;
    uint64_t round = 0;      // The latest that it has been heard in; it has finished those before.
    Round::Cursor cursor;    // The replies of that round that have been sent on this connection.
    absl::Status departure;  // Why it is gone for good, if it is.
  };

  void Admit(const Applicant& applicant);
  void Detach(Member& member);
  void Dismiss(Member& member, const absl::Status& reason);
  void Leave(uint32_t rank, const std::string& error);
  absl::Status Contribute(uint32_t rank, const Message& message, absl::Time now);
  void SendReplies(uint32_t rank);
  void DismissStranded();
  void AnswerQuery(uint32_t rank, uint64_t number);

  const std::string name_;
  const uint64_t cohort_;
  const ShardEvents events_;
  const JobContext context_;
  std::vector<Member> members_;
  absl::flat_hash_map<PeerId, uint32_t> ranks_;
  std::vector<uint32_t> departed_;
  // A rank can be one round ahead of the slowest, so there are at most two.
  std::map<uint64_t, Round> rounds_;
  std::map<uint64_t, uint32_t> members_by_round_;
};

}  // namespace thresher
