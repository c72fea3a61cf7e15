#include "worker/site/segments.h"

#include "common/status.h"

namespace thresher {
namespace {

absl::Status CheckPart(const TensorPart& part, uint64_t num_values) {
  uint64_t end = 0;
  uint64_t total = 0;
  for (const auto& [begin, size] : part.runs) {
    if (begin < end || begin > part.whole_size || size > part.whole_size - begin) {
      return Invalid("its runs must ascend, and lie within its %d values", part.whole_size);
    }
    end = begin + size;
    total += size;
  }
  if (total == num_values) return absl::OkStatus();
  return Invalid("its runs have %d values, and its buffer has %d", total, num_values);
}

// The run's part before its first whole grain, its whole grains, and the rest. A tensor's last
// grain counts as whole if the run has all of its values.
std::array<Range, 3> SplitAtGrains(Range run, uint64_t tensor_size, uint64_t grain) {
  const uint64_t first = std::min(run.end, BlockSize(run.begin, grain) * grain);
  const uint64_t last = run.end == tensor_size ? run.end : std::max(first, run.end / grain * grain);
  return {Range{run.begin, first}, Range{first, last}, Range{last, run.end}};
}

}  // namespace

absl::StatusOr<Packet> SiteParts::Describe(const std::vector<Weights>& weights, uint32_t rank) {
  Packet description = Packet::Of(uint64_t{weights.size()});
  for (const auto& [name, buffer, given] : weights) {
    const TensorPart part = given.value_or(TensorPart{buffer.size, {{0, buffer.size}}});
    THRESHER_RETURN_IF_ERROR(WithContext(CheckPart(part, buffer.size), "tensor " + Quote(name)));
    description.Put(given ? name : absl::StrCat(name, " of rank ", rank), buffer.dtype,
                    part.whole_size, part.runs);
  }
  return description;
}

absl::Status SiteParts::Add(Packet& description) {
  const auto rank = static_cast<uint32_t>(places_.size());
  std::vector<uint32_t>& places = places_.emplace_back();
  uint64_t count = 0;
  THRESHER_RETURN_IF_ERROR(description.Take(count));
  for (uint32_t tensor = 0; tensor < count; ++tensor) {
    Weights own;
    std::span<const TensorPart::Run> runs;
    THRESHER_RETURN_IF_ERROR(description.Take(own.name, own.buffer.dtype, own.buffer.size, runs));
    const uint32_t place = place_of_.try_emplace(own.name, tensors_.size()).first->second;
    if (place == tensors_.size()) {
      tensors_.push_back(own);
      runs_.emplace_back();
    }
    const Buffer& whole = tensors_[place].buffer;
    if (whole.size != own.buffer.size || whole.dtype != own.buffer.dtype) {
      return Invalid("tensor %s has another size or type at rank %d of this site than before it",
                     Quote(own.name), rank);
    }
    places.push_back(place);
    for (uint64_t offset = 0; const auto& [begin, size] : runs) {
      if (size > 0) runs_[place].push_back({{begin, begin + size}, 0, offset, rank, tensor});
      offset += size;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Segment>> SiteParts::Cut(const Layout& layout, uint32_t grain) const {
  std::vector<Segment> segments;
  std::vector<uint64_t> local_ends(places_.size());
  for (size_t place = 0; place < tensors_.size(); ++place) {
    const Range whole = layout.RangeOf(place);
    std::vector<Segment> runs = runs_[place];
    std::ranges::sort(runs, {}, [](const Segment& run) { return run.values.begin; });
    runs.push_back({{whole.size(), whole.size()}});  // So that a gap at the end shows too.
    for (uint64_t end = 0; const Segment& run : runs) {
      if (run.values.begin != end) {
        return Invalid("value %d of tensor %s is held by %s of this site; expected exactly one",
                       std::min(end, run.values.begin), Quote(tensors_[place].name),
                       run.values.begin > end ? "no rank" : "several ranks");
      }
      end = run.values.end;
      for (int kind = 0; const Range part : SplitAtGrains(run.values, whole.size(), grain)) {
        const bool splits_grain = kind++ != 1;
        if (part.empty()) continue;
        segments.push_back({{whole.begin + part.begin, whole.begin + part.end},
                            local_ends[run.rank],
                            run.offset + (part.begin - run.values.begin),
                            run.rank,
                            run.tensor,
                            splits_grain});
        local_ends[run.rank] += BlockSize(part.size(), grain) * grain;
      }
    }
  }
  return segments;
}

}  // namespace thresher
