// The rounds of one roster at one shard: passes messages between its members and its RoundTable.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/follow/round_tap.h"
#include "server/job_status.h"
#include "server/membership/lobby.h"
#include "server/membership/membership.h"
#include "server/round/round_table.h"
#include "server/shard_events.h"

namespace thresher {

// Does no I/O and reads no clock.
class Job {
 public:
  // Nobody is admitted yet. `members` and `followers` outlive this.
  Job(const JobId& id, const Roster& roster, Budget budget, ShardEvents events, Membership& members,
      Followers& followers);

  uint64_t roster_id() const { return roster_id_; }
  uint32_t size() const { return static_cast<uint32_t>(ranks_.size()); }
  bool Has(uint64_t worker) const { return rank_of_.contains(worker); }
  bool Has(uint64_t worker, uint32_t rank) const {
    return rank < size() && ranks_[rank].worker == worker;
  }
  uint64_t WorkerAt(uint32_t rank) const { return ranks_[rank].worker; }
  bool leads() const { return context_.leads(); }
  uint32_t RankOf(uint64_t worker) const { return rank_of_.at(worker); }

  // Fails if a member cannot come back.
  absl::Status CheckReturn(const Applicant& applicant) const;
  // Welcomes a member on its present connection, and sends it the round's replies from the start.
  void Admit(const Applicant& applicant);
  // Takes a part of a round, or a Query. Returns false unless a member was admitted on that peer.
  bool Handle(const PeerId& peer, const Message& message, absl::Time now);
  void TakeHeartbeat(const wire::Header& heartbeat);
  // For a rank that has closed or died. Refuses it, and every rank whose round needs it.
  void Lose(uint32_t rank, const absl::Status& reason);

  struct Awaited {
    uint64_t round = 0;
    std::vector<uint32_t> ranks;
  };
  // Whom the first open round is waiting for, if there is one.
  Awaited awaited() const;

  void Describe(wire::ShardStatus::Job& status) const;
  // Tells the observer whom the open round is waiting for, and for how long.
  void Report(absl::Time now);
  // What the workers have logged since then.
  const LoggedMeans& unreported() const { return status_.unreported(); }

  // When the rank was last heard, or the infinite past if a ping shows that it is not connected.
  absl::Time Probe(uint32_t rank);
  // Probes the ranks that an open round is waiting for.
  void ProbeAwaited();

 private:
  struct Rank {
    uint64_t worker = 0;
    std::optional<PeerId> admitted_on;
    uint64_t finished = 0;   // How many rounds it has said that it has finished.
    absl::Status departure;  // Why it is gone for good, if it is.
  };

  // Whether the rank's present connection is the one on which it was admitted.
  bool IsConnected(uint32_t rank) const;
  void Send(uint32_t rank, Message message);
  absl::Status Contribute(uint32_t rank, const Message& message, absl::Time now);
  void SendReplies(uint32_t rank);
  // Refuses the rank, now and whenever it comes back.
  void Dismiss(uint32_t rank, const absl::Status& reason);
  // Refuses the ranks whose round needs one that is lost.
  void DismissStranded();
  wire::Waiting AwaitedBy(const Round& round) const;
  void AnswerQuery(uint32_t rank, uint64_t number);
  void AnswerClosing(uint32_t rank, uint64_t number);

  const ShardEvents events_;
  const uint64_t roster_id_;
  const uint32_t roster_tag_;  // As in the header.
  const JobContext context_;
  JobStatus status_;
  Membership& members_;
  std::vector<Rank> ranks_;
  absl::flat_hash_map<uint64_t, uint32_t> rank_of_;
  std::vector<uint32_t> lost_;
  RoundTable table_;
  RoundTap tap_;
  uint64_t all_finished_ = 0;  // The last round count that all were told they had finished.
};

}  // namespace thresher
