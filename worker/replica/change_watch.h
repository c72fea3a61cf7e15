// Tells a replica's training from an edit of the weights, and from a broken worker.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/job/outliers.h"
#include "common/values.h"
#include "thresher/replica_state.h"

namespace thresher {

// It goes by one number for each exchange: the largest magnitude of the weights' change. That is
// the same on every back end. docs/reference/attach.md has the rules.
class ChangeWatch {
 public:
  enum class Verdict : uint8_t { kHealthy, kEdited, kBroken };

  ReplicaState::Changes& changes() { return changes_; }
  // Whether this worker was last found broken. While it is, its change is not sent.
  bool suspect() const { return changes_.broken; }

  // At a worker's own pace, a change can cover `length` times the usual number of steps. It is then
  // between sqrt(length) and `length` times as large. The watch assumes whichever of the two is
  // kinder to the worker.
  void SetLength(float length) { length_ = std::max(1.0F, length); }

  // Call it when a change has gone into the residual.
  void Note(float largest) {
    changes_.unjudged = IsFinite(largest) ? std::max(changes_.unjudged, largest / length_) : 0;
    dropped_ = !IsFinite(largest);
  }
  // Call it when a sync or a state transfer has taken that change out of the residual.
  void Forget() {
    changes_.unjudged = 0;
    changes_.broken = dropped_ = false;
  }

  void Describe(wire::ReplicaStatus& own) const {
    own.set_change(dropped_ ? INFINITY : changes_.unjudged);
    own.set_usual_change(changes_.usual);
  }
  // A block of weights with a change beyond this may have been edited.
  float most_usual() const { return Saturate(2 * length_ * changes_.usual, kLargest<float>); }
  // Whether HasJumped needs the size of the weights, for want of earlier changes.
  bool lacks_a_past() const { return changes_.usual == 0 && changes_.unjudged > 0; }
  // The third jump in a row is a higher rate, and becomes the usual change.
  bool takes_jump_for_rate() const { return changes_.edits >= 2; }
  bool HasJumped(float largest_weight) const {
    const float limit = lacks_a_past() ? largest_weight / kJump : kJump * changes_.usual;
    return !takes_jump_for_rate() && limit > 0 && changes_.unjudged > limit;
  }

  // Within a sync the change is judged anew in each round, as more workers bring theirs.
  Verdict Judge(const wire::ReplicaStatus& all, bool in_sync) {
    wire::ReplicaStatus own;
    Describe(own);
    changes_.broken = !std::exchange(dropped_, false) && IsOutlier(own, all);
    if (in_sync) return Verdict::kHealthy;
    changes_.edits = all.jumped() ? changes_.edits + 1 : 0;
    // The sync that follows the edit will then leave this worker out.
    if (all.jumped() && changes_.broken) return Verdict::kEdited;
    const float change = std::exchange(changes_.unjudged, 0);
    if (all.jumped()) return Verdict::kEdited;
    if (changes_.broken) return Verdict::kBroken;
    // A worker that diverges by degrees must not raise its own past beyond reach of the rule.
    const float most = kFarAboveOthers / kFarAboveOwnPast * all.usual_change();
    changes_.usual = std::max(changes_.usual, std::min(change * std::sqrt(length_), most));
    return Verdict::kHealthy;
  }

 private:
  // From one exchange to the next, a linear warm-up from 0 makes the change at most 5 times larger.
  static constexpr float kJump = 8;

  ReplicaState::Changes changes_;
  float length_ = 1;
  bool dropped_ = false;  // The change held Inf or NaN, and has been reverted.
};

}  // namespace thresher
