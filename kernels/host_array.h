// A long array in host memory.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace thresher {

// Zeros, which take memory only once they are written. `what` names them in the error.
absl::StatusOr<std::shared_ptr<void>> MapZeros(uint64_t size_bytes, absl::string_view what);

}  // namespace thresher
