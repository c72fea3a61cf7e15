#include "server/controllers/controller.h"

#include <array>

#include "common/status.h"

namespace thresher {
namespace {

struct Entry {
  absl::string_view method;
  ControllerOr (*make)(const wire::JobSpec&);
};

constexpr std::array kControllers = {
    Entry{"trim", MakeTrimController},
    Entry{"exdyna", MakeExDynaController},
    Entry{"micro", MakeMicroController},
};

}  // namespace

ControllerOr MakeController(const wire::JobSpec& spec) {
  if (spec.density() == 1) return nullptr;
  for (const Entry& entry : kControllers) {
    if (entry.method == spec.method()) return entry.make(spec);
  }
  return Invalid("this shard has no controller for method %s; it may be an older release",
                 Quote(spec.method()));
}

}  // namespace thresher
