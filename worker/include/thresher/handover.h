// How a program gives the rest of its state to the newcomers of an elastic job.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace thresher {

// Each is optional, runs on the program's thread within a call of the replica, and must not call
// the replica.
struct Handover {
  enum class Part : uint8_t {
    // With updates: what is large, and may be some steps old. The job goes on while it travels.
    kBulk,
    // With updates: what is small and depends on the step, such as a schedule.
    kStep,
    // With gradients: both of those, and the optimizer's state.
    kWhole,
  };

  // `note` is what the newcomer's `describe` gave, or empty for a keeper, which needs all. The
  // state is taken within a step, and the newcomer's loop begins with that step, so advance a
  // schedule after AfterStep.
  std::function<absl::StatusOr<std::string>(Part part, absl::string_view note)> save;
  // The weights are in place by then.
  std::function<absl::Status(Part part, absl::string_view bytes)> load;
  // A short account of state that `save` can leave out where it is equal.
  // Workers start as equals only if it is.
  std::function<absl::StatusOr<std::string>()> describe;
};

}  // namespace thresher
