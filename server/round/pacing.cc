#include "server/round/pacing.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/job/limits.h"

namespace thresher {
namespace {

const wire::ReplicaStatus& StatusOf(const Message& part) {
  return part.header.values().replica_status();
}

// 0 for what makes no sense.
float Measured(float value) { return value > 0 && std::isfinite(value) ? value : 0; }

// Where 0 stands for unknown.
float Least(float a, float b) { return a > 0 && b > 0 ? std::min(a, b) : std::max(a, b); }

// A jump is a change far above a worker's usual one. It is an edit if every worker that took those
// steps itself has one too. It is refuted as soon as one of them has taken the steps without it.
void JudgeJumps(std::span<const Message> parts, wire::ReplicaStatus& all) {
  const auto has_jumped = [](const Message& part) { return StatusOf(part).jumped(); };
  const auto first = std::ranges::find_if(parts, has_jumped);
  // A wild change is more likely a flipped bit than an edit, unless another worker has one too.
  const auto is_wild = [](const Message& part) { return StatusOf(part).suspicion().wild(); };
  const bool one_is_wild = parts.size() > 1 && std::ranges::count_if(parts, is_wild) == 1;
  all.set_jumped(false);
  all.mutable_suspicion()->set_refuted(one_is_wild);
  if (first == parts.end()) return;
  const wire::Suspicion& jump = StatusOf(*first).suspicion();
  bool refuted = false;
  bool undecided = false;
  for (const Message& part : parts) {
    const wire::ReplicaStatus& own = StatusOf(part);
    if (own.jumped() || own.waiting() || own.suspicion().skipped_to() > jump.since()) continue;
    refuted |= own.suspicion().until() >= jump.until();
    // One that is this far behind has paused, and will skip those steps.
    undecided |= own.steps() + kMaxStepsAhead / 2 >= all.steps();
  }
  refuted |= !undecided && one_is_wild;
  all.mutable_suspicion()->set_refuted(refuted);
  // A sync that a worker is already waiting for will take the edit in.
  all.set_jumped(!refuted && !undecided && !all.trains_on());
}

// The rank with the most samples in a second sets the pace. One that takes smaller steps faster
// would use up the job's steps on less data.
void ChoosePace(std::span<const Message> parts, const Senders& senders, wire::Pacing& joint) {
  std::vector<double> samples(parts.size());
  for (size_t rank = 0; rank < parts.size(); ++rank) samples[rank] = senders.samples(rank);
  const std::vector<double> relative = RelativeSamples(samples);
  double most = 0;
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const wire::ReplicaStatus& own = StatusOf(parts[rank]);
    const float seconds = Measured(own.pacing().step_seconds());
    if (own.waiting() || seconds == 0 || relative[rank] / seconds <= most) continue;
    most = relative[rank] / seconds;
    joint.set_step_seconds(seconds);
    joint.set_samples(Measured(static_cast<float>(samples[rank])));
  }
}

// The schedule of the rank that has taken the most steps itself is the least likely to lag.
void ChooseRates(std::span<const Message> parts, wire::Pacing& joint) {
  for (const Message& part : parts) {
    const wire::Pacing& own = StatusOf(part).pacing();
    if (own.steps_taken() <= joint.steps_taken() || std::cmp_greater(own.rates_size(), kMaxRates)) {
      continue;
    }
    joint.set_steps_taken(own.steps_taken());
    *joint.mutable_rates() = own.rates();
  }
}

}  // namespace

// What a link affords is an estimate of its own, and not a correction, so it cannot overshoot. The
// margins keep the noise in it from moving the density.
double NextDensity(double present, double affordable, double highest) {
  const bool stays = affordable >= 0.85 * present && affordable < std::min(1.25 * present, highest);
  if (affordable == 0 || stays) return present;
  return std::min(std::max(std::min(affordable, 4 * present), kMinSteeredDensity), highest);
}

void JoinPacing(const JobShape& shape, std::span<const Message> parts, const Senders& senders,
                wire::ReplicaStatus& all) {
  if (!shape.own_pace() && !shape.steers_density()) return;
  wire::Pacing& joint = *all.mutable_pacing();
  float affordable = 0;
  for (const Message& part : parts) {
    const wire::ReplicaStatus& own = StatusOf(part);
    affordable = Least(affordable, Measured(own.pacing().density()));
    if (own.waiting()) joint.set_some_wait(true);
  }
  ChoosePace(parts, senders, joint);
  if (shape.steers_density()) {
    const double present = shape.Density(UINT64_MAX, senders.density());
    joint.set_round_density(static_cast<float>(present));
    joint.set_density(
        static_cast<float>(NextDensity(present, affordable, shape.Density(UINT64_MAX))));
  }
  if (!shape.own_pace()) return;
  joint.set_round_steps(senders.steps());
  joint.set_dominance(senders.dominance());
  ChooseRates(parts, joint);
  JudgeJumps(parts, all);
}

std::vector<wire::MemberFigures> FiguresOf(std::span<const Message> parts, const Senders& senders) {
  std::vector<wire::MemberFigures> all(std::min(parts.size(), kMaxShownRanks));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const wire::Pacing& own = StatusOf(parts[rank]).pacing();
    const float seconds = Measured(own.step_seconds());
    all[rank].set_steps_per_second(seconds > 0 ? Measured(1 / seconds) : 0);
    all[rank].set_share(senders.Share(rank));
    all[rank].set_megabits(Measured(own.megabits()));
  }
  return all;
}

}  // namespace thresher
