// Makes each method.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "worker/methods/options.h"
#include "worker/step/method.h"

namespace thresher {

using MethodOr = absl::StatusOr<std::unique_ptr<Method>>;

// The method that `spec` names. Checks its options, fills in their defaults, and sets the scheme.
// At density 1 every method is `dense`.
MethodOr MakeMethod(wire::JobSpec& spec);

// Each reads its options, and sets the scheme in `spec`.
MethodOr MakeDeft(MethodOptions& options, wire::JobSpec& spec);
MethodOr MakeExDyna(MethodOptions& options, wire::JobSpec& spec);
MethodOr MakeImportance(MethodOptions& options, wire::JobSpec& spec);
MethodOr MakeMicro(MethodOptions& options, wire::JobSpec& spec);
MethodOr MakeSparDl(MethodOptions& options, wire::JobSpec& spec);
MethodOr MakeThreshold(MethodOptions& options, wire::JobSpec& spec);
MethodOr MakeTopK(MethodOptions& options, wire::JobSpec& spec);
MethodOr MakeTrim(MethodOptions& options, wire::JobSpec& spec);

}  // namespace thresher
