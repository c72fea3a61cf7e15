// The sum of two sparse vectors.
#pragma once

#include "common/pairs.h"

namespace thresher {

// `sum`, which is neither `a` nor `b`, gets every index of both, and AddFinite where they meet.
void Merge(const Pairs& a, const Pairs& b, Pairs& sum);

}  // namespace thresher
