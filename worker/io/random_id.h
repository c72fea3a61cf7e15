// A worker's incarnation, or a follower's id.
#pragma once

#include <cstdint>
#include <random>

#include "common/job/position.h"

namespace thresher {

inline uint64_t RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(kTheShard + 1)(device);
}

}  // namespace thresher
