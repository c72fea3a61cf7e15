// A follower's copy of a job's model.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "worker/follow/subscription.h"
#include "worker/replica/snapshot_fetch.h"

namespace thresher {

// It fetches the weights once, and then applies the shards' results. A sync is in no result, so it
// fetches them again after one. Where results do not move the weights, as with gradients, it takes
// a whole snapshot whenever it is asked to. Does no I/O and reads no clock.
class Mirror {
 public:
  struct Options {
    // It is needed only once. A keeper then gives it as one snapshot, which takes fewer bytes.
    bool once = false;
    // Of the untrained tensors that the program has, by their numbers. Those that are equal to the
    // job's are not fetched.
    std::map<uint32_t, uint64_t> fingerprints = {};
  };

  // `subscription` outlives this.
  Mirror(Config config, Subscription& subscription, Options options);

  const Config& config() const { return config_; }
  void Advance(absl::Time now);
  absl::Time next_tick() const { return fetch_.next_tick(); }
  // As in Follow.
  std::optional<Position> cursor() const;

  // Makes a model that comes in snapshots wait for a new one.
  void AskForNewer();
  // Whether it has all of the model, as of one position.
  bool ready() const;
  bool up_to_date() const;
  uint64_t done_bytes() const;
  uint64_t size_bytes() const;  // As far as it knows yet.

  // If the weights come in one snapshot, these are its first bytes, with the tensors end to end.
  // Another `transfer` has other weights.
  struct Arrival {
    uint64_t transfer = 0;
    std::span<const uint8_t> bytes = {};
  };
  Arrival ArrivingWeights() const;

  // ---- While it is ready.

  const Position& position() const;
  // A trained tensor's values, in its own type and order. They may be put in `room`.
  std::span<const uint8_t> Weights(size_t tensor, std::vector<uint8_t>& room) const;
  // Whether the weights have changed since the last call.
  bool TakeMoved() { return std::exchange(moved_, false); }
  // These two give what has come since their last call. The notes are newer than the tensors.
  std::map<uint32_t, Payload> TakeTensors() { return std::exchange(tensors_, {}); }
  std::vector<wire::Note> TakeNotes();

 private:
  void AdvanceCopy();
  void WantAllTensors();
  void TakeSnapshot(absl::Time now);

  const Config config_;
  Subscription& subscription_;
  Options options_;
  std::optional<Staging> copy_;  // Unless the weights come in snapshots.
  bool moved_ = true;
  SnapshotFetch fetch_;
  absl::Time next_ask_ = absl::InfinitePast();
  std::optional<Snapshot> whole_;  // The last that had the weights.
  Position whole_position_;
  uint64_t whole_transfer_ = 0;
  std::vector<uint64_t> offsets_;  // Of each tensor in those.
  std::set<uint32_t> wanted_;      // Untrained tensors.
  std::map<uint32_t, Payload> tensors_;
  std::map<uint32_t, std::pair<uint64_t, wire::Note>> notes_;  // By topic, with their rounds.
};

}  // namespace thresher
