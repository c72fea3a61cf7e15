// Applies a result to a replica's arrays in host memory.
#pragma once

#include <span>

#include "kernels/gradient.h"
#include "kernels/sharing.h"

namespace thresher {

// For runs of `length` values that all lie in `piece`, and that have at most kMostStripeValues in
// all. `sharing` may lack e if it holds the weights.
void ShareRuns(const Sharing& sharing, const Piece& piece, std::span<const uint64_t> starts,
               size_t length, const float* taken, const float* means);

}  // namespace thresher
