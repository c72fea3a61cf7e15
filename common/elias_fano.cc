#include "common/elias_fano.h"

#include <bit>

#include "common/bit_packing.h"
#include "common/limits.h"
#include "common/status.h"

namespace thresher {
namespace {

// The low bits of every index come first. Then index i sets bit (its other bits) + i.
struct Layout {
  uint32_t low_bits = 0;
  uint64_t low_bytes = 0;
  uint64_t high_bytes = 0;
};

Layout LayoutOf(uint64_t count, Range range) {
  if (count == 0) return {};
  const auto low_bits = static_cast<uint32_t>(std::bit_width((range.size() / count) >> 1));
  return {low_bits, BytesForBits(count * low_bits),
          BytesForBits(count + ((range.size() - 1) >> low_bits))};
}

}  // namespace

void EliasFanoEncode(std::span<const uint64_t> indices, Range range, std::vector<uint8_t>& out) {
  const Layout layout = LayoutOf(indices.size(), range);
  const size_t start = out.size();
  out.resize(start + layout.low_bytes + layout.high_bytes);
  PackFields(indices, range.begin, layout.low_bits, out.data() + start);
  uint8_t* high = out.data() + start + layout.low_bytes;
  for (size_t i = 0; i < indices.size(); ++i) {
    const uint64_t bit = ((indices[i] - range.begin) >> layout.low_bits) + i;
    high[bit / 8] |= static_cast<uint8_t>(1U << (bit % 8));
  }
}

absl::Status EliasFanoDecode(std::span<const uint8_t> code, uint64_t count, Range range,
                             std::vector<uint64_t>& out) {
  if (range.begin > range.end || range.end > kMaxVectorSize || count > range.size()) {
    return Invalid("%d indices cannot lie in [%d, %d)", count, range.begin, range.end);
  }
  const Layout layout = LayoutOf(count, range);
  if (code.size() != layout.low_bytes + layout.high_bytes) {
    return Invalid("%d indices take %d bytes, but there are %d", count,
                   layout.low_bytes + layout.high_bytes, code.size());
  }
  const std::span<const uint8_t> high = code.subspan(layout.low_bytes);
  const size_t start = out.size();
  out.resize(start + count);
  uint64_t* decoded = out.data() + start;
  uint64_t found = 0;
  uint64_t next_allowed = 0;
  bool valid = true;
  for (uint64_t offset = 0; offset < high.size() && valid; offset += 8) {
    uint64_t word = LoadWord(high, offset);
    for (; word != 0 && found < count; word &= word - 1, ++found) {
      const uint64_t upper = offset * 8 + static_cast<uint64_t>(std::countr_zero(word)) - found;
      const uint64_t index = (upper << layout.low_bits) | UnpackField(code, layout.low_bits, found);
      valid &= index >= next_allowed;
      next_allowed = index + 1;
      decoded[found] = range.begin + index;
    }
    valid &= word == 0;
  }
  if (valid && found == count && next_allowed <= range.size()) return absl::OkStatus();
  out.resize(start);
  return Invalid("the code is not that of %d ascending indices in [%d, %d)", count, range.begin,
                 range.end);
}

}  // namespace thresher
