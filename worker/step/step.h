// What a method works with during one step.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "common/job/job_spec.h"
#include "common/job/plan.h"
#include "common/status.h"
#include "kernels/backend.h"
#include "thresher/stats.h"
#include "worker/layout.h"
#include "worker/session/mailbox.h"

namespace thresher {

// With the residual, all that a worker carries from step to step.
struct Progress {
  uint64_t step = 0;
  Assignment assignment;
  std::vector<int64_t> method_state;  // The method checks it before use.
  // If the job picks early: each shard's selection for this step. Otherwise, or at first, none.
  std::vector<CodedList> selection = {};
  double density = 0;  // If the lead shard sets it.
  float share = 0;     // As in Result.
};

struct Step {
  // Takes the place of Backend::Commit.
  using Apply = std::function<absl::Status(std::span<const Update>, WireType, StepStats&)>;

  absl::Status Commit(std::span<const Update> updates, WireType wire) {
    return apply ? apply(updates, wire, stats) : backend->Commit(gradient, updates, wire);
  }

  // Ends the round, and completes `stats`. Unless the round is skipped, commit() calls Commit and
  // returns how many grains were selected.
  template <typename Function>
  absl::StatusOr<StepStats> Conclude(Function commit) {
    stats.step = number();
    stats.target = shape.ValuesIn(target());
    if (stats.skipped) {
      if (!apply) THRESHER_RETURN_IF_ERROR(backend->FillWithNan(gradient));
      return stats;
    }
    gradient.scaling.out *= shape.GainOfMean(stats.workers);
    THRESHER_ASSIGN_OR_RETURN(const uint64_t grains, commit());
    stats.selected = shape.ValuesIn(grains);
    stats.density = static_cast<double>(stats.selected) / static_cast<double>(shape.num_values());
    return stats;
  }

  uint64_t number() const { return progress.step; }
  uint64_t target() const { return shape.TargetCount(progress.step, progress.density); }
  bool finite() const { return scan.finite; }

  const JobShape& shape;
  const Layout& layout;
  const uint32_t rank;
  const uint64_t chunk_bytes;
  // A copy, which replaces the worker's own only if the step is committed.
  Progress progress = {};

  // These are set once the gradient is whole.
  Backend* backend = nullptr;
  Gradient gradient = {};
  Gradient weights = {};                       // If the method needs them.
  Apply apply = nullptr;                       // If `gradient` is a replica's unsent change.
  bool sits_out = false;                       // It sends neither picks nor values.
  ScanResult scan = {};                        // What the scan for Method::Rule has found.
  std::vector<CodedList> next_selection = {};  // For the next step's Progress.
  Mailbox mail = Mailbox(shape);
  StepStats stats = {};
};

}  // namespace thresher
