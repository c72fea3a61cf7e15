// The back end for gradients in the memory of a CUDA device.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace thresher {

// Fails, with the reason, if this build, this machine or that device cannot do it.
absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(uint64_t vector_size, int device);

}  // namespace thresher
