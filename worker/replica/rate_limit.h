// Keeps a replica whose schedule lags from training at a higher rate than the job does.
#pragma once

#include <algorithm>
#include <span>

#include "common/job/limits.h"
#include "proto/wire.pb.h"

namespace thresher {

// The measure is the leader, which is the worker that has taken the most steps itself. A schedule
// that lags in a warm-up does no harm, so rates are only ever lowered.
class RateLimit {
 public:
  void CountStep() { own_.set_steps_taken(own_.steps_taken() + 1); }
  // What this worker tells the others.
  const wire::Pacing& own() const { return own_; }

  void TakeResult(const wire::ReplicaStatus& joint) {
    const bool leads = joint.pacing().steps_taken() >= leader_.steps_taken();
    if (!leads && joint.steps() <= heard_at_ + kMaxStepsAhead) return;
    leader_ = joint.pacing();
    heard_at_ = joint.steps();
  }
  void ForgetLeader() { leader_.Clear(); }

  void Apply(std::span<float> rates) {
    rates = rates.first(std::min(rates.size(), kMaxRates));
    own_.mutable_rates()->Assign(rates.begin(), rates.end());
    if (leader_.steps_taken() <= own_.steps_taken() + kSlackSteps) return;
    if (leader_.rates_size() != std::ssize(rates)) return;
    std::ranges::transform(rates, leader_.rates(), rates.begin(), [](float rate, float most) {
      return most >= 0 && most < rate ? most : rate;
    });
  }

 private:
  wire::Pacing own_;
  wire::Pacing leader_;    // It stays through rounds that the leader sits out.
  uint64_t heard_at_ = 0;  // The job's step when the leader last sent.
};

}  // namespace thresher
