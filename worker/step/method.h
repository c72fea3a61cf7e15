// How the ranks get from their gradients to one sparse update.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/status/statusor.h"
#include "worker/step/step.h"

namespace thresher {

// One rank's side of a method. Whatever must survive a checkpoint belongs in Step::progress, and
// not in its members.
//
// In each step it sends one Values message to every shard, after all else that it has for that
// shard and saying whether the gradient is finite. It does so even if the gradient is not.
class Method {
 public:
  virtual ~Method() = default;

  virtual bool needs_weights() const { return false; }

  virtual Plan FirstPlan(const JobShape& shape) const { return {0, {0, shape.num_grains()}}; }

  // The most pieces that it gives the back end at a time.
  virtual uint64_t MostPieces(const Layout& layout, const JobShape& shape) const {
    return layout.tensors().size() + std::max(shape.world_size(), shape.num_shards());
  }

  // What to look for while the gradient is being pushed.
  virtual ScanRule Rule(const Step& /*step*/) const { return {}; }

  virtual absl::Status Start(Step& step) = 0;
  // Whether this rank has yet to choose its own values.
  virtual bool selecting() const { return false; }
  virtual absl::Status TakeSelection(Step& step, uint32_t shard, const Message& reply);
  // Does whatever has become possible. Called after Start, and after each selection or relay.
  virtual absl::Status Advance(Step& /*step*/) { return absl::OkStatus(); }
  virtual absl::Status TakeChunk(Step& step, uint32_t shard, const Message& reply);
  // Called once for each shard, unless it has skipped the step.
  virtual absl::Status TakeResult(Step& /*step*/, uint32_t /*shard*/, const Message& /*reply*/) {
    return absl::OkStatus();
  }

  // Returns how many grains were selected.
  virtual absl::StatusOr<uint64_t> Commit(Step& step) = 0;
};

}  // namespace thresher
