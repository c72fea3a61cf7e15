// How an owner picks in its partition.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/job_spec.h"
#include "common/plan.h"
#include "kernels/backend.h"

namespace thresher {

struct StepContext {
  const JobShape& shape;
  uint64_t step;
  uint64_t target;  // k.
  Assignment assignment;
};

// Has no state: what changes from step to step is in the plan.
class Method {
 public:
  virtual ~Method() = default;

  virtual Plan FirstPlan(const JobShape& shape) const = 0;

  // What to look for while the gradient is being pushed.
  virtual ScanRule Rule(const StepContext& context) const = 0;

  // Turns the result of that scan over a finite gradient into the picks, in scan.candidates, and
  // fills in what the method's controller needs of `report`.
  virtual absl::Status Pick(const StepContext& context, Backend& backend, const Gradient& gradient,
                            ScanResult& scan, wire::LoadReport& report) const = 0;

  // Whether picks go with their magnitudes, for the shards to keep the largest k.
  virtual bool trims() const = 0;
  // Whether the rotation of owners starts each lap at a scrambled place.
  virtual bool shuffles_owners() const = 0;
};

// Checks a method's name and options, and records them in `spec` with the defaults filled in.
// Returns null if every value is sent, as with `dense` or at density 1.
absl::StatusOr<const Method*> ChooseMethod(const std::string& name,
                                           const std::map<std::string, std::string>& options,
                                           wire::JobSpec& spec);

const Method& TrimMethod();
const Method& MicroMethod();
const Method& ExDynaMethod();

}  // namespace thresher
