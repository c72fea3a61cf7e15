// Fixed-width bit fields, packed from the least significant bit of the first byte.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

namespace thresher {

static_assert(std::endian::native == std::endian::little, "payloads are little-endian");

inline uint64_t BytesForBits(uint64_t bits) { return bits / 8 + (bits % 8 != 0 ? 1 : 0); }

// The eight bytes from `offset`, with zeros in place of those past the end.
inline uint64_t LoadWord(std::span<const uint8_t> bytes, uint64_t offset) {
  uint64_t word = 0;
  if (offset + sizeof(word) <= bytes.size()) {
    std::memcpy(&word, bytes.data() + offset, sizeof(word));
  } else if (offset < bytes.size()) {
    std::memcpy(&word, bytes.data() + offset, bytes.size() - offset);
  }
  return word;
}

// Field number `index`. `width` is at most 56.
inline uint64_t UnpackField(std::span<const uint8_t> bytes, uint32_t width, uint64_t index) {
  const uint64_t bit = index * width;
  return (LoadWord(bytes, bit / 8) >> (bit % 8)) & ((uint64_t{1} << width) - 1);
}

// Calls visit(i, field) for the `count` fields from number `first`. `width` is at most 56.
template <typename Visitor>
void ForEachField(std::span<const uint8_t> bytes, uint32_t width, uint64_t first, size_t count,
                  Visitor visit) {
  const uint64_t mask = (uint64_t{1} << width) - 1;
  const size_t per_load = 56 / std::max(width, 1U);
  for (size_t i = 0; i < count;) {
    const uint64_t bit = (first + i) * width;
    uint64_t word = LoadWord(bytes, bit / 8) >> (bit % 8);
    for (const size_t end = std::min(count, i + per_load); i < end; ++i, word >>= width) {
      visit(i, word & mask);
    }
  }
}

// Writes fields of `width` bits. After Finish, n of them have taken BytesForBits(n * width) bytes.
class FieldWriter {
 public:
  FieldWriter(uint8_t* out, uint32_t width) : out_(out), width_(width) {}

  uint32_t width() const { return width_; }

  // The low bits of each value - base.
  template <typename T>
  void Append(std::span<const T> values, uint64_t base) {
    FieldWriter own = *this;  // The stores below cannot alias it, so it stays in registers.
    const uint64_t mask = (uint64_t{1} << width_) - 1;
    for (const T value : values) {
      const uint64_t field = (value - base) & mask;
      own.word_ |= field << own.filled_;
      own.filled_ += own.width_;
      if (own.filled_ >= 64) {
        const uint64_t full = own.word_;
        std::memcpy(own.out_, &full, sizeof(full));
        own.out_ += sizeof(full);
        own.filled_ -= 64;
        own.word_ = field >> (own.width_ - own.filled_);
      }
    }
    *this = own;
  }

  void Finish() {
    if (filled_ > 0) std::memcpy(out_, &word_, BytesForBits(filled_));
  }

 private:
  uint8_t* out_;
  uint32_t width_;
  uint32_t filled_ = 0;
  uint64_t word_ = 0;
};

// Fields of one bit. It stops at the last that is set, so it is empty if none is.
inline std::string PackBits(const std::vector<bool>& bits) {
  const std::vector<uint8_t> fields(bits.begin(),
                                    std::find(bits.rbegin(), bits.rend(), true).base());
  std::string bytes(BytesForBits(fields.size()), '\0');
  FieldWriter writer(reinterpret_cast<uint8_t*>(bytes.data()), 1);
  writer.Append<uint8_t>(fields, 0);
  writer.Finish();
  return bytes;
}

// Fills `bits`, whose size stays. Those past the end of `bytes` are false.
inline void UnpackBits(const std::string& bytes, std::vector<bool>& bits) {
  ForEachField({reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()}, 1, 0, bits.size(),
               [&](size_t i, uint64_t field) { bits[i] = field != 0; });
}

}  // namespace thresher
