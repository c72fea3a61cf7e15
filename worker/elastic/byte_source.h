// A long run of bytes that is read a little at a time, and need never be in one piece.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "common/range.h"
#include "common/wire/sections.h"

namespace thresher {

class ByteSource {
 public:
  // Fills the span from that offset on. Returns false if those bytes are not there yet.
  using Reader = std::function<bool(uint64_t, std::span<uint8_t>)>;

  static Reader ReaderOf(Payload bytes) {
    return [bytes = std::move(bytes)](uint64_t offset, std::span<uint8_t> out) {
      std::ranges::copy(bytes.bytes().subspan(offset, out.size()), out.begin());
      return true;
    };
  }

  // Each begins a section, as in common/wire/sections.h.
  void Append(uint64_t size_bytes, Reader read) {
    const uint64_t begin = Padded(size_bytes_);
    sections_.push_back({{begin, size_bytes_ = begin + size_bytes}, std::move(read)});
  }
  void Append(const Payload& bytes) { Append(bytes.size(), ReaderOf(bytes)); }

  uint64_t size() const { return size_bytes_; }

  std::optional<Payload> Read(Range range) const {
    std::vector<uint8_t> bytes(range.size());
    auto next = std::ranges::upper_bound(sections_, range.begin, {},
                                         [](const Section& each) { return each.range.end; });
    for (; next != sections_.end() && next->range.begin < range.end; ++next) {
      const Range part = Intersect(next->range, range);
      const std::span<uint8_t> out =
          std::span(bytes).subspan(part.begin - range.begin, part.size());
      if (!part.empty() && !next->read(part.begin - next->range.begin, out)) return std::nullopt;
    }
    return Payload(std::move(bytes));
  }

 private:
  struct Section {
    Range range;
    Reader read;
  };

  std::vector<Section> sections_;
  uint64_t size_bytes_ = 0;
};

}  // namespace thresher
