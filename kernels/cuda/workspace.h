// Scratch memory: one block on the device, and a pinned block on the host that mirrors it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/options.h"
#include "kernels/cuda/stream.h"

namespace thresher::gpu {

// What the scratch memory has room for.
struct Room {
  explicit Room(const CudaOptions& options);

  uint64_t pieces;
  uint64_t tiles;     // Enough for that many pieces, however long.
  uint64_t slots;     // For candidates.
  uint64_t places;    // For a DeviceDeal.
  uint64_t sums;      // For the PrefixSpace, which lies beside the workspace.
  size_t size_bytes;  // Of the workspace.
};

// An array at the same place in both blocks.
template <typename T>
struct Mirror {
  std::span<T> host;
  T* device = nullptr;
};

// Hands out arrays until Reset. Callers see to it that they fit.
class Workspace {
 public:
  // What an array takes of the room.
  template <typename T>
  static size_t Bytes(uint64_t count) {
    return (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
  }

  Workspace(void* host, void* device, size_t size_bytes)
      : host_(static_cast<char*>(host)), device_(static_cast<char*>(device)), size_(size_bytes) {}

  size_t used_bytes() const { return used_; }
  size_t free_bytes() const { return size_ - used_; }
  bool Fits(size_t size_bytes) const { return size_bytes <= free_bytes(); }

  // Takes back all arrays but those of the first `kept_bytes`. No queued work may still use them.
  void Reset(size_t kept_bytes) { used_ = uploaded_ = kept_bytes; }

  // For the host to fill before Upload.
  template <typename T>
  Mirror<T> Input(uint64_t count) {
    const size_t offset = Advance(Bytes<T>(count));
    return {{reinterpret_cast<T*>(host_ + offset), count}, reinterpret_cast<T*>(device_ + offset)};
  }

  // Makes `values` an input, and returns where they will be on the device.
  template <typename T>
  T* Stage(std::span<const T> values) {
    const Mirror<T> staged = Input<T>(values.size());
    std::ranges::copy(values, staged.host.begin());
    return staged.device;
  }

  // For a kernel to fill. No input may be waiting for Upload.
  template <typename T>
  Mirror<T> Output(uint64_t count) {
    uploaded_ += Bytes<T>(count);
    return Input<T>(count);
  }

  // Queues one copy of all the new inputs.
  absl::Status Upload(Stream& stream);

  // Queues a copy of the array's first values.
  template <typename T>
  static absl::Status Download(Stream& stream, Mirror<T> array, uint64_t count) {
    return stream.Copy(array.host.data(), array.device, count * sizeof(T), cudaMemcpyDeviceToHost);
  }

 private:
  static constexpr size_t kAlignment = 16;

  size_t Advance(size_t size_bytes);

  char* host_;
  char* device_;
  size_t size_;
  size_t used_ = 0;
  size_t uploaded_ = 0;
};

}  // namespace thresher::gpu
