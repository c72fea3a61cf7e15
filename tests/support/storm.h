// A job under random faults, with its invariants checked at each event.
#pragma once

#include <cstdint>
#include <ostream>

#include "absl/status/status.h"
#include "tests/support/methods.h"

namespace thresher::test {

// The seed decides the job's shape and all that happens to it. Returns the first broken invariant.
// Writes each event to `trace`, if there is one.
absl::Status RunStorm(const Variant& variant, uint64_t seed, std::ostream* trace = nullptr);

}  // namespace thresher::test
