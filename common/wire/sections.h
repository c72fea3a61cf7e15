// A header and the bytes that it describes, end to end: the header's length in 8 bytes, the header,
// and each section. All are filled up with zeros to a multiple of 8.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "common/wire/message.h"

namespace thresher {

inline uint64_t Padded(uint64_t size_bytes) { return (size_bytes + 7) / 8 * 8; }

// That part of `whole`, which it keeps alive.
inline Payload PartOf(const Payload& whole, uint64_t offset, uint64_t size_bytes) {
  return {std::make_shared<Payload>(whole), whole.bytes().subspan(offset, size_bytes)};
}

class SectionWriter {
 public:
  // `room_bytes` is about what the sections will take.
  SectionWriter(const google::protobuf::MessageLite& header, uint64_t room_bytes) {
    const uint64_t size = header.ByteSizeLong();
    bytes_.reserve(sizeof(size) + Padded(size) + room_bytes);
    std::memcpy(Extend(sizeof(size)).data(), &size, sizeof(size));
    std::ignore = header.SerializeWithCachedSizesToArray(Extend(size).data());
    EndSection();
  }

  // Valid until the next call.
  std::span<uint8_t> Extend(uint64_t size_bytes) {
    bytes_.resize(bytes_.size() + size_bytes);
    return std::span(bytes_).last(size_bytes);
  }
  void Append(std::span<const uint8_t> bytes) {
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  }
  void EndSection() { bytes_.resize(Padded(bytes_.size())); }
  Payload Finish() && { return Payload(std::move(bytes_)); }

 private:
  std::vector<uint8_t> bytes_;
};

class SectionReader {
 public:
  explicit SectionReader(Payload bytes) : bytes_(std::move(bytes)) {}

  bool ReadHeader(google::protobuf::MessageLite& header) {
    uint64_t size = 0;
    const std::optional<Payload> length = Next(sizeof(size));
    if (!length) return false;
    std::memcpy(&size, length->bytes().data(), sizeof(size));
    const std::optional<Payload> coded = Next(size);
    return coded && Parse(*coded, header);
  }

  // For bytes that are still arriving: what has come of the sections.
  static std::span<const uint8_t> AfterHeader(std::span<const uint8_t> first) {
    uint64_t size = 0;
    if (first.size() < sizeof(size)) return {};
    std::memcpy(&size, first.data(), sizeof(size));
    const uint64_t offset = sizeof(size) + Padded(std::min<uint64_t>(size, first.size()));
    return first.subspan(std::min<uint64_t>(offset, first.size()));
  }

  // Nothing if the bytes end too soon.
  std::optional<Payload> Next(uint64_t size_bytes) {
    const uint64_t left = bytes_.size() - offset_;
    if (size_bytes > left || Padded(size_bytes) > left) return std::nullopt;
    return PartOf(bytes_, std::exchange(offset_, offset_ + Padded(size_bytes)), size_bytes);
  }
  uint64_t offset() const { return offset_; }

 private:
  Payload bytes_;
  uint64_t offset_ = 0;
};

}  // namespace thresher
