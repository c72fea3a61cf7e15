// MiCRO (Yoon and Oh, HiPC 2023): fixed partitions, and a threshold moved in small steps.
#include <algorithm>

#include "server/controllers/controller.h"

namespace thresher {
namespace {

class MicroController final : public Controller {
 public:
  Plan NextPlan(const Loads& loads) const override {
    return {NudgeThreshold(loads), loads.plan.bounds};
  }
};

}  // namespace

double NudgeThreshold(const Loads& loads) {
  uint64_t picked = 0;
  for (const wire::LoadReport& report : loads.reports) picked += report.load();
  const double ratio = static_cast<double>(picked) / static_cast<double>(loads.target);
  const double factor = ratio > 1.1 ? 1.005 : (ratio > 0.909 ? 1.00125 : 0.995);
  return std::clamp(loads.plan.threshold * factor, 0x1p-126, 0x1p127);
}

ControllerOr MakeMicroController(const wire::JobSpec& /*spec*/) {
  return std::make_unique<MicroController>();
}

}  // namespace thresher
