// Where a worker's time goes.
#pragma once

#include <array>
#include <cstdint>

#include "absl/time/time.h"
#include "common/sockets.h"
#include "proto/wire.pb.h"
#include "thresher/stats.h"

namespace thresher {

// Every moment counts towards one phase.
class Stopwatch {
 public:
  enum Phase : uint8_t { kCompute, kSelect, kCopy, kDecode, kBlocked, kNumPhases };

  // The time since the last call goes to `phase`. Returns the present.
  absl::Time Charge(Phase phase) {
    const absl::Time now = MonotonicNow();
    step_[phase] += now - std::exchange(last_, now);
    return now;
  }

  // Fills in the step's times, and adds them to `totals`.
  void EndStep(StepStats& stats, wire::Effort& totals) {
    stats.select_time = step_[kSelect];
    stats.busy_time = step_[kSelect] + step_[kCopy] + step_[kDecode];
    stats.blocked_time = step_[kBlocked];
    const auto take = [&](Phase phase) {
      return static_cast<uint64_t>(absl::ToInt64Microseconds(std::exchange(step_[phase], {})));
    };
    totals.set_rounds(totals.rounds() + 1);
    totals.set_compute(totals.compute() + take(kCompute));
    totals.set_select(totals.select() + take(kSelect));
    totals.set_copy(totals.copy() + take(kCopy));
    totals.set_decode(totals.decode() + take(kDecode));
    totals.set_blocked(totals.blocked() + take(kBlocked));
  }

 private:
  std::array<absl::Duration, kNumPhases> step_ = {};
  absl::Time last_ = MonotonicNow();
};

}  // namespace thresher
