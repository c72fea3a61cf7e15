// MiCRO (Yoon and Oh, HiPC 2023) and ExDyna (Yoon and Oh, CCGrid 2024). Their owners do the same:
// pick everything at or above the threshold. They differ in their partitions and controllers.
#include <cmath>

#include "common/status.h"
#include "kernels/top.h"
#include "worker/methods/method.h"

namespace thresher {
namespace {

class Micro : public Method {
 public:
  Plan FirstPlan(const JobShape& shape) const override {
    return {1 / (2 * std::sqrt(static_cast<double>(shape.TargetCount(0)))),
            EvenBounds(shape.vector_size(), shape.world_size())};
  }

  ScanRule Rule(const StepContext& context) const override {
    // There is no limit on the picks. This is room for the usual step; others scan again.
    return {context.assignment.partition, static_cast<float>(context.assignment.threshold),
            4 * context.target};
  }

  absl::Status Pick(const StepContext& context, Backend& backend, const Gradient& gradient,
                    ScanResult& scan, wire::LoadReport& report) const override {
    ScanRule rule = Rule(context);
    if (scan.count > rule.capacity) {
      rule.capacity = scan.count;
      THRESHER_RETURN_IF_ERROR(ScanRange(backend, gradient, rule, scan));
    }
    if (scan.count == 0 && !rule.range.empty()) {
      scan.candidates.Add(rule.range.begin + context.step % rule.range.size(), 0);
    }
    report.set_load(scan.candidates.size());
    return absl::OkStatus();
  }

  bool trims() const override { return false; }
  bool shuffles_owners() const override { return false; }
};

class ExDyna final : public Micro {
 public:
  Plan FirstPlan(const JobShape& shape) const override {
    const Blocks blocks(shape.vector_size());
    Plan plan = {Micro::FirstPlan(shape).threshold, EvenBounds(blocks.count, shape.world_size())};
    for (uint64_t& bound : plan.bounds) bound *= blocks.size;
    plan.bounds.back() = shape.vector_size();
    return plan;
  }
};

}  // namespace

const Method& MicroMethod() {
  static const Micro kMethod;
  return kMethod;
}

const Method& ExDynaMethod() {
  static const ExDyna kMethod;
  return kMethod;
}

}  // namespace thresher
