// A keeper beside shard 0 and a follower, on the simulated network.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "hub/keeper/kept_job.h"
#include "server/follow/archive.h"
#include "tests/support/network.h"
#include "worker/follow/mirror.h"

namespace thresher::test {

// The keeper dies with its shard. Its disk is in memory, takes its time, and outlasts that.
class KeeperAndFollower final : private Archive, private Disk {
 public:
  // Restarts shard 0, so call it before any worker is added.
  KeeperAndFollower(Network& network, std::string job);

  size_t num_pending() const;
  // Delivers one of the pending messages.
  void Deliver(size_t number);
  void Tick();
  void NoteKilled(uint32_t shard);

  // Null if it has nothing.
  const KeptState* stored() const { return stored_.get(); }
  // Null unless the follower has a whole copy.
  const Mirror* followed() const { return mirror_ && mirror_->ready() ? &*mirror_ : nullptr; }

 private:
  // One follower's connections.
  struct Peer {
    PeerId name;
    std::vector<std::deque<Message>> queues;  // For each shard, up and then down.
  };

  void Attend(const JobId& job, const std::string& run,
              const std::shared_ptr<const wire::JobSpec>& spec, uint32_t shard) override;
  std::vector<Entry> List() override { return {}; }
  absl::Status Remove(const JobId& /*job*/, const std::string& /*run*/) override {
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<KeptState>> Read() override;
  void Write(const KeptState& state, KeptState::Changes changes) override;
  std::optional<absl::Status> TakeOutcome() override {
    return std::exchange(outcome_, std::nullopt);
  }
  ByteSource::Reader CopyWeights(const KeptState& /*state*/) override { return nullptr; }
  bool busy() override { return writing_ != nullptr; }
  absl::StatusOr<std::string> SetAside() override;

  void Advance();
  void FinishWrite();

  Network& network_;
  const std::string job_;
  std::array<Peer, 2> peers_;  // The keeper's, and the follower's.
  std::optional<KeptJob> keeper_;
  const KeptState* writing_ = nullptr;
  std::optional<absl::Status> outcome_;
  std::unique_ptr<KeptState> stored_;
  Subscription subscription_;
  std::optional<Mirror> mirror_;
};

}  // namespace thresher::test
