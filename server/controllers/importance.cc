// Steers the base threshold of `importance` to the density that the job asks for.
#include <algorithm>
#include <cmath>

#include "server/controllers/controller.h"

namespace thresher {
namespace {

class ImportanceController final : public Controller {
 public:
  // Marks fall about in inverse proportion to the threshold. Near the target, going half the way
  // keeps the noise of the draws from being passed on.
  Plan NextPlan(const Loads& loads) const override {
    const auto has_values = [](const wire::LoadReport& report) { return report.candidates() > 0; };
    if (std::ranges::none_of(loads.reports, has_values)) return loads.plan;
    const double ratio =
        static_cast<double>(loads.selected) / static_cast<double>(loads.next_target);
    const double factor =
        ratio >= 0.5 && ratio <= 2 ? std::sqrt(ratio) : std::clamp(ratio, 1.0 / 16, 16.0);
    return {std::clamp(loads.plan.threshold * factor, 0x1p-100, 0x1p100), loads.plan.bounds};
  }
};

}  // namespace

ControllerOr MakeImportanceController(const wire::JobSpec& /*spec*/) {
  return std::make_unique<ImportanceController>();
}

}  // namespace thresher
