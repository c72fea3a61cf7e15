#include "worker/methods/deft_plan.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>

namespace thresher::deft {
namespace {

// Ties stay in their order.
template <typename T>
std::vector<size_t> FromLargestDown(std::span<const T> keys) {
  std::vector<size_t> order(keys.size());
  std::iota(order.begin(), order.end(), size_t{0});
  std::ranges::stable_sort(order, std::greater(), [&](size_t j) { return keys[j]; });
  return order;
}

}  // namespace

std::vector<Range> Segments(const Layout& layout, uint32_t world_size) {
  const size_t count = layout.tensors().size();
  const uint64_t vector_size = layout.RangeOf(count - 1).end;
  std::vector<Range> segments;
  for (size_t tensor = 0; tensor < count; ++tensor) {
    const Range range = layout.RangeOf(tensor);
    const uint32_t parts = range.size() * world_size > vector_size ? world_size : 1;
    for (uint32_t p = 0; p < parts; ++p) {
      const Range part = EvenPart(range.size(), parts, p);
      if (!part.empty()) segments.push_back({range.begin + part.begin, range.begin + part.end});
    }
  }
  return segments;
}

std::vector<uint64_t> Quotas(std::span<const Range> segments, std::span<const float> norms,
                             uint64_t target) {
  auto remaining = static_cast<double>(target);
  double weight = std::accumulate(norms.begin(), norms.end(), 0.0);
  std::vector<uint64_t> quotas(segments.size());
  for (const size_t j : FromLargestDown(norms)) {
    const double share = weight > 0 ? std::trunc(remaining * (norms[j] / weight)) : 0;
    const double quota = std::clamp(share, 1.0, static_cast<double>(segments[j].size()));
    quotas[j] = static_cast<uint64_t>(quota);
    remaining -= quota;
    weight -= norms[j];
  }
  return quotas;
}

Packing Pack(std::span<const Range> segments, std::span<const uint64_t> quotas,
             uint32_t world_size) {
  Packing packing = {std::vector<std::vector<size_t>>(world_size), {}};
  std::vector<double> costs;
  for (size_t j = 0; j < segments.size(); ++j) {
    if (quotas[j] == segments[j].size()) packing.common.push_back(j);
    costs.push_back(static_cast<double>(segments[j].size()) *
                    std::log2(static_cast<double>(std::max<uint64_t>(2, quotas[j]))));
  }
  using Bin = std::pair<double, uint32_t>;  // Its total, and its number.
  std::priority_queue<Bin, std::vector<Bin>, std::greater<>> lightest;
  for (uint32_t bin = 0; bin < world_size; ++bin) lightest.emplace(0, bin);
  for (const size_t j : FromLargestDown<double>(costs)) {
    if (quotas[j] == segments[j].size()) continue;
    const auto [total, bin] = lightest.top();
    lightest.pop();
    lightest.emplace(total + costs[j], bin);
    packing.bins[bin].push_back(j);
  }
  return packing;
}

}  // namespace thresher::deft
