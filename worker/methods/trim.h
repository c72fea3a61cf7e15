// How many candidates an owner sends with `trim`, in grains.
#pragma once

#include <cstdint>

#include "common/job/job_spec.h"

namespace thresher::trim {

struct Quota {
  // For a step that selects `k`, and an owner with that share of the job's work, or 0 if all have
  // the same.
  Quota(const JobShape& shape, uint64_t k, float share = 0);

  uint64_t least;
  uint64_t reported;   // The most that its report describes.
  uint64_t sent;       // The most that go to the shards.
  uint32_t key_shift;  // See Dealing.
};

}  // namespace thresher::trim
