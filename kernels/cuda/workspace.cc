#include "kernels/cuda/workspace.h"

#include <algorithm>
#include <utility>

#include "common/invariant.h"
#include "common/job/limits.h"
#include "common/wire/codec.h"
#include "kernels/cuda/offloader.h"
#include "kernels/cuda/passes.h"

namespace thresher::gpu {
namespace {

// An owner aims at 2k / n candidates. If its threshold misses by more, it tops up.
constexpr uint64_t kSlotsPerSelected = 3;
// Bounds the windows that a pass over the whole vector is cut into, however small k is.
constexpr uint64_t kMostWindows = 512;
// At this size, more launches cost nothing beside the copies.
constexpr uint64_t kMostSumBytes = uint64_t{1} << 28;
// A prefix sum has a thread for each of its sums. There is one for each tile, and a model with few
// tiles gets more, up to a number that keeps a GPU busy.
constexpr uint64_t kGrainsPerSum = 64;
constexpr uint64_t kLeastSums = uint64_t{1} << 12;
constexpr uint64_t kManySums = uint64_t{1} << 16;
// For the small arrays of each shard, or of each rank in a query.
constexpr uint64_t kSpareBytes = uint64_t{128} * kMaxShards;

// A slot takes 8 bytes. They may take 256 MiB, or for a larger model a byte for each value, which
// is enough for every default format. The kernels count them in 32 bits.
uint64_t MostSlots(const CudaOptions& options) {
  return std::clamp(options.num_grains * options.grain / 8, uint64_t{1} << 25, uint64_t{1} << 31);
}

// The slots, and beside them either a histogram, or a deal with two bytes of code for each slot.
size_t BytesForPicks(const Room& room) {
  return Workspace::Bytes<ScanCounters>(1) + Workspace::Bytes<TileFinds>(room.tiles) +
         Workspace::Bytes<uint16_t>(room.slots) + Workspace::Bytes<float>(room.slots) +
         Workspace::Bytes<uint32_t>(room.places) +
         std::max(Workspace::Bytes<Counter>(Histogram::kBins), 2 * room.slots);
}

// A start and a code for each grain, and the values both ways.
size_t BytesForSums(const CudaOptions& options) {
  return std::min(
      12 * options.selected + 2 * SizeOf(options.wire, options.selected * options.grain),
      kMostSumBytes);
}

size_t BytesForSweeps(uint64_t pieces) {
  return Workspace::Bytes<DeviceSums>(kSurveySums) + Workspace::Bytes<Counter>(pieces) +
         Offloader::kLeastBytes;
}

}  // namespace

Room::Room(const CudaOptions& options)
    : pieces(options.pieces),
      tiles(options.num_grains * options.grain / kTileSize + 2 * pieces),
      slots(std::clamp<uint64_t>(
          std::max(kSlotsPerSelected * options.selected, options.num_grains / kMostWindows),
          kTileSize, MostSlots(options))),
      places(tiles + kMaxShards),
      sums(std::max(tiles, std::clamp(options.num_grains / kGrainsPerSum, kLeastSums, kManySums))),
      size_bytes(Workspace::Bytes<char>(
          std::max({BytesForPicks(*this), BytesForSums(options), Workspace::Bytes<Moments>(tiles),
                    BytesForSweeps(pieces)}) +
          kSpareBytes)) {}

absl::Status Workspace::Upload(Stream& stream) {
  const size_t first = std::exchange(uploaded_, used_);
  return stream.Copy(device_ + first, host_ + first, used_ - first, cudaMemcpyHostToDevice);
}

size_t Workspace::Advance(size_t size_bytes) {
  THRESHER_ASSERT(Fits(size_bytes));
  return std::exchange(used_, used_ + size_bytes);
}

}  // namespace thresher::gpu
