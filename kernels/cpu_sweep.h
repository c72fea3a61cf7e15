// A replica's passes over weights in host memory.
#pragma once

#include <span>

#include "kernels/gradient.h"
#include "kernels/sharing.h"

namespace thresher {

// Backend::SweepWeights for the values in `share`, which cuts no block.
Survey SweepRange(Sweep sweep, const Sharing& sharing, std::span<const Piece> weights, Range share);

}  // namespace thresher
