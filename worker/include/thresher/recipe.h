// The optimizer settings that suit sparse averaging. See docs/reference/register.md.
//
// What a worker holds back arrives late, and momentum makes it later still. These functions take
// the settings that work for dense training, and cut that delay. Apply them to what your schedule
// gives at each step, and save the dense settings.
#pragma once

#include <algorithm>

#include "thresher/options.h"

namespace thresher {

// What the hook for PyTorch takes, unless it is given a format.
inline constexpr double kHookCompression = 150;

struct OptimizerSettings {
  double learning_rate = 0;
  double momentum = 0;    // For Adam, beta1. At least 0 and below 1.
  bool nesterov = false;  // For SGD only.
};

namespace recipe_internal {

// A dense exchange holds nothing back, and mild momentum remembers too few steps to matter.
inline bool Applies(const OptimizerSettings& dense, const ClientOptions& options) {
  return DensityOf(options) < 1 && options.method != "dense" && dense.momentum >= 0.5;
}

}  // namespace recipe_internal

// For SGD as PyTorch defines it:
//   velocity = momentum * velocity + gradient
//   weights -= learning_rate * (nesterov ? gradient + momentum * velocity : velocity)
inline OptimizerSettings AdaptSgd(const OptimizerSettings& dense, const ClientOptions& options) {
  if (!recipe_internal::Applies(dense, options)) return dense;
  OptimizerSettings adapted = dense;
  adapted.nesterov = true;
  if (DensityOf(options) <= 0.01 && dense.momentum > 0.7) {
    // Values come so late that looking ahead is not enough. Steps become 2/3 as long as they were.
    adapted.momentum = 0.7;
    adapted.learning_rate *= std::max(1.0, 0.2 / (1 - dense.momentum));
  }
  return adapted;
}

// For Adam and AdamW.
inline OptimizerSettings AdaptAdam(const OptimizerSettings& dense, const ClientOptions& options) {
  if (!recipe_internal::Applies(dense, options)) return dense;
  return {.learning_rate = 2 * dense.learning_rate};
}

}  // namespace thresher
