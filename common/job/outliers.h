// Which replica's change is too large to come from healthy training. Shards and workers both judge
// by this rule, and so agree.
#pragma once

#include "proto/wire.pb.h"

namespace thresher {

// With Adam, healthy workers' largest changes are within a factor of 3. With SGD and very unequal
// data they can be within only 10.
inline constexpr float kFarAboveOthers = 16;
inline constexpr float kFarAboveOwnPast = 4;

// The job's usual change is the median of its workers', so one of two cannot move it up.
inline bool IsOutlier(const wire::ReplicaStatus& own, const wire::ReplicaStatus& all) {
  return all.usual_change() > 0 && own.change() > kFarAboveOthers * all.usual_change() &&
         own.change() > kFarAboveOwnPast * own.usual_change();
}

}  // namespace thresher
