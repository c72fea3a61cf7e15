// A follower's conversation with a job's shards.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/elastic/fetcher.h"
#include "worker/replica/staging.h"
#include "worker/session/mailbox.h"

namespace thresher {

// It says the same again and again, so a shard that restarts needs no other news. After each call,
// the owner sends what is in outbox(). Does no I/O and reads no clock.
class Subscription final : public Poster {
 public:
  struct Target {
    std::string job;
    std::string run;
    uint32_t num_shards = 1;
    std::string client = {};  // Only for a keeper. As in Header.
  };

  // `id` is random.
  Subscription(Target target, uint64_t id);

  const Target& target() const { return target_; }
  uint64_t id() const { return id_; }
  std::vector<Outgoing>& outbox() { return outbox_; }
  Fetcher& fetcher() { return fetcher_; }
  const Fetcher& fetcher() const { return fetcher_; }

  void Post(uint32_t shard, Message message) override;
  bool IsUp(uint32_t shard) const override;
  std::optional<uint32_t> FirstShardDown() const;

  // Takes anything but another's question. Fails if the shard refuses this follower.
  absl::Status Handle(uint32_t shard, const Message& message, absl::Time now);
  // `payload` goes with `own` if the lead shard asks for a keeper's spec.
  void Tick(wire::Follow own, absl::FunctionRef<Payload()> payload, absl::Time now);
  absl::Time next_tick() const { return std::min(next_follow_, fetcher_.next_tick()); }
  // Has the next Tick send at once. Returns the `serial` that the answer to that will have.
  uint64_t Hurry();
  void Leave();

  // Null unless the lead shard is answering.
  const wire::FollowUpdate* update() const { return IsUp(lead_) ? &update_ : nullptr; }
  std::span<const uint64_t> donors() const;
  // Null unless it has the one that the last update names.
  const wire::JobSpec* spec() const;

  // ---- For a copy of the job's weights.

  // Whether the job has results that the copy has yet to fetch.
  bool IsAhead(const Staging& copy) const;
  // Whether no results can lead from the copy to the job's weights.
  bool HasLost(const Staging& copy) const;
  // Fetches the copy's parts, and the results that follow them.
  void Feed(Staging& copy);
  // Has the copy start anew, with parts from after where it has been.
  void Restart(Staging& copy) const;

 private:
  void Emit(uint32_t shard, Message message);

  const Target target_;
  const uint64_t id_;
  const uint32_t lead_;
  std::vector<Outgoing> outbox_;
  Fetcher fetcher_{*this, target_.num_shards};
  std::vector<absl::Time> heard_at_;
  absl::Time now_ = absl::UnixEpoch();
  absl::Time next_follow_ = absl::InfinitePast();
  uint64_t serial_ = 0;
  wire::FollowUpdate update_;
  wire::JobSpec spec_;
  uint64_t spec_hash_ = 0;
};

}  // namespace thresher
