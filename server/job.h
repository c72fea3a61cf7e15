// One run of a job at one shard: passes messages between its members and its rounds.
#pragma once

#include <cstdint>

#include "server/job_status.h"
#include "server/membership/lobby.h"
#include "server/membership/membership.h"
#include "server/round/round_table.h"
#include "server/shard_events.h"

namespace thresher {

// Does no I/O and reads no clock.
class Job {
 public:
  // Welcomes every member.
  Job(const JobId& id, const Roster& roster, Budget budget, ShardEvents events);

  const Membership& members() const { return members_; }

  // Takes back a member on a new connection.
  void Readmit(const Applicant& applicant);
  // Takes anything but Hello from a member's connection.
  void Handle(const PeerId& peer, const Message& message, absl::Time now);
  // Fills in `echo` if the heartbeat is from a member that is connected.
  void TakeHeartbeat(const wire::Header& heartbeat, absl::Time now, wire::Echo& echo);
  // Adds `elapsed` to each member's silence, and refuses those who need one that is found dead.
  void Age(absl::Duration elapsed);

  struct Awaited {
    uint64_t round = 0;
    std::vector<uint32_t> ranks;
  };
  // Whom the first open round is waiting for, if there is one.
  Awaited awaited() const;

  void Describe(wire::ShardStatus::Job& status) const;
  // Tells the observer whom the open round is waiting for, and for how long.
  void Report(absl::Time now) const;

  // Pings `rank`, and returns whether it is still connected.
  bool Probe(uint32_t rank) { return members_.Probe(rank); }
  void ProbeAll() { members_.ProbeAll(); }
  // Probes the ranks that an open round is waiting for.
  void ProbeAwaited();

 private:
  absl::Status Contribute(uint32_t rank, const Message& message, absl::Time now);
  void SendReplies(uint32_t rank);
  // Refuses the ranks whose round needs one that has closed or died.
  void DismissStranded();
  wire::Waiting AwaitedBy(const Round& round) const;
  void AnswerQuery(uint32_t rank, uint64_t number);
  void AnswerClosing(uint32_t rank, uint64_t number);

  const ShardEvents events_;
  const JobContext context_;
  JobStatus status_;
  Membership members_;
  RoundTable table_;
  uint64_t all_finished_ = 0;  // The last round count that all were told they had finished.
};

}  // namespace thresher
