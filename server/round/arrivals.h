// When the ranks reach a point at which they wait for each other.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/time/time.h"
#include "server/shard_events.h"

namespace thresher {

class Arrivals {
 public:
  explicit Arrivals(size_t world_size) : times_(world_size, absl::InfiniteFuture()) {}

  // Only a rank's first arrival counts. Time never goes back.
  void Note(uint32_t rank, absl::Time now) {
    if (Has(rank)) return;
    times_[last_ = rank] = now;
    if (++count_ == (times_.size() + 1) / 2) median_ = now;
  }
  bool Has(uint32_t rank) const { return times_[rank] != absl::InfiniteFuture(); }
  bool all() const { return count_ == times_.size(); }

  // Once all have arrived.
  absl::Duration Wait(size_t rank) const { return times_[last_] - times_[rank]; }

  // Likewise: adds who came last, and how long each rank waited.
  void AddTo(RoundSummary& summary) const {
    summary.lags.push_back({last_, times_[last_] - median_});
    summary.waits.resize(times_.size());
    for (size_t rank = 0; rank < times_.size(); ++rank) summary.waits[rank] += Wait(rank);
  }

 private:
  std::vector<absl::Time> times_;
  size_t count_ = 0;
  uint32_t last_ = 0;
  absl::Time median_;
};

}  // namespace thresher
