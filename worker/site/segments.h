// Which rank of a site holds which values of the job's vector.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/selection.h"
#include "thresher/replica.h"
#include "worker/layout.h"
#include "worker/site/packet.h"

namespace thresher {

// Values that lie in a row both in the job's vector and at one rank. A rank's own vector has its
// segments in the job's order, and each begins a grain there.
struct Segment {
  // Where a value of the job's vector is in the rank's.
  uint64_t Local(uint64_t index) const { return local + (index - values.begin); }

  Range values;
  uint64_t local = 0;
  uint64_t offset = 0;  // Of its first value in the rank's buffer.
  uint32_t rank = 0;
  uint32_t tensor = 0;  // Among the rank's own.
  // It is part of one grain, and other segments have the rest. Otherwise it has whole grains.
  bool splits_grain = false;
};

// The first rank's account of what all ranks hold.
class SiteParts {
 public:
  // What Add takes. Fails if the runs do not fit the buffers.
  static absl::StatusOr<Packet> Describe(const std::vector<Weights>& weights, uint32_t rank);
  // For each rank in turn.
  absl::Status Add(Packet& description);

  // The whole tensors, with buffers that have only a size and a type.
  const std::vector<Weights>& tensors() const { return tensors_; }
  // For each of that rank's tensors, its place among those.
  const std::vector<uint32_t>& places(size_t rank) const { return places_[rank]; }
  // In the order of the vector. Fails unless each value has exactly one holder.
  absl::StatusOr<std::vector<Segment>> Cut(const Layout& layout, uint32_t grain) const;

 private:
  std::vector<Weights> tensors_;
  absl::flat_hash_map<std::string, uint32_t> place_of_;
  std::vector<std::vector<uint32_t>> places_;
  std::vector<std::vector<Segment>> runs_;  // For each tensor, and counted from its beginning.
};

// Of those that ascend, the ones that end after value `index`.
inline std::span<const Segment> SegmentsFrom(std::span<const Segment> segments, uint64_t index) {
  if (segments.empty() || segments[0].values.end > index) return segments;
  const auto is_before = [index](const Segment& each) { return each.values.end <= index; };
  return {std::ranges::partition_point(segments, is_before), segments.end()};
}

// Calls visit(segment, values) for each segment's part of `window`, in order.
template <typename Visitor>
void ForEachOverlap(std::span<const Segment> segments, Range window, Visitor visit) {
  for (const Segment& segment : SegmentsFrom(segments, window.begin)) {
    if (segment.values.begin >= window.end || window.empty()) break;
    visit(segment, Intersect(segment.values, window));
  }
}

// Likewise for the selected values. Also gives the position of the first among all of those.
template <typename Visitor>
absl::Status ForEachSelected(std::span<const Segment> segments, const Selection& selection,
                             uint32_t grain, Visitor visit) {
  RunReader reader(selection, grain);
  std::array<uint64_t, kIndexBatch> batch = {};
  while (!segments.empty()) {
    uint64_t position = reader.position() * reader.length();
    const std::span<const uint64_t> starts = reader.Read(batch);
    if (starts.empty()) break;
    for (const uint64_t start : starts) {
      segments = SegmentsFrom(segments, start);
      ForEachOverlap(segments, {start, start + reader.length()},
                     [&](const Segment& segment, Range values) {
                       visit(segment, values, position + (values.begin - start));
                     });
      position += reader.length();
    }
  }
  return reader.status();
}

// Likewise for bytes of an array with values of `value_bytes`. Gives each part's range of bytes.
template <typename Visitor>
void ForEachOverlapOfBytes(std::span<const Segment> segments, Range bytes, uint64_t value_bytes,
                           Visitor visit) {
  const Range window = {bytes.begin / value_bytes, BlockSize(bytes.end, value_bytes)};
  ForEachOverlap(segments, window, [&](const Segment& segment, Range values) {
    visit(segment, Intersect({values.begin * value_bytes, values.end * value_bytes}, bytes));
  });
}

}  // namespace thresher
