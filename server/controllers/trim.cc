// The controller of `trim`: aims the threshold at 2k candidates and evens out the partitions.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "common/values.h"
#include "server/controllers/controller.h"

namespace thresher {
namespace {

// A magnitude, and how many candidates it stands for.
struct Sample {
  double magnitude;
  double weight;
};

// The nonzero candidates of all owners, from the largest down.
std::vector<Sample> MergeMagnitudes(const Loads& loads) {
  std::vector<Sample> samples;
  for (const wire::LoadReport& report : loads.reports) {
    for (const uint32_t key : report.magnitudes()) {
      if (key == 0) continue;
      samples.push_back(
          {FromKey(key), static_cast<double>(report.candidates()) / report.magnitudes_size()});
    }
  }
  std::ranges::stable_sort(samples, std::greater(), &Sample::magnitude);
  return samples;
}

// The shortest prefix that stands for `count` candidates, or nothing if there are fewer.
std::span<const Sample> Largest(std::span<const Sample> samples, double count) {
  for (size_t i = 0; i < samples.size(); ++i) {
    count -= samples[i].weight;
    if (count < 1e-6) return samples.first(i + 1);
  }
  return {};
}

double WantedThreshold(std::span<const Sample> samples, double target) {
  if (const auto top = Largest(samples, 2 * target); !top.empty()) return top.back().magnitude;
  std::span<const Sample> top = Largest(samples, target);
  if (top.empty()) top = samples;
  // Hill's estimate of the tail says how far the threshold must fall to double the count.
  const double smallest = top.back().magnitude;
  double sum = 0;
  double weight = 0;
  for (const Sample& sample : top) {
    sum += sample.weight * std::log(sample.magnitude / smallest);
    weight += sample.weight;
  }
  return smallest * std::exp2(-std::clamp(sum / weight, 0.05, 0.5));
}

double NextThreshold(const Loads& loads) {
  const double present = loads.plan.threshold;
  const std::vector<Sample> samples = MergeMagnitudes(loads);
  if (samples.empty()) return present;  // Zeros say nothing about the scale.
  const double wanted = WantedThreshold(samples, static_cast<double>(loads.next_target));
  const bool near = wanted <= 2 * present && present <= 2 * wanted;
  // Rounding to float hides last-bit differences between the shards' maths libraries.
  return std::max(static_cast<float>(near ? std::sqrt(wanted * present) : wanted),
                  std::numeric_limits<float>::min());
}

// Where the owner's candidate number `rank` lies, counting the nonzero ones from the left.
uint64_t PositionOf(const wire::LoadReport& report, uint64_t rank) {
  const uint64_t last = report.nonzero_candidates() - 1;
  const uint64_t scaled = rank * static_cast<uint64_t>(report.positions_size() - 1);
  const int left = last == 0 ? 0 : static_cast<int>(scaled / last);
  uint64_t offset = report.positions(left);
  if (left + 1 < report.positions_size() && last > 0) {
    offset += MulDiv(report.positions(left + 1) - offset, scaled % last, last);
  }
  return report.assignment().begin() + offset;
}

uint64_t Towards(uint64_t from, uint64_t to) { return (4 * from + to + 2) / 5; }

// Moves each boundary a fifth of the way to the matching quantile of the candidates' positions.
std::vector<uint64_t> NextBounds(const Loads& loads) {
  std::vector<uint64_t> bounds = loads.plan.bounds;
  const uint32_t parts = loads.plan.num_partitions();
  if (!loads.even) {
    const std::vector<uint64_t> even = EvenBounds(bounds.back(), parts);
    std::ranges::transform(bounds, even, bounds.begin(), Towards);
    return bounds;
  }
  uint64_t total = 0;
  for (const wire::LoadReport& report : loads.reports) total += report.nonzero_candidates();
  if (total == 0) return bounds;
  size_t owner = 0;
  uint64_t before = 0;
  for (uint32_t p = 1; p < parts; ++p) {
    const uint64_t rank = total * p / parts;
    while (before + loads.reports[owner].nonzero_candidates() <= rank) {
      before += loads.reports[owner++].nonzero_candidates();
    }
    bounds[p] = Towards(bounds[p], PositionOf(loads.reports[owner], rank - before));
  }
  return bounds;
}

class TrimController final : public Controller {
 public:
  Plan NextPlan(const Loads& loads) const override {
    return {NextThreshold(loads), NextBounds(loads)};
  }
};

}  // namespace

ControllerOr MakeTrimController(const wire::JobSpec& /*spec*/) {
  return std::make_unique<TrimController>();
}

}  // namespace thresher
