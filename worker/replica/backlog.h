// The results that have come while the program had the weights, and so could not be applied.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/replica/host_weights.h"
#include "worker/replica/shared_weights.h"

namespace thresher {

// In a long pause it applies them to a copy of the shared weights, so that it never holds much more
// than that. Only Apply touches the weights.
class Backlog {
 public:
  struct Round {
    wire::ReplicaStatus joint;
    StepStats stats;
    bool offered = false;    // This worker's change went into it, or was judged in it.
    bool told_jump = false;  // This worker said that its change had jumped.
  };

  // `config` and `weights` outlive this.
  Backlog(const Config& config, SharedWeights& weights) : config_(config), weights_(weights) {}

  // Copies the results of the round that is being committed. Add follows, also for a skipped round.
  void Keep(std::span<const Update> updates);
  absl::Status Add(Round round);

  // The exchanges that the shared weights have had, if there are results that they lack.
  std::optional<uint64_t> first_step() const { return first_step_; }
  // Applies all results, and returns their rounds. After a long pause it returns only the rounds
  // that the worker must act on, and the last.
  absl::StatusOr<std::vector<Round>> Apply();
  void Clear();

 private:
  // One shard's.
  struct Part {
    Selection selection;
    std::vector<uint8_t> sent;
    std::vector<uint8_t> means;
  };
  struct Entry {
    std::vector<Update> Updates() const;

    Round round;
    std::vector<Part> parts;
  };

  absl::Status Fold();

  const Config& config_;
  SharedWeights& weights_;
  std::vector<Part> kept_;
  std::vector<Entry> entries_;
  uint64_t size_bytes_ = 0;
  std::optional<uint64_t> first_step_;
  std::optional<HostWeights> folded_;  // If there is one, it has had all entries.
};

}  // namespace thresher
