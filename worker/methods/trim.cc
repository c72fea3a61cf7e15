// The owner's side of `trim`: sends enough candidates that the shards can keep exactly k.
#include "worker/methods/trim.h"

#include <algorithm>
#include <cmath>

#include "common/status.h"
#include "common/wire/codec.h"
#include "worker/methods/method.h"
#include "worker/step/picker.h"

namespace thresher {
namespace trim {

Quota::Quota(const JobShape& shape, uint64_t k, float share) {
  const auto part_of = [&](uint64_t total) {
    if (share == 0) return (total + shape.world_size() - 1) / shape.world_size();
    return static_cast<uint64_t>(std::ceil(share * static_cast<double>(total)));
  };
  const uint64_t shards = shape.num_shards();
  uint64_t spare = (k + 3) / 4;
  if (shards > 1) {
    // A shard's count of candidates varies like a Poisson count. For a small k, a quarter more
    // does not cover that; four standard deviations do.
    const auto deviation = static_cast<uint64_t>(std::sqrt(static_cast<double>(k * shards)));
    spare = std::max(spare, 4 * deviation + 8 * shards);
  }
  least = part_of(k + spare);
  // A lone worker reports as many as one of two, which is what a GPU's scratch memory is sized for.
  reported = std::max({k, std::min(2 * k, part_of(4 * k)), least});
  // Beside grains or narrow values, picks would be much of the traffic. So there are fewer, which
  // also bounds a step's bytes, and their magnitudes are 4% apart.
  const bool lean = shape.grain() > 1 || IsNarrow(shape.wire());
  sent = lean ? std::max({least, part_of(3 * k) / 2, share == 0 ? k / 4 : 0}) : reported;
  key_shift = lean ? 4 : 0;
}

namespace {

class Trim final : public Picker {
 public:
  Trim() : Picker({.partitioned = true, .shuffle_owners = true, .steered = true}) {}

  Plan FirstPlan(const JobShape& shape) const override {
    return {0, EvenBounds(shape.num_grains(), shape.world_size())};
  }

  ScanRule Rule(const Step& step) const override {
    const Assignment& assignment = step.progress.assignment;
    const auto threshold = static_cast<float>(assignment.threshold);
    // Everything passes a threshold of 0, so there is no need to look.
    return {threshold > 0 ? assignment.partition : Range{}, threshold,
            2 * Quota(step.shape, step.target(), step.progress.share).reported};
  }

  Picks Pick(Step& step, wire::LoadReport& report) override {
    Backend& backend = *step.backend;
    const Range partition = step.progress.assignment.partition;
    const Quota quota(step.shape, step.target(), step.progress.share);
    const uint64_t load = Rule(step).threshold > 0 ? step.scan.count : partition.size();
    const uint64_t count =
        std::clamp(load, std::min(quota.least, partition.size()), quota.reported);
    THRESHER_RETURN_IF_ERROR(backend.KeepLargest(step.gradient, partition, count));
    THRESHER_ASSIGN_OR_RETURN(const CandidateSummary summary, backend.Summarise());
    if (summary.count > quota.sent) {
      THRESHER_RETURN_IF_ERROR(backend.KeepLargest(step.gradient, partition, quota.sent));
    }
    report.set_load(load);
    report.set_candidates(summary.count);
    report.mutable_magnitudes()->Add(summary.keys.begin(), summary.keys.end());
    // Zeros only fill the quota, always from the left, and must not draw the boundaries there.
    report.set_nonzero_candidates(summary.nonzero);
    for (const uint64_t index : summary.positions) report.add_positions(index - partition.begin);
    return backend.Deal(DealingFor(step, quota.key_shift));
  }
};

}  // namespace
}  // namespace trim

MethodOr MakeTrim(MethodOptions& /*options*/, wire::JobSpec& spec) {
  return WithSharedSelection(std::make_unique<trim::Trim>(), spec);
}

}  // namespace thresher
