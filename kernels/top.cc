#include "kernels/top.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>

#include "common/hash.h"
#include "common/status.h"

namespace thresher {
namespace {

// A sample is sized to hold about this many of the top values, which places the cut within 12%.
constexpr uint64_t kHitsWanted = 64;
constexpr uint64_t kLargestSample = uint64_t{1} << 16;

uint64_t CapacityFor(uint64_t count) { return 3 * count + 4096; }

// A scan at this threshold finds all but the zeros.
constexpr float kLowestThreshold = std::numeric_limits<float>::denorm_min();

float NthLargest(std::span<const float> values, size_t index) {
  std::vector<float> magnitudes(values.size());
  std::ranges::transform(values, magnitudes.begin(), Magnitude);
  const auto nth = magnitudes.begin() + static_cast<ptrdiff_t>(index);
  std::nth_element(magnitudes.begin(), nth, magnitudes.end(), std::greater());
  return *nth;
}

// Calls visit(i, is_among_largest) for each of `values`, in order. 0 < count <= size.
template <typename Visitor>
void Rank(std::span<const float> values, uint64_t count, Visitor visit) {
  const float cut = NthLargest(values, count - 1);
  uint64_t ties = count;
  for (const float value : values) ties -= Magnitude(value) > cut ? 1U : 0U;
  for (size_t i = 0; i < values.size(); ++i) {
    const bool tie = Magnitude(values[i]) == cut && ties > 0;
    ties -= tie ? 1 : 0;
    visit(i, tie || Magnitude(values[i]) > cut);
  }
}

// `total` is the size of all the ranges that are sampled together.
uint64_t SampleSize(TopRequest request, uint64_t total) {
  const uint64_t size = request.range.size();
  if (request.count == 0 || size <= 3 * std::min(request.count, size) + 256) return 0;
  // A sample of less than 4 * sqrt(size) costs more in extra candidates than it saves.
  const auto root = static_cast<uint64_t>(4 * std::sqrt(static_cast<double>(size)));
  const uint64_t allowed = std::max(MulDiv(kLargestSample, size, total), root);
  return std::min({kHitsWanted * size / request.count, allowed, size / 16});
}

struct Guess {
  float threshold = kLowestThreshold;  // Very likely passes somewhat more than the count.
  uint64_t room = 0;                   // And very likely no more than this.
};

Guess GuessFrom(std::span<const float> sample, TopRequest request) {
  const uint64_t size = request.range.size();
  if (sample.empty()) return {.room = request.count == 0 ? 0 : size};
  const auto hits = static_cast<double>(MulDiv(sample.size(), request.count, size));
  const auto rank = static_cast<size_t>(hits + 4 * std::sqrt(hits) + 8);
  if (rank >= sample.size()) return {.room = size};
  return {std::max(NthLargest(sample, rank), kLowestThreshold),
          std::min(size, MulDiv(2 * rank + 16, size, sample.size()))};
}

absl::StatusOr<std::vector<Guess>> GuessThresholds(Backend& backend, const Gradient& gradient,
                                                   std::span<const TopRequest> requests) {
  uint64_t total = 0;
  for (const TopRequest& request : requests) total += request.range.size();
  std::vector<uint64_t> indices;
  for (const TopRequest& request : requests) {
    const uint64_t size = SampleSize(request, total);
    for (uint64_t i = 0; i < size; ++i) {
      const Range cell = EvenPart(request.range.size(), size, i);
      indices.push_back(request.range.begin + cell.begin + Mix(i) % cell.size());
    }
  }
  const size_t grain = backend.grain();
  std::vector<float> samples(indices.size() * grain);
  THRESHER_RETURN_IF_ERROR(backend.Gather(gradient, Selection::Of(indices, backend.num_grains()),
                                          WireType::kFloat32, samples.data()));
  for (size_t i = 0; i < indices.size(); ++i) {
    samples[i] = GrainMagnitude(&samples[i * grain], grain);
    gradient.ForEachPart(backend.ValuesOf({indices[i], indices[i] + 1}), [&](const Piece& part) {
      samples[i] = Saturate(samples[i] * part.boost, kLargest<float>);
    });
  }
  std::vector<Guess> guesses;
  std::span<const float> rest = samples;
  for (const TopRequest& request : requests) {
    const uint64_t size = SampleSize(request, total);
    guesses.push_back(GuessFrom(rest.first(size), request));
    rest = rest.subspan(size);
  }
  return guesses;
}

// `nonzero` holds every grain of the range that is not zero, and fewer than are wanted.
Candidates FillWithZeros(const Backend& backend, const Gradient& gradient, TopRequest request,
                         const Candidates& nonzero) {
  Candidates top;
  uint64_t missing = request.count - nonzero.size();
  uint64_t next = request.range.begin;
  const auto fill_up_to = [&](uint64_t end) {
    if (missing == 0) return;
    gradient.ForEachPart(backend.ValuesOf({next, end}), [&](const Piece& part) {
      const Range grains = part.idle ? Range{} : backend.GrainsOf(part);
      for (uint64_t i = grains.begin; i < grains.end && missing > 0; ++i, --missing) top.Add(i, 0);
    });
    next = end + 1;
  };
  nonzero.ForEach([&](uint64_t index, float magnitude) {
    fill_up_to(index);
    top.Add(index, magnitude);
  });
  fill_up_to(request.range.end);
  return top;
}

// Collects the top `count` among grains of at least `threshold`, window by window from the left.
// A window that overflows is narrowed. Once the top is full, only a larger grain can enter it.
absl::StatusOr<Candidates> TopByWindows(Backend& backend, const Gradient& gradient, Range range,
                                        uint64_t count, float threshold) {
  const uint64_t capacity = CapacityFor(count);
  Candidates top;
  for (uint64_t width = range.size(); !range.empty();) {
    const Range window = Intersect(range, {range.begin, range.begin + width});
    THRESHER_ASSIGN_OR_RETURN(const ScanResult found,
                              ScanRange(backend, gradient, {window, threshold, capacity}));
    if (found.count > capacity) {
      width = std::max(capacity, MulDiv(window.size(), capacity, 2 * found.count));
      continue;
    }
    THRESHER_ASSIGN_OR_RETURN(Candidates more, backend.TakeCandidates());
    top.Add(std::move(more));
    if (top.size() >= count) {
      top.KeepLargest(count);
      threshold = std::nextafter(top.Smallest(), INFINITY);
    }
    range.begin = window.end;
    if (2 * found.count <= capacity) width = 2 * window.size();
  }
  return top;
}

// Each request's own of `found`.
std::vector<Candidates> Divide(Candidates found, std::span<const TopRequest> requests) {
  std::vector<Candidates> parts(requests.size());
  if (parts.size() == 1) {
    parts[0] = std::move(found);
    return parts;
  }
  size_t r = 0;
  found.ForEach([&](uint64_t index, float magnitude) {
    while (index >= requests[r].range.end) ++r;
    parts[r].Add(index, magnitude);
  });
  return parts;
}

}  // namespace

absl::Status StartScanOfRange(Backend& backend, const Gradient& gradient, const ScanRule& rule) {
  std::vector<Piece> parts;
  gradient.ForEachPart(backend.ValuesOf(rule.range),
                       [&](const Piece& part) { parts.push_back(part); });
  THRESHER_RETURN_IF_ERROR(backend.BeginScan(rule));
  return backend.Scan({parts, gradient.scaling});
}

absl::StatusOr<ScanResult> ScanRange(Backend& backend, const Gradient& gradient,
                                     const ScanRule& rule) {
  THRESHER_RETURN_IF_ERROR(StartScanOfRange(backend, gradient, rule));
  return backend.FinishScan();
}

Pairs TakeLargest(uint64_t count, Pairs& pairs) {
  if (count >= pairs.size()) return std::exchange(pairs, {});
  if (count == 0) return {};
  Pairs largest;
  Pairs rest;
  Rank(pairs.values, count, [&](size_t i, bool take) {
    (take ? largest : rest).Add(pairs.indices[i], pairs.values[i]);
  });
  pairs = std::move(rest);
  return largest;
}

absl::StatusOr<Candidates> Top(Backend& backend, const Gradient& gradient, Range range,
                               uint64_t count) {
  const TopRequest request = {range, count};
  THRESHER_ASSIGN_OR_RETURN(std::vector<Candidates> tops,
                            TopOfEach(backend, gradient, {&request, 1}));
  return std::move(tops[0]);
}

absl::StatusOr<std::vector<Candidates>> TopOfEach(Backend& backend, const Gradient& gradient,
                                                  std::span<const TopRequest> requests) {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Guess> guesses,
                            GuessThresholds(backend, gradient, requests));
  std::vector<Piece> parts;
  ScanRule rule = {.range = {0, requests.empty() ? 0 : requests.back().range.end}};
  for (size_t r = 0; r < requests.size(); ++r) {
    if (requests[r].count == 0) continue;
    rule.capacity += guesses[r].room;
    gradient.ForEachPart(backend.ValuesOf(requests[r].range), [&](const Piece& part) {
      parts.emplace_back(part).threshold = guesses[r].threshold;
    });
  }
  if (parts.empty()) return std::vector<Candidates>(requests.size());
  THRESHER_ASSIGN_OR_RETURN(const ScanResult scan,
                            ScanRange(backend, {parts, gradient.scaling}, rule));
  THRESHER_ASSIGN_OR_RETURN(Candidates found, backend.TakeCandidates());
  std::vector<Candidates> tops = Divide(std::move(found), requests);
  for (size_t r = 0; r < requests.size(); ++r) {
    const Range range = requests[r].range;
    const uint64_t count = std::min(requests[r].count, range.size());
    const float threshold = guesses[r].threshold;
    if (count == 0) continue;
    if (scan.count > rule.capacity) {
      THRESHER_ASSIGN_OR_RETURN(tops[r], TopByWindows(backend, gradient, range, count, threshold));
    }
    if (tops[r].size() >= count) {
      tops[r].KeepLargest(count);
    } else if (threshold == kLowestThreshold) {
      tops[r] = FillWithZeros(backend, gradient, {range, count}, tops[r]);
    } else {
      tops[r] = {};
      THRESHER_ASSIGN_OR_RETURN(tops[r], TopByWindows(backend, gradient, range, count, 0));
    }
  }
  return tops;
}

}  // namespace thresher
