#include "worker/replica/pacer.h"

#include <algorithm>

#include "common/faults.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr absl::Duration kLeastWait = absl::Milliseconds(2);
// If all have paused, the first that is back can wait this long for the others' answers.
constexpr absl::Duration kLongestLull = absl::Milliseconds(500);

}  // namespace

void Pacer::Tick(absl::Time now) {
  if (now >= next_tick()) Answer(now);
}

absl::Time Pacer::next_tick() const {
  if (in_round()) return absl::InfiniteFuture();
  const RosterClient* rosters = worker_.roster_client();
  if (rosters != nullptr && rosters->result_log().next() != nullptr) return absl::InfinitePast();
  return std::max(meter_.next_allowed(), offer_ ? absl::InfinitePast() : sit_out_at_);
}

void Pacer::TakeCommit(const StepStats& stats, absl::Time now) {
  Backlog::Round round = *std::exchange(round_, std::nullopt);
  round.joint = worker_.joint_status();
  round.stats = stats;
  // A commit puts back the method's state as it was when the round began.
  if (offer_) worker_.carried().progress().method_state = peaks_;
  meter_.EndRound(stats, sits_out_);
  sit_out_at_ = WhenToSitOut(stats, now);
  worker_.Check(CheckFingerprint(stats)).IgnoreError();
  worker_.Check(backlog_.Add(std::move(round))).IgnoreError();
}

void Pacer::SetStanding(wire::ReplicaStatus own, uint64_t steps_to_offer) {
  standing_ = std::move(own);
  steps_to_offer_ = steps_to_offer;
  if (sit_out_at_ == absl::InfiniteFuture()) sit_out_at_ = absl::InfinitePast();
}

absl::Status Pacer::MakeOffer(Offer offer) {
  THRESHER_ASSIGN_OR_RETURN(const uint64_t value, weights_.FingerprintOfShared());
  fingerprint_ = {worker_.carried().progress().step, value};
  peaks_ = worker_.carried().progress().method_state;
  offer_ = std::move(offer);
  holds_change_ = true;
  return absl::OkStatus();
}

uint64_t Pacer::Withdraw() {
  holds_change_ = false;
  return std::exchange(offer_, std::nullopt).value_or(Offer()).steps;
}

void Pacer::Answer(absl::Time now) {
  if (in_round()) return;
  const bool offered = offer_.has_value();
  Offer offer = std::exchange(offer_, std::nullopt).value_or(Offer{standing_, 0, /*idle=*/true});
  wire::ReplicaStatus& own = offer.own;
  own.set_steps(std::max(own.steps(), standing_.steps()));
  own.mutable_suspicion()->set_skipped_to(standing_.suspicion().skipped_to());
  if (fingerprint_ && fingerprint_->step == worker_.carried().progress().step) {
    own.set_fingerprint(std::exchange(fingerprint_, std::nullopt)->value);
  }
  round_ = {{}, {}, offered, own.jumped()};
  wire::Effort effort = meter_.BeginRound(now, own);
  effort.set_lag(weights_.sharing().advance_rate);
  effort.set_steps(static_cast<uint32_t>(offer.steps));
  worker_.SetReplicaStatus(std::move(own), std::move(effort));
  Worker::Unsent unsent = weights_.unsent(worker_.joint_status());
  unsent.apply = [this](std::span<const Update> updates, WireType, StepStats& stats) {
    stats.distance = weights_.distance();
    backlog_.Keep(updates);
    return absl::OkStatus();
  };
  unsent.idle = sits_out_ = offer.idle;
  unsent.deferred = true;
  worker_.Check(worker_.SealUnsent(std::move(unsent))).IgnoreError();
}

absl::StatusOr<std::vector<Backlog::Round>> Pacer::ApplyBacklog() {
  THRESHER_ASSIGN_OR_RETURN(std::vector<Backlog::Round> rounds, backlog_.Apply());
  worker_.NoteApplied();
  if (std::ranges::any_of(rounds, &Backlog::Round::offered)) holds_change_ = false;
  return rounds;
}

void Pacer::Reset() {
  Withdraw();
  round_.reset();
  fingerprint_.reset();
  backlog_.Clear();
  sit_out_at_ = absl::InfinitePast();
}

// The fastest worker sends `every` steps after its last round began, and within a step of the
// result. Whoever can be ready by about then is waited for, so that the round has more in it.
absl::Time Pacer::WhenToSitOut(const StepStats& stats, absl::Time now) {
  const absl::Duration step = meter_.JobStepTime();
  const int64_t every = worker_.config().spec.replication().every();
  const absl::Time latest =
      std::max(now + step, meter_.round_began() + every * step) + step / 4 + kLeastWait;
  const std::optional<absl::Time> ready = meter_.Forecast(steps_to_offer_, now);
  if (stats.workers > 0) {
    lull_ = absl::ZeroDuration();
    return ready && *ready <= latest ? latest : now;
  }
  // The others wait for a sync, and for nothing but this program. If that is stuck, the round must
  // stay open, so that they time out.
  if (!ready && worker_.joint_status().pacing().some_wait()) return absl::InfiniteFuture();
  lull_ = std::min(std::max(2 * lull_, kLeastWait), kLongestLull);
  return std::max(latest, now + lull_);
}

// A round that was under way at the offer had no fingerprint from this worker, so it compares.
absl::Status Pacer::CheckFingerprint(const StepStats& stats) const {
  const wire::ReplicaStatus& joint = worker_.joint_status();
  if (!fingerprint_ || fingerprint_->step != stats.step ||
      joint.fingerprint_if_any_case() != wire::ReplicaStatus::kFingerprint ||
      joint.fingerprint() == fingerprint_->value) {
    return absl::OkStatus();
  }
  return Blame(Precondition("the replicas have drifted apart: this worker's shared weights differ "
                            "from the others'; load every rank's state from the same checkpoint"),
               {Cause::kMismatch});
}

}  // namespace thresher
