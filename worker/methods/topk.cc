// Every rank picks its own k largest, so the selection grows with the number of ranks.
#include "common/status.h"
#include "worker/methods/method.h"
#include "worker/step/picker.h"

namespace thresher {
namespace {

class TopK final : public Picker {
 public:
  TopK() : Picker(Traits()) {}

  Picks Pick(Step& step, wire::LoadReport& report) override {
    THRESHER_RETURN_IF_ERROR(
        step.backend->KeepLargest(step.gradient, {0, step.shape.num_grains()}, step.target()));
    THRESHER_ASSIGN_OR_RETURN(std::vector<CodedList> picks, step.backend->Deal(DealingFor(step)));
    for (const CodedList& list : picks) report.set_load(report.load() + list.size());
    return picks;
  }
};

}  // namespace

MethodOr MakeTopK(MethodOptions& /*options*/, wire::JobSpec& spec) {
  return WithSharedSelection(std::make_unique<TopK>(), spec);
}

}  // namespace thresher
