#include "server/round/senders.h"

#include <algorithm>
#include <cmath>

#include "common/job/limits.h"

namespace thresher {
namespace {

// Keeps every weight, and its square, far from the ends of a float's range.
constexpr double kLeastRelativeSamples = 0x1p-20;
// A worker that has just joined or come back has no pace yet, and still has a part in the picks.
constexpr double kLeastPace = 1.0 / 64;

// A slower worker's gradient and momentum are from weights that the job has left further behind.
// If its step lasts more than this many of the job's, its weight falls with the square of that.
constexpr double kMostFreshSlowness = 4;
constexpr double kMostSlowness = 1024;
// With others who add this much to its work, the strongest does not dominate. It is below 1, so
// that the noise in the paces of two equal workers does not count.
constexpr double kFullCompany = 0.75;

bool IsPositive(double value) { return value > 0 && std::isfinite(value); }

}  // namespace

std::vector<double> RelativeSamples(std::vector<double> samples) {
  double most = 0;
  for (const double each : samples) most = IsPositive(each) ? std::max(most, each) : most;
  for (double& each : samples) {
    each = IsPositive(each) ? std::max(each / most, kLeastRelativeSamples) : 1;
  }
  return samples;
}

void Senders::Add(uint32_t rank, const wire::Header& header) {
  const wire::Effort& effort = header.effort();
  Rank& own = ranks_[rank] = {.idle = header.idle(), .samples = effort.samples()};
  if (shape_.own_pace()) {
    own.steps = std::max(1U, effort.steps());
    own.pace = IsPositive(effort.pace()) ? std::max<double>(effort.pace(), kLeastPace) : kLeastPace;
    if (effort.slowness() > 1) own.slowness = std::min<double>(effort.slowness(), kMostSlowness);
  } else {
    own.pace = own.idle ? 0 : 1;
  }
  if (shape_.steers_density() && IsPositive(effort.density())) {
    density_ = std::min<double>(density_ > 0 ? density_ : 1, effort.density());
  }
  if (own.idle) {
    ++num_idle_;
  } else {
    steps_ = std::max(steps_, effort.steps());
    lag_ = std::max(lag_, effort.lag());
  }
  if (++num_known_ == ranks_.size() && num_idle_ < ranks_.size()) Weigh();
}

bool Senders::even() const {
  const auto [least, most] = std::ranges::minmax(ranks_, {}, &Rank::share);
  return alike_ || (num_idle_ == 0 && most.share <= 1.5F * least.share);
}

// The job moves as far in a round as its strongest worker would alone, in the direction of all the
// work. A change already grows with its steps, so their number is no part of its weight.
void Senders::Weigh() {
  std::vector<double> weights(ranks_.size());
  std::ranges::transform(ranks_, weights.begin(), &Rank::samples);
  weights = RelativeSamples(std::move(weights));
  size_t strongest = 0;
  double work = 0;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const double own = weights[rank] * ranks_[rank].pace;
    if (own > weights[strongest] * ranks_[strongest].pace) strongest = rank;
    work += own;
  }
  alike_ = !shape_.own_pace();
  const double full_weight = weights[strongest];
  double workers = 0;  // How many like the strongest the job is worth.
  double steps = 0;    // In this round's values.
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    Rank& own = ranks_[rank];
    own.share = static_cast<float>(weights[rank] * own.pace / work);
    // Adam's step is no longer for a larger batch, so a weight above 1 would be a higher rate.
    weights[rank] = std::min(1.0, weights[rank] / full_weight);
    const double slowness = own.slowness / ranks_[strongest].slowness;
    weights[rank] *= std::pow(std::min(1.0, kMostFreshSlowness / slowness), 2);
    workers += weights[rank] * own.pace / ranks_[strongest].pace;
    if (own.idle) continue;
    steps += weights[rank] * own.steps;
    alike_ &= weights[rank] == 1;
  }
  const double company = std::min(1.0, (workers - 1) / kFullCompany);
  if (shape_.own_pace()) dominance_ = static_cast<float>(1 - company * company);
  // The paces are averages, and are too low for a while when several workers come back at once.
  const double divisor = std::max(workers, steps / steps_);
  for (size_t rank = 0; rank < ranks_.size() && !alike_; ++rank) {
    if (ranks_[rank].idle) continue;
    terms_.push_back({static_cast<float>(weights[rank] / divisor),
                      static_cast<float>(weights[rank] * ranks_[rank].steps / steps)});
  }
  // The mean of independent changes is shorter than each by the square root of their number.
  // Changes that lag get less of that back, since a longer step would make training swing.
  const float gain = 1 + (std::sqrt(static_cast<float>(divisor)) - 1) / (1 + lag_ * lag_);
  most_gain_ = shape_.Stretch(shape_.Density(UINT64_MAX, density_), dominance_) * gain;
}

}  // namespace thresher
