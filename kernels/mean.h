// The shard's sum.
#pragma once

#include <cstdint>
#include <span>

#include "common/range.h"
#include "common/values.h"

namespace thresher {

// Adds `count` values of each input in fp32, in the order given, divides by the number of inputs
// and rounds to the wire type. A sum that overflows is redone in double, so finite inputs give a
// finite mean. Returns false, with `out` unspecified, if an input holds Inf or NaN, or a block
// that is not valid. A narrow type is summed in whole blocks.
bool Mean(std::span<const void* const> inputs, uint64_t count, WireType wire, void* out);

// How an input counts in a WeightedMean.
struct Term {
  float weight;   // What it is multiplied by.
  float portion;  // Of the result, where the inputs agree. The portions add up to 1.
};

// Like Mean, with a term for each input, or none if they count alike. Unless `most_gain` is 0, it
// lengthens each 32 of the means by how much the inputs differ there. The factor is 1 where they
// agree. It grows with the ratio of their root mean square to the means', and reaches `most_gain`
// where they are independent. Overflows saturate.
bool WeightedMean(std::span<const void* const> inputs, std::span<const Term> terms, uint64_t count,
                  WireType wire, float most_gain, void* out);

// Mean in a wide type for the positions in `range`, without vector instructions.
template <typename W>
bool ScalarMean(std::span<const void* const> inputs, Range range, W* out) {
  for (uint64_t i = range.begin; i < range.end; ++i) {
    const auto mean_as = [&]<typename Sum>(Sum) {
      Sum sum = ToFloat(static_cast<const W*>(inputs[0])[i]);
      for (const void* input : inputs.subspan(1)) sum += ToFloat(static_cast<const W*>(input)[i]);
      return static_cast<float>(sum / static_cast<Sum>(inputs.size()));
    };
    float mean = mean_as(float{});
    if (!IsFinite(mean)) mean = mean_as(double{});
    if (!IsFinite(mean)) return false;
    out[i] = RoundTo<W>(mean);
  }
  return true;
}

}  // namespace thresher
