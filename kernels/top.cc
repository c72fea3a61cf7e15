#include "kernels/top.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "common/hash.h"
#include "common/status.h"

namespace thresher {
namespace {

// A sample is sized to hold about this many of the top values, which places the cut within 12%.
constexpr uint64_t kHitsWanted = 64;
constexpr uint64_t kLargestSample = uint64_t{1} << 16;

uint64_t CapacityFor(uint64_t count) { return 3 * count + 4096; }

float NthLargest(std::vector<float> values, size_t index) {
  const auto nth = values.begin() + static_cast<ptrdiff_t>(index);
  std::nth_element(values.begin(), nth, values.end(), std::greater());
  return *nth;
}

// A threshold that very likely has somewhat more than `count` values at or above it.
absl::StatusOr<float> GuessThreshold(Backend& backend, const Gradient& gradient, Range range,
                                     uint64_t count) {
  if (range.size() <= CapacityFor(count)) return 0.0F;
  const uint64_t size =
      std::min({kHitsWanted * range.size() / count, kLargestSample, range.size() / 16});
  std::vector<uint64_t> indices(size);
  for (uint64_t i = 0; i < size; ++i) {
    const Range cell = EvenPart(range.size(), size, i);
    indices[i] = range.begin + cell.begin + Mix(i) % cell.size();
  }
  std::vector<float> sample(size);
  THRESHER_RETURN_IF_ERROR(backend.Gather(gradient, {indices}, WireType::kFloat32, sample.data()));
  for (float& value : sample) value = Magnitude(value);
  const auto hits = static_cast<double>(MulDiv(size, count, range.size()));
  const auto rank = static_cast<size_t>(hits + 4 * std::sqrt(hits) + 8);
  return rank < size ? NthLargest(std::move(sample), rank) : 0.0F;
}

// Collects the top `count` among values of at least `threshold`, window by window from the left.
// A window that overflows is narrowed. Once `top` is full, only a larger value can enter it.
absl::Status Sweep(Backend& backend, const Gradient& gradient, Range range, uint64_t count,
                   float threshold, Candidates& top) {
  const uint64_t capacity = CapacityFor(count);
  ScanResult found;
  top.clear();
  for (uint64_t width = range.size(); !range.empty();) {
    const Range window = Intersect(range, {range.begin, range.begin + width});
    THRESHER_RETURN_IF_ERROR(ScanRange(backend, gradient, {window, threshold, capacity}, found));
    if (found.count > capacity) {
      width = std::max(capacity, MulDiv(window.size(), capacity, 2 * found.count));
      continue;
    }
    top.Append(found.candidates, 0, found.count);
    if (top.size() >= count) {
      KeepLargest(count, top);
      threshold = std::nextafter(std::ranges::min(top.magnitudes), INFINITY);
    }
    range.begin = window.end;
    if (2 * found.count <= capacity) width = 2 * window.size();
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ScanRange(Backend& backend, const Gradient& gradient, const ScanRule& rule,
                       ScanResult& result) {
  std::vector<Piece> parts;
  gradient.ForEachPart(rule.range, [&](const Piece& part) { parts.push_back(part); });
  THRESHER_RETURN_IF_ERROR(backend.BeginScan(rule));
  THRESHER_RETURN_IF_ERROR(backend.Scan({parts, gradient.scaling}));
  return backend.FinishScan(result);
}

void KeepLargest(uint64_t count, Candidates& candidates) {
  if (count >= candidates.size()) return;
  if (count == 0) return candidates.clear();
  std::vector<float>& magnitudes = candidates.magnitudes;
  const float cut = NthLargest(magnitudes, count - 1);
  uint64_t ties = count;
  for (const float magnitude : magnitudes) ties -= magnitude > cut ? 1 : 0;
  size_t kept = 0;
  for (size_t i = 0; i < candidates.size(); ++i) {
    const bool tie = magnitudes[i] == cut && ties > 0;
    const bool keep = tie || magnitudes[i] > cut;
    candidates.indices[kept] = candidates.indices[i];
    magnitudes[kept] = magnitudes[i];
    ties -= tie ? 1 : 0;
    kept += keep ? 1 : 0;
  }
  candidates.indices.resize(kept);
  magnitudes.resize(kept);
}

absl::Status Top(Backend& backend, const Gradient& gradient, Range range, uint64_t count,
                 Candidates& top) {
  top.clear();
  count = std::min(count, range.size());
  if (count == 0) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(const float guess, GuessThreshold(backend, gradient, range, count));
  THRESHER_RETURN_IF_ERROR(Sweep(backend, gradient, range, count, guess, top));
  return top.size() == count ? absl::OkStatus() : Sweep(backend, gradient, range, count, 0, top);
}

}  // namespace thresher
