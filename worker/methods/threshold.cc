// The methods that pick everything at or above a threshold: `threshold`, where it is fixed and
// ranks pick anywhere, and MiCRO (Yoon and Oh, HiPC 2023) and ExDyna (Yoon and Oh, CCGrid 2024),
// which differ from each other in their partitions and controllers.
#include <cmath>

#include "common/status.h"
#include "worker/methods/method.h"
#include "worker/step/picker.h"

namespace thresher {
namespace {

double FirstThreshold(uint64_t target) { return 1 / (2 * std::sqrt(static_cast<double>(target))); }

class AboveThreshold : public Picker {
 public:
  using Picker::Picker;

  ScanRule Rule(const Step& step) const override {
    const Assignment& assignment = step.progress.assignment;
    // There is no limit on the picks. This is room for the usual step; others scan again.
    return {assignment.partition, static_cast<float>(assignment.threshold), 4 * step.target()};
  }

  Picks Pick(Step& step, wire::LoadReport& report) override {
    const ScanRule rule = Rule(step);
    if (traits.partitioned && step.scan.count == 0 && !rule.range.empty()) {
      Candidates one;
      one.Add(rule.range.begin + step.number() % rule.range.size(), 0);
      report.set_load(1);
      return Deal(one, DealingFor(step));
    }
    THRESHER_RETURN_IF_ERROR(CollectAll(step, step.gradient, rule));
    report.set_load(step.scan.count);
    return step.backend->Deal(DealingFor(step));
  }
};

class FixedThreshold final : public AboveThreshold {
 public:
  explicit FixedThreshold(double threshold) : AboveThreshold(Traits()), threshold_(threshold) {}

  Plan FirstPlan(const JobShape& shape) const override {
    return {threshold_, {0, shape.num_grains()}};
  }

 private:
  double threshold_;
};

class Micro : public AboveThreshold {
 public:
  Micro() : AboveThreshold({.partitioned = true, .steered = true}) {}

  Plan FirstPlan(const JobShape& shape) const override {
    return {FirstThreshold(shape.TargetCount(0)),
            EvenBounds(shape.num_grains(), shape.world_size())};
  }
};

class ExDyna final : public Micro {
 public:
  Plan FirstPlan(const JobShape& shape) const override {
    const Blocks blocks(shape.num_grains());
    Plan plan = {Micro::FirstPlan(shape).threshold, EvenBounds(blocks.count, shape.world_size())};
    for (uint64_t& bound : plan.bounds) bound *= blocks.size;
    plan.bounds.back() = shape.num_grains();
    return plan;
  }
};

}  // namespace

MethodOr MakeThreshold(MethodOptions& options, wire::JobSpec& spec) {
  const uint64_t target = JobShape("", spec).TargetCount(spec.warmup_steps());
  const double threshold = options.Number("threshold", FirstThreshold(target), 0, 1e38);
  return WithSharedSelection(std::make_unique<FixedThreshold>(threshold), spec);
}

MethodOr MakeMicro(MethodOptions& /*options*/, wire::JobSpec& spec) {
  return WithSharedSelection(std::make_unique<Micro>(), spec);
}

MethodOr MakeExDyna(MethodOptions& options, wire::JobSpec& spec) {
  options.Choice("balance", {"neighbour", "prefix"});  // For the controller.
  return WithSharedSelection(std::make_unique<ExDyna>(), spec);
}

}  // namespace thresher
