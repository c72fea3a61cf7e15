// How the first rank of a site asks every rank for its share of a pass over the job's vector.
#pragma once

#include <cstdint>

#include "common/status.h"
#include "common/wire/codec.h"
#include "kernels/backend.h"
#include "worker/site/packet.h"

namespace thresher {

// A request begins with one of these. It goes on as SiteBackend writes it and SitePart reads it.
enum class Pass : uint8_t {
  kScan,
  kSumScores,
  kGather,
  kCommit,
  kShare,
  kScale,
  kSweep,
  kFillWithNan,
  kTakeResidual,
  kAddArray,
  kDownload,
  kUpload,
};

// Where a site's values are. The first rank's worker takes it for a pointer, and only adds to it.
struct SiteAddress {
  // Arrays that have been added come after the last.
  enum Region : uint8_t { kNull, kWeights, kGradients, kResidual };
  // A tensor of weights or gradients begins at this many bytes for each value before it.
  static constexpr uint64_t kWidestValue = sizeof(float);
  static constexpr int kOffsetBits = 48;

  static SiteAddress Of(const void* pointer) {
    const auto bits = reinterpret_cast<uintptr_t>(pointer);
    return {static_cast<uint8_t>(bits >> kOffsetBits), bits & ((uint64_t{1} << kOffsetBits) - 1)};
  }
  void* pointer() const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): nothing is read through it.
    return reinterpret_cast<void*>(uint64_t{region} << kOffsetBits | offset);
  }

  uint8_t region = kNull;
  uint64_t offset = 0;  // In bytes.
};

// Some bytes of a region, counted as if all of its values had `value_bytes`.
struct SiteBytes {
  uint8_t region = SiteAddress::kNull;
  uint64_t value_bytes = 0;
  Range bytes;
};

// In which type ranks give their contributions. A narrow block can have values of several ranks.
inline WireType GatheredAs(WireType wire) { return IsNarrow(wire) ? WireType::kFloat32 : wire; }

inline void PutGradient(const Gradient& gradient, Packet& packet) {
  packet.Put(gradient.pieces, gradient.scaling, gradient.bare);
}

inline void PutSelection(const Selection& selection, Packet& packet) {
  packet.Put(selection.stripes, selection.shard, selection.list.has_value());
  if (selection.list) packet.Put(selection.list->shape(), selection.list->bytes().bytes());
}

inline absl::StatusOr<Selection> TakeSelection(Packet& packet) {
  Selection selection = {Stripes(1, 1, 1)};
  bool has_list = false;
  THRESHER_RETURN_IF_ERROR(packet.Take(selection.stripes, selection.shard, has_list));
  if (!has_list) return selection;
  ListShape shape;
  std::vector<uint8_t> bytes;
  THRESHER_RETURN_IF_ERROR(packet.Take(shape, bytes));
  selection.list.emplace(shape, Payload(std::move(bytes)));
  return selection;
}

// A grain of the job's vector that a scan has found.
struct Found {
  uint64_t index = 0;
  float magnitude = 0;
};

}  // namespace thresher
