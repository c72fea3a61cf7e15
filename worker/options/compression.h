// From the option `compression` to a density, a grain and a wire type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/job/job_spec.h"
#include "thresher/options.h"

namespace thresher {

// What `compression` is measured against: an fp32 value up, and one down.
inline constexpr double kDenseBytesPerValue = 8;

// Sets the format that suits the spec's compression, at the highest density that meets it. The
// spec's tensors, servers and world size are valid. Returns false if headers leave too little room,
// as they do for a tiny model: values and indices alone then meet it.
bool MeetCompression(wire::JobSpec& spec, size_t name_bytes);

// With an automatic compression: the density of the first round, and that above which more bytes do
// not help a model.
inline constexpr double kFirstSteeredDensity = 0.0625;
inline constexpr double kHighestSteeredDensity = 0.25;
// Replaces an automatic compression by its format, with the highest density.
void SetSteeredFormat(ClientOptions& options);

// The spec that `compression` gives a model of one tensor.
wire::JobSpec SpecFor(uint64_t num_values, uint32_t world_size, uint32_t num_shards,
                      double compression);

}  // namespace thresher
