// What a shard's logic needs from the world, and what it tells it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/message.h"
#include "common/plan.h"

namespace thresher {

// One connection. A worker that reconnects is a new peer.
using PeerId = std::string;

// Jobs of different clients never meet, whatever their names.
struct JobId {
  bool operator<(const JobId& other) const {
    return std::tie(client, name) < std::tie(other.client, other.name);
  }

  std::string client;  // A public key, or empty where clients are not told apart.
  std::string name;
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

struct RoundSummary {
  uint64_t step = 0;
  bool skipped = false;
  bool leads = false;
  uint64_t vector_size = 0;
  uint64_t target = 0;
  uint64_t shard_size = 0;
  uint64_t selected = 0;    // At this shard.
  absl::Duration duration;  // From the first rank's first message to the last rank's values.
  // At the lead shard of a job that picks.
  std::optional<Plan> plan;
  std::vector<uint64_t> loads;
};

// Several runs of one job name may overlap. Each starts and ends once.
class ShardObserver {
 public:
  virtual ~ShardObserver() = default;
  // `rebuilt` says that its workers were under way, so this shard's state for it had been lost.
  virtual void OnJobStarted(const JobId& /*job*/, uint32_t /*world_size*/, bool /*rebuilt*/) {}
  virtual void OnWorkerLost(const JobId& /*job*/, uint32_t /*rank*/) {}
  virtual void OnRoundCompleted(const JobId& /*job*/, const RoundSummary& /*summary*/) {}
  // A worker is still waiting in a round that is complete here, so its result may be under way.
  virtual void OnResultAwaited() {}
  virtual void OnJobEnded(const JobId& /*job*/) {}
  virtual void OnRefused(const absl::Status& /*reason*/) {}
};

// Both outlive whatever holds them.
struct ShardEvents {
  void Refuse(const PeerId& peer, const absl::Status& reason) const {
    observer->OnRefused(reason);
    outbox->Send(peer, MakeRefusal(reason));
  }

  Outbox* outbox = nullptr;
  ShardObserver* observer = nullptr;
};

}  // namespace thresher
