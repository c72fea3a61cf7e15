// The optimizer settings that suit sparse averaging. See docs/training.md.
//
// What a worker holds back already acts as momentum, and more of it after the exchange harms the
// model. These functions take the settings that work for dense training, drop the momentum and
// raise the rate. Apply them to what your schedule gives at each step, and save the dense settings.
#pragma once

#include <algorithm>

#include "thresher/options.h"

namespace thresher {

struct OptimizerSettings {
  double learning_rate = 0;
  double momentum = 0;  // For Adam, beta1. At least 0 and below 1.
};

namespace recipe_internal {

// A dense exchange holds nothing back, and mild momentum remembers too few steps to matter.
inline bool Applies(const OptimizerSettings& dense, const ClientOptions& options) {
  return options.density < 1 && options.method != "dense" && dense.momentum >= 0.5;
}

}  // namespace recipe_internal

// For velocity = momentum * velocity + gradient; weights -= learning_rate * velocity.
inline OptimizerSettings AdaptSgd(const OptimizerSettings& dense, const ClientOptions& options) {
  if (!recipe_internal::Applies(dense, options)) return dense;
  // Momentum makes the steps 1 / (1 - momentum) times as long. The rate takes over a share of that.
  return {.learning_rate = dense.learning_rate * std::max(1.0, 0.4 / (1 - dense.momentum))};
}

// For Adam and AdamW.
inline OptimizerSettings AdaptAdam(const OptimizerSettings& dense, const ClientOptions& options) {
  if (!recipe_internal::Applies(dense, options)) return dense;
  return {.learning_rate = 2 * dense.learning_rate};
}

}  // namespace thresher
