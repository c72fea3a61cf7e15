#include "kernels/cuda/piece_table.h"

#include <algorithm>

#include "common/status.h"

namespace thresher::gpu {

uint64_t CountTiles(Range range) {
  return (range.end - 1) / kTileSize - range.begin / kTileSize + 1;
}

uint64_t CountChunks(Range range) { return (range.size() + kMomentChunk - 1) / kMomentChunk; }

std::vector<DevicePiece> EntriesFor(std::span<const Piece> pieces, uint64_t first_find,
                                    uint64_t (*count_blocks)(Range)) {
  std::vector<DevicePiece> entries;
  entries.reserve(pieces.size());
  uint64_t blocks = 0;
  for (const Piece& p : pieces) {
    entries.push_back({p.range.begin, p.range.end, blocks, p.data, p.weights,
                       static_cast<uint32_t>(first_find + blocks), p.threshold, p.boost, p.shift,
                       p.dtype, p.weight_dtype, p.idle});
    blocks += count_blocks(p.range);
  }
  return entries;
}

absl::StatusOr<const DevicePiece*> PieceTable::Set(Stream& stream, size_t first,
                                                   std::span<const DevicePiece> entries) {
  if (first + entries.size() > memory_.host.size()) {
    return absl::InternalError(
        absl::StrFormat("the gradient has %d pieces, and there is room for %d",
                        first + entries.size(), memory_.host.size()));
  }
  Range changed = {first + entries.size(), first + entries.size()};
  for (size_t place = first; const DevicePiece& entry : entries) {
    if (place >= num_known_ || memory_.host[place] != entry) {
      memory_.host[place] = entry;
      changed = {std::min<uint64_t>(changed.begin, place), place + 1};
    }
    ++place;
  }
  num_known_ = std::max(num_known_, first + entries.size());
  THRESHER_RETURN_IF_ERROR(
      stream.Copy(memory_.device + changed.begin, memory_.host.data() + changed.begin,
                  changed.size() * sizeof(DevicePiece), cudaMemcpyHostToDevice));
  return memory_.device + first;
}

}  // namespace thresher::gpu
