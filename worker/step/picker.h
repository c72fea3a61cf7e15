// The part that differs between methods in which every rank contributes at every picked index.
#pragma once

#include <memory>

#include "worker/step/method.h"

namespace thresher {

// A picker may use relays of this stage.
inline constexpr uint32_t kPickerStage = 0;

// A list for each shard.
using Picks = absl::StatusOr<std::vector<CodedList>>;

// Chooses one rank's grains. FirstPlan and Rule have the contracts that they have in Method.
class Picker {
 public:
  struct Traits {
    bool partitioned = false;     // Whether a rank picks only in its assignment's range.
    bool shuffle_owners = false;  // Whether each lap of the rotation starts at a scrambled place.
    bool steered = false;         // Whether the method has a controller.
    bool steered_by_selected = false;  // Whether the controller needs the selection's total size.
    bool needs_weights = false;
  };

  explicit Picker(Traits own) : traits(own) {}
  virtual ~Picker() = default;

  virtual Plan FirstPlan(const JobShape& shape) const { return {0, {0, shape.num_grains()}}; }
  virtual ScanRule Rule(const Step& /*step*/) const { return {}; }

  // How many more pieces than tensors it may give the back end at a time.
  virtual uint64_t ExtraPieces(const Layout& /*layout*/, const JobShape& /*shape*/) const {
    return 0;
  }

  // Called in every step, also if the gradient is not finite.
  virtual absl::Status Prepare(Step& /*step*/) { return absl::OkStatus(); }
  // Whether the relay that Pick needs, if any, has come.
  virtual bool CanPick(Step& /*step*/) const { return true; }
  // For a finite gradient. Fills in the load, and what else the controller needs of `report`.
  virtual Picks Pick(Step& step, wire::LoadReport& report) = 0;

  const Traits traits;
};

// The method that sums at the picks, in the spec's topology. With no picker, it sums everything.
std::unique_ptr<Method> WithSharedSelection(std::unique_ptr<Picker> picker, wire::JobSpec& spec);

// For picks within the step's partition. With a `key_shift` they go with their magnitudes, and the
// shards keep k of them.
inline Dealing DealingFor(const Step& step, std::optional<uint32_t> key_shift = std::nullopt) {
  return {step.shape.stripes(), step.progress.assignment.partition, key_shift};
}

// For a rule whose picks have no limit: scans `gradient` again if they did not fit.
absl::Status CollectAll(Step& step, const Gradient& gradient, ScanRule rule);

}  // namespace thresher
