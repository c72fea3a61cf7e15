#include "server/controllers/controller.h"

#include <array>

#include "common/status.h"

namespace thresher {
namespace {

struct Entry {
  absl::string_view method;
  wire::Scheme::Picking picking;
  ControllerOr (*make)(const wire::JobSpec&);
};

constexpr std::array kControllers = {
    Entry{"trim", wire::Scheme::PICKING_PARTITIONED, MakeTrimController},
    Entry{"exdyna", wire::Scheme::PICKING_PARTITIONED, MakeExDynaController},
    Entry{"micro", wire::Scheme::PICKING_PARTITIONED, MakeMicroController},
    Entry{"importance", wire::Scheme::PICKING_ANYWHERE, MakeImportanceController},
};

}  // namespace

ControllerOr MakeController(const wire::JobSpec& spec) {
  if (!spec.scheme().steered()) return nullptr;
  for (const Entry& entry : kControllers) {
    if (entry.method == spec.method() && entry.picking == spec.scheme().picking()) {
      return entry.make(spec);
    }
  }
  return Invalid("this shard has no controller for method %s", Quote(spec.method()));
}

}  // namespace thresher
