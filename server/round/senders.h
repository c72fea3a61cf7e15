// What the ranks' headers say about their values in a round, and how much each then counts.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/job/job_spec.h"
#include "kernels/mean.h"

namespace thresher {

// Each as a share of the largest. One that is 0 or makes no sense counts as the largest.
std::vector<double> RelativeSamples(std::vector<double> samples);

// Every shard gets the same headers, and so weighs alike. docs/internals/arithmetic.md has the
// rule.
class Senders {
 public:
  // `shape` outlives this.
  explicit Senders(const JobShape& shape) : shape_(shape), ranks_(shape.world_size()) {}

  // Once for each rank.
  void Add(uint32_t rank, const wire::Header& header);
  bool all_known() const { return num_known_ == ranks_.size(); }
  // Whether it sends no values at all.
  bool SitsOut(size_t rank) const { return ranks_[rank].idle && shape_.own_pace(); }

  // ---- Once all are known.

  uint32_t num_idle() const { return num_idle_; }
  size_t num_with_values() const { return ranks_.size() - (shape_.own_pace() ? num_idle_ : 0); }
  // If all ranks send zeros, all count, so that the mean is zero.
  bool Counts(size_t rank) const { return !ranks_[rank].idle || num_idle_ == ranks_.size(); }
  // For WeightedMean, of the ranks that count.
  std::span<const Term> terms() const { return terms_; }
  float most_gain() const { return most_gain_; }

  // Whether the result is a plain mean, and whether the ranks at least pick about alike.
  bool alike() const { return alike_; }
  bool even() const;
  double samples(size_t rank) const { return ranks_[rank].samples; }  // As it has given them.
  // Of the job's work.
  float Share(size_t rank) const { return ranks_[rank].share; }
  // At the workers' own pace, how nearly the strongest rank works alone. It is 1 if the others add
  // nothing, and 0 once they add nearly as much again. The automatic step fades as it grows.
  float dominance() const { return dominance_; }
  // The lowest that a rank picks for, or 0 unless the lead shard sets the density.
  double density() const { return density_; }
  // The most that a rank's values stand for.
  uint32_t steps() const { return steps_; }

 private:
  struct Rank {
    bool idle = false;
    double samples = 0;
    double steps = 1;
    double pace = 0;
    double slowness = 1;
    float share = 0;
  };

  void Weigh();

  const JobShape& shape_;
  std::vector<Rank> ranks_;
  size_t num_known_ = 0;
  uint32_t num_idle_ = 0;
  uint32_t steps_ = 1;
  double density_ = 0;
  float lag_ = 0;
  float dominance_ = 0;
  bool alike_ = true;
  std::vector<Term> terms_;
  float most_gain_ = 0;
};

}  // namespace thresher
