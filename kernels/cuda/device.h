// One stream on one device, with its memory. All calls to the CUDA runtime are behind this.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

namespace thresher::gpu {

absl::Status ToStatus(cudaError_t error, absl::string_view doing);

// Makes a device current, and then puts the caller's back.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  const absl::Status& status() const { return status_; }

 private:
  int previous_ = -1;  // Negative if there is nothing to put back.
  absl::Status status_;
};

// Hands out memory until Reset, and keeps it for reuse, so that a steady step allocates nothing.
class Arena {
 public:
  enum class Kind { kDevice, kPinned };

  explicit Arena(Kind kind) : kind_(kind) {}
  ~Arena() { Free(); }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  template <typename T>
  absl::StatusOr<T*> Take(size_t count) {
    const absl::StatusOr<void*> memory = TakeBytes(count * sizeof(T));
    if (!memory.ok()) return memory.status();
    return static_cast<T*>(*memory);
  }
  void Reset();
  void Free();

 private:
  struct Block {
    char* data;
    size_t size;
    size_t used;
  };

  absl::StatusOr<void*> TakeBytes(size_t size);

  Kind kind_;
  std::vector<Block> blocks_;
};

// Work is queued on a stream of its own and ordered by events; the device as a whole is never
// synchronised. Call everything but Open and the destructor within a DeviceScope.
class Device {
 public:
  // Also allocates the residual, as zeros.
  static absl::StatusOr<std::unique_ptr<Device>> Open(int ordinal, size_t vector_size);
  ~Device();

  int ordinal() const { return ordinal_; }
  cudaStream_t stream() const { return stream_; }
  float* residual() const { return static_cast<float*>(residual_); }

  // Both are valid until Recycle.
  Arena& scratch() { return scratch_; }
  Arena& pinned() { return pinned_; }

  absl::Status Copy(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind);
  absl::Status Zero(void* memory, size_t size_bytes);

  // Blocks until the stream has run dry.
  absl::Status Wait();
  // Once nothing that is queued uses the arenas.
  void Recycle();

  // Makes the work queued on `later` from now on wait for what is now queued on `earlier`.
  absl::Status Order(cudaStream_t earlier, cudaStream_t later);

  // Fails unless kernels on this device can use `pointer`.
  absl::Status CheckPointer(const void* pointer) const;

 private:
  explicit Device(int ordinal) : ordinal_(ordinal) {}

  const int ordinal_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  void* residual_ = nullptr;
  Arena scratch_{Arena::Kind::kDevice};
  Arena pinned_{Arena::Kind::kPinned};
};

}  // namespace thresher::gpu
