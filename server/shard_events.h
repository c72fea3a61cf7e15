// What a shard's logic needs from the world, and what it tells it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/job/job_spec.h"
#include "common/job/plan.h"
#include "common/wire/message.h"

namespace thresher {

// One connection. A worker that reconnects is a new peer.
using PeerId = std::string;

// Jobs of different clients never meet, whatever their names.
struct JobId {
  bool operator<(const JobId& other) const {
    return std::tie(client, name, slice) < std::tie(other.client, other.name, other.slice);
  }

  std::string client;  // A public key, or empty where clients are not told apart.
  std::string name;
  uint32_t slice = 0;  // Each slice is a job of its own, except in metrics and status.
};

// What the key of a message's sender allows.
struct Rights {
  bool train = true;  // Without it, the sender can only follow jobs and list them.
  bool keep = true;   // To be the keeper of any client's job.
};

// Neither call blocks, or calls back into the shard.
class Outbox {
 public:
  virtual ~Outbox() = default;
  // Queues `message`. False if the connection is gone.
  virtual bool Send(const PeerId& peer, const Message& message) = 0;

  bool IsConnected(const PeerId& peer) {
    Message ping;
    ping.header.mutable_ping();
    return Send(peer, ping);
  }
};

// The rank that came last, and how long after the median one.
struct Lag {
  uint32_t rank = 0;
  absl::Duration time;
};

struct RoundSummary {
  uint64_t step = 0;
  uint64_t training_step = 0;  // The most that a rank has given in its header.
  uint64_t num_steps = 1;      // Of the optimizer, that this round stands for.
  bool collective = false;     // If so, the round is not a step, and the rest means nothing.
  bool skipped = false;
  double density = 0;  // That the round aims at.
  uint64_t target = 0;
  uint64_t shard_size = 0;
  uint64_t selected = 0;    // At this shard.
  absl::Duration duration;  // From the first rank's first message to the last rank's values.
  // At the lead shard.
  std::vector<Lag> lags;              // For each time that the ranks had to wait for each other.
  std::vector<absl::Duration> waits;  // How long each rank waited for the others.
  std::vector<uint32_t> broken;       // The replicas whose change is dropped.
  std::vector<wire::MemberFigures> members;  // Of the first few replicas.
  // At the lead shard of a job that picks.
  std::optional<Plan> plan;
  std::vector<uint64_t> loads;
};

// How one worker has spent its latest rounds, in seconds.
struct PhaseTimes {
  uint32_t rank = 0;
  uint64_t rounds = 0;
  double compute = 0;
  double select = 0;
  double copy = 0;
  double decode = 0;
  double wait = 0;  // Blocked, for other ranks.
  double away = 0;  // Blocked, for the network and the shards.
  // The same time in two other parts.
  double hidden = 0;
  double exposed = 0;
};

// How a job stands at a tick.
struct JobReport {
  double residual_norm = 0;               // At the lead shard: the root mean square over the ranks.
  std::optional<double> distance = {};    // Likewise, if the ranks are replicas that send updates.
  wire::Waiting awaited = {};             // Whom the open round is waiting for, if there is one.
  absl::Duration waited = {};             // Since that round began.
  std::vector<wire::Logged> logged = {};  // At the lead shard.
};

// Several runs of one job name may overlap. Each starts and ends once.
class ShardObserver {
 public:
  virtual ~ShardObserver() = default;
  // `rebuilt` says that its workers were under way, so this shard's state for it had been lost.
  virtual void OnJobStarted(const JobId& /*job*/, const JobShape& /*shape*/, bool /*leads*/,
                            bool /*rebuilt*/) {}
  virtual void OnWorkerLost(const JobId& /*job*/, uint32_t /*rank*/) {}
  // For a job that is not elastic, as a rank closes or is lost.
  virtual void OnRankGone(const JobId& /*job*/, uint32_t /*rank*/, wire::Drop /*why*/) {}
  virtual void OnResending(const JobId& /*job*/, uint32_t /*messages*/) {}
  virtual void OnRoundCompleted(const JobId& /*job*/, const RoundSummary& /*summary*/) {}
  virtual void OnReport(const JobId& /*job*/, const JobReport& /*report*/) {}
  // At the lead shard.
  virtual void OnPhaseTimes(const JobId& /*job*/, const PhaseTimes& /*times*/) {}
  // A worker is still waiting in a round that is complete here, so its result may be under way.
  virtual void OnResultAwaited() {}
  virtual void OnJobEnded(const JobId& /*job*/) {}
  virtual void OnRefused(const absl::Status& /*reason*/) {}

  // An elastic job begins with this in place of OnJobStarted. Its rosters come and go within it.
  virtual void OnElasticJobStarted(const JobId& /*job*/, const JobShape& /*shape*/,
                                   bool /*leads*/) {}
  virtual void OnRosterStarted(const JobId& /*job*/, const JobShape& /*shape*/) {}
  virtual void OnTransferred(const JobId& /*job*/, uint64_t /*size_bytes*/) {}
  // At the lead shard.
  virtual void OnMemberJoined(const JobId& /*job*/, uint32_t /*member*/, uint64_t /*step*/) {}
  virtual void OnMemberDropped(const JobId& /*job*/, uint32_t /*member*/, wire::Drop /*why*/) {}
  virtual void OnJobFinished(const JobId& /*job*/, uint64_t /*step*/) {}
  virtual void OnMembership(const JobId& /*job*/, const wire::MembershipStatus& /*membership*/) {}
};

class Archive;

// All outlive whatever holds them.
struct ShardEvents {
  void Refuse(const PeerId& peer, const absl::Status& reason) const {
    observer->OnRefused(reason);
    outbox->Send(peer, MakeRefusal(reason));
  }

  Outbox* outbox = nullptr;
  ShardObserver* observer = nullptr;
  Archive* archive = nullptr;  // Null without a keeper.
};

}  // namespace thresher
