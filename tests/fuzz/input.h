// A fuzzer's bytes, taken a few at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <span>

namespace thresher::test {

// After the end, it gives zeros and empty spans.
class Input {
 public:
  Input(const uint8_t* data, size_t size) : rest_(data, size) {}

  bool empty() const { return rest_.empty(); }

  std::span<const uint8_t> Bytes(size_t most = SIZE_MAX) {
    const std::span<const uint8_t> taken = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  uint64_t Number(size_t size_bytes) {
    uint64_t number = 0;
    for (const uint8_t byte : Bytes(size_bytes)) number = number << 8 | byte;
    return number;
  }
  uint32_t Below(size_t limit) { return static_cast<uint32_t>(Number(1) % limit); }

 private:
  std::span<const uint8_t> rest_;
};

inline void Require(bool holds) {
  if (!holds) std::abort();
}

}  // namespace thresher::test
