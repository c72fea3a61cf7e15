#include "worker/replica/meter.h"

namespace thresher {
namespace {

// Shorter times say more about the operating system than about a step or a link.
constexpr absl::Duration kJitter = absl::Milliseconds(2);
constexpr absl::Duration kLeastTimeForBytes = absl::Milliseconds(25);
constexpr double kBytesPerMegabit = 125'000;

}  // namespace

// A result is taken at the end of a step, so the link has a little less than whole steps. Where the
// round trip alone fills those, a round with few values would be hardly any shorter.
absl::Duration TimeForBytes(absl::Duration step, uint32_t delay, absl::Duration round_trip) {
  return std::max({0.75 * delay * step - round_trip, step / 2, round_trip / 2, kLeastTimeForBytes});
}

void Meter::NoteCall(absl::Time now) {
  if (untimed_steps_ == 0) return;
  steps_in_round_ += untimed_steps_;
  const auto steps = static_cast<int64_t>(std::exchange(untimed_steps_, 0));
  if (returned_at_) work_time_.Add(std::max((now - *returned_at_) / steps, absl::Microseconds(1)));
}

absl::Duration Meter::RestTime() const {
  const absl::Duration own = work_time_.get();
  const bool does_less = samples_ > 0 && fastest_ * samples_ < own * fastest_samples_;
  return options().own_pace() && does_less && own < fastest_ ? fastest_ - own
                                                             : absl::ZeroDuration();
}

absl::Duration Meter::JobStepTime() const {
  const bool both_known = std::min(fastest_, step_time()) > absl::ZeroDuration();
  return both_known ? std::min(fastest_, step_time()) : std::max(fastest_, step_time());
}

std::optional<absl::Time> Meter::Forecast(uint64_t steps, absl::Time now) const {
  if (!returned_at_ || now > *returned_at_ + 2 * step_time() + kJitter) return std::nullopt;
  return *returned_at_ + static_cast<int64_t>(steps) * step_time();
}

wire::Effort Meter::effort() const {
  wire::Effort effort;
  effort.set_samples(samples_);
  return effort;
}

wire::Effort Meter::BeginRound(absl::Time now, wire::ReplicaStatus& own) {
  wire::Effort sent = effort();
  round_began_ = now;
  if (!options().own_pace() && options().first_density() == 0) return sent;
  // A step that is overdue takes at least as long as it has so far.
  const absl::Duration usual = work_time_.get();
  const absl::Duration time = Forecast(0, now) ? usual : now - returned_at_.value_or(now);
  wire::Pacing& pacing = *own.mutable_pacing();
  pacing.set_step_seconds(static_cast<float>(absl::ToDoubleSeconds(time)));
  pacing.set_density(static_cast<float>(Affordable()));
  pacing.set_megabits(static_cast<float>(megabits_.get()));
  if (options().own_pace() && usual > absl::ZeroDuration()) {
    sent.set_slowness(static_cast<float>(absl::FDivDuration(usual, JobStepTime())));
  }
  if (!options().own_pace() || own.waiting()) return sent;
  // Steps are counted and not timed, so that a worker that has had to wait counts as that slow.
  const auto steps = static_cast<double>(std::exchange(steps_in_round_, 0));
  pace_ = std::lerp(pace_.value_or(steps), steps, 1.0 / 8);
  const double slowdown = time > usual ? absl::FDivDuration(usual, time) : 1;
  sent.set_pace(static_cast<float>(*pace_ * slowdown));
  return sent;
}

void Meter::EndRound(const StepStats& stats, bool idle) {
  const wire::Pacing& joint = worker_.joint_status().pacing();
  fastest_ = absl::Seconds(joint.step_seconds());
  fastest_samples_ = joint.samples();
  const LinkLoad& load = worker_.link_load();
  const auto one_way_bytes = static_cast<double>(std::max(load.sent_bytes, load.received_bytes));
  const absl::Duration allowed_time =
      absl::Seconds(max_megabits_ > 0 ? one_way_bytes / (kBytesPerMegabit * max_megabits_) : 0);
  next_allowed_ = round_began_ + allowed_time;
  // In a round with few values, the time is not that of their bytes.
  if (stats.skipped || one_way_bytes == 0 || 8 * stats.selected < stats.target) return;

  const absl::Duration time = std::max(load.time - worker_.RoundTrip(), kJitter / 20);
  double room =
      absl::FDivDuration(TimeForBytes(JobStepTime(), options().delay(), worker_.RoundTrip()), time);
  if (max_megabits_ > 0) {
    const absl::Duration round = std::max(options().every() * JobStepTime(), load.time);
    room = std::min(room, 0.85 * absl::FDivDuration(round, allowed_time));
  }
  const double affordable = std::min(1.0, room * stats.density);
  // A round that it sits out tries only one way of the link, and so can only show it to be worse.
  if (idle && Affordable() > 0 && affordable >= Affordable()) return;
  affordable_ = {affordable_[1], affordable};
  megabits_.Add(one_way_bytes / kBytesPerMegabit / absl::ToDoubleSeconds(time));
}

}  // namespace thresher
