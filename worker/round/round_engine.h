// Runs a worker's rounds within one roster.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/round/collective_round.h"
#include "worker/round/exchange.h"
#include "worker/round/record.h"
#include "worker/session/session.h"

namespace thresher {

// What the last round has asked of a worker's link.
struct LinkLoad {
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
  // From sending the values to having all results, less the wait for other ranks.
  absl::Duration time;
};

// An elastic worker makes one for each roster, and any other has one for its whole life. Does no
// I/O and reads no clock.
class RoundEngine {
 public:
  // Says Hello to every shard. `outbox` outlives the engine.
  static absl::StatusOr<std::unique_ptr<RoundEngine>> Create(Config config, uint64_t incarnation,
                                                             std::vector<Outgoing>& outbox,
                                                             Session::Origin origin = {});

  const Config& config() const { return config_; }
  uint64_t roster() const { return roster_; }
  Session& session() { return session_; }
  const Session& session() const { return session_; }
  Exchange& exchange() { return exchange_; }
  const Exchange& exchange() const { return exchange_; }

  // Each begins a round. A step follows Exchange::Open and the scan. Unless the history of
  // `position` is 0, the shards can give its results to followers.
  absl::Status StartStep(Backend& backend, const StepInput& input, uint64_t step,
                         const Position& position);
  void StartCollective(std::vector<Message> collectives);
  bool in_round() const { return in_round_; }
  bool complete() const { return collective_ ? collective_->complete() : exchange_.complete(); }
  // Whether the shards may have all that they need of this worker for its step.
  bool HasSentAll();
  // Call it after the work of each other call, so that this is not taken for the link's time.
  void NoteTime(absl::Time now);
  // Returns whether the message has moved the round on.
  absl::StatusOr<bool> Handle(uint32_t shard, const Message& message, absl::Time now);

  // ---- Once the round is complete.

  const wire::ReplicaStatus& joint_status() const { return joint_status_; }
  const LinkLoad& link_load() const { return link_load_; }
  Record MakeRecord(const Position& before, uint64_t job) const;
  std::vector<Message> TakeCollectiveResults() { return collective_->TakeResults(); }
  void EndRound();

  // Why it is not. See Session::Explain.
  Session::Delay Explain(absl::Time recently);

 private:
  RoundEngine(Config config, std::unique_ptr<Method> method, uint64_t incarnation,
              std::vector<Outgoing>& outbox, Session::Origin origin);

  void SendPending();

  const Config config_;
  const uint64_t roster_;
  Exchange exchange_;
  Session session_;
  bool in_round_ = false;
  bool idle_ = false;
  Position position_;
  std::optional<CollectiveRound> collective_;
  std::optional<Recorder> recorder_;  // In a roster.
  std::optional<wire::ReplicaStatus> replica_status_;
  wire::Effort effort_;
  wire::ReplicaStatus joint_status_;
  LinkLoad link_load_;
  std::optional<absl::Time> sent_at_;
  absl::Duration waited_;  // For other ranks, at the lead shard.
};

}  // namespace thresher
