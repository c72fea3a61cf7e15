// A message between the ranks of a site.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/faults.h"

namespace thresher {

// Values are taken out in the order and with the types that they were put in. They travel as they
// lie in memory, since a site's ranks run the same release on the same kind of machine.
class Packet {
 public:
  Packet() = default;
  explicit Packet(std::vector<uint8_t> bytes) : bytes_(std::move(bytes)) {}
  template <typename... Values>
  static Packet Of(const Values&... values) {
    Packet packet;
    packet.Put(values...);
    return packet;
  }

  std::span<const uint8_t> bytes() const { return bytes_; }

  // Each is a plain value, an array of those, or a status.
  template <typename... Values>
  void Put(const Values&... values) {
    (PutOne(values), ...);
  }

  // A span of constant values becomes a view of this packet. Any other span keeps its size.
  template <typename... Values>
  absl::Status Take(Values&... values) {
    return (TakeOne(values) && ...) ? absl::OkStatus() : Mismatch();
  }

 private:
  static constexpr size_t kAlignment = 8;

  static absl::Status Mismatch();

  template <typename T>
  void PutOne(const T& value) {
    if constexpr (std::is_same_v<T, absl::Status>) {
      Put(value.code(), AttachedFault(value), std::string(value.message()));
    } else if constexpr (std::ranges::contiguous_range<T>) {
      PutOne(uint64_t{std::size(value)});
      Append(std::span(std::data(value), std::size(value)));
    } else {
      Append(std::span(&value, 1));
    }
  }

  template <typename T>
  void Append(std::span<T> values) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= kAlignment);
    AppendBytes(values.data(), values.size_bytes());
  }
  void AppendBytes(const void* data, size_t size);

  template <typename T>
  bool TakeOne(T& value) {
    std::span<const T> one;
    if (!View(1, one)) return false;
    value = one[0];
    return true;
  }

  template <typename T>
  bool TakeOne(std::span<T>& values) {
    uint64_t count = 0;
    std::span<const T> found;
    if (!TakeOne(count) || !View(count, found)) return false;
    if constexpr (std::is_const_v<T>) {
      values = found;
    } else if (count == values.size()) {
      std::ranges::copy(found, values.begin());
    }
    return count == values.size();
  }

  template <typename T>
  requires requires(T array) { array.resize(0); }
  bool TakeOne(T& array) {
    std::span<const typename T::value_type> found;
    if (!TakeOne(found)) return false;
    array.assign(found.begin(), found.end());
    return true;
  }

  bool TakeOne(absl::Status& status);

  template <typename T>
  bool View(uint64_t count, std::span<const T>& values) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (taken_ > bytes_.size() || count > (bytes_.size() - taken_) / sizeof(T)) return false;
    values = {reinterpret_cast<const T*>(bytes_.data() + taken_), count};
    taken_ += values.size_bytes() + -values.size_bytes() % kAlignment;
    return true;
  }

  std::vector<uint8_t> bytes_;
  size_t taken_ = 0;
};

// An error has no bytes.
inline std::span<const uint8_t> BytesIfAny(const absl::StatusOr<Packet>& packet) {
  return packet.ok() ? packet->bytes() : std::span<const uint8_t>();
}

}  // namespace thresher
