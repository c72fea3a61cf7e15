// What a replica measures of its own steps and link, and tells the shards.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "worker/worker.h"

namespace thresher {

// The median of the last few values, which one or two odd ones do not move. Of an even number it
// takes the lower.
template <typename T, size_t kSize>
class RecentMedian {
 public:
  void Add(T value) { values_[count_++ % kSize] = value; }
  // T() while there is none.
  T get() const {
    std::array<T, kSize> sorted = values_;
    const size_t size = std::min(count_, kSize);
    std::ranges::sort(std::span(sorted).first(size));
    return size == 0 ? T() : sorted[(size - 1) / 2];
  }

 private:
  std::array<T, kSize> values_ = {};
  size_t count_ = 0;
};

// With an automatic density: how long a round's bytes may take on the link, beside the round trip.
absl::Duration TimeForBytes(absl::Duration step, uint32_t delay, absl::Duration round_trip);

// It is told the time, and reads no clock.
class Meter {
 public:
  // `worker` outlives this.
  Meter(const Worker& worker, double max_megabits) : worker_(worker), max_megabits_(max_megabits) {}

  void SetSamples(float samples) { samples_ = samples; }
  void CountStep() { ++untimed_steps_; }
  // For when its latest steps have been dropped, and so must not thin the others'.
  void DiscountSteps() {
    steps_in_round_ = 0;
    pace_ = 0;
  }
  // The time from a return to the next call is that of the steps counted meanwhile.
  void NoteReturn(absl::Time now) { returned_at_ = now; }
  void NoteCall(absl::Time now);

  // How long it must rest after a step, so that it does not outrun a worker that does more.
  absl::Duration RestTime() const;
  // With that rest. Zero until it is known.
  absl::Duration step_time() const { return work_time_.get() + RestTime(); }
  // The fastest worker's, as far as it knows.
  absl::Duration JobStepTime() const;
  // When the program should have taken that many more steps, or nothing if it seems to have paused.
  std::optional<absl::Time> Forecast(uint64_t steps, absl::Time now) const;

  // Without what only updates have.
  wire::Effort effort() const;
  // Adds its figures to `own`. The effort lacks the lag and the steps.
  wire::Effort BeginRound(absl::Time now, wire::ReplicaStatus& own);
  // After Worker::Finish.
  void EndRound(const StepStats& stats, bool idle = false);
  // A round that began before this would exceed `max_megabits`.
  absl::Time next_allowed() const { return next_allowed_; }
  absl::Time round_began() const { return round_began_; }

 private:
  const wire::Replication& options() const { return worker_.config().spec.replication(); }
  // Chance only ever makes a round slower, so one fast round counts at once, and one slow one not.
  double Affordable() const { return std::ranges::max(affordable_); }

  const Worker& worker_;
  const double max_megabits_;
  float samples_ = 0;

  std::optional<absl::Time> returned_at_;
  uint64_t untimed_steps_ = 0;
  RecentMedian<absl::Duration, 5> work_time_;
  absl::Duration fastest_;  // The step of the worker that sets the pace, and its samples.
  float fastest_samples_ = 0;
  uint64_t steps_in_round_ = 0;
  std::optional<double> pace_;

  absl::Time round_began_ = absl::InfinitePast();
  absl::Time next_allowed_ = absl::InfinitePast();
  std::array<double, 2> affordable_ = {};  // By each of the last two rounds.
  RecentMedian<double, 3> megabits_;
};

}  // namespace thresher
