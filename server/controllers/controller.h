// What turns one step's loads into the next step's plan.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "common/job/job_spec.h"
#include "common/job/plan.h"

namespace thresher {

// One step of a job, as its owners reported it.
struct Loads {
  Plan plan;
  std::vector<wire::LoadReport> reports;  // By partition.
  uint64_t target = 0;                    // k at this step.
  uint64_t next_target = 0;
  uint64_t selected = 0;  // Over all shards, if the method's workers report it.
  // Whether all owners have picked, for about equal shares. If not, their loads say more about
  // them than about their partitions.
  bool even = true;
};

// Keeps no state between steps, so any shard gives the same plan for the same loads.
class Controller {
 public:
  virtual ~Controller() = default;
  virtual Plan NextPlan(const Loads& loads) const = 0;
};

using ControllerOr = absl::StatusOr<std::unique_ptr<Controller>>;

// The controller of the spec's method, or null for a job that is not steered.
ControllerOr MakeController(const wire::JobSpec& spec);

ControllerOr MakeTrimController(const wire::JobSpec& spec);
ControllerOr MakeMicroController(const wire::JobSpec& spec);
ControllerOr MakeExDynaController(const wire::JobSpec& spec);
ControllerOr MakeImportanceController(const wire::JobSpec& spec);

// MiCRO's rule for the threshold, which ExDyna shares.
double NudgeThreshold(const Loads& loads);

}  // namespace thresher
