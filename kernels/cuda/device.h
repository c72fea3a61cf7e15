// What a back end holds on its device: a stream, the residual and scratch memory.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/offloader.h"
#include "kernels/cuda/passes.h"
#include "kernels/cuda/piece_table.h"
#include "kernels/cuda/stream.h"
#include "kernels/cuda/workspace.h"
#include "kernels/gradient.h"

namespace thresher::gpu {

// Call everything but Open and the destructor within a DeviceScope.
class Device {
 public:
  // The residual starts as zeros. Only AddArray allocates later.
  static absl::StatusOr<std::unique_ptr<Device>> Open(const CudaOptions& options);
  ~Device();

  int ordinal() const { return ordinal_; }
  uint32_t grain_bits() const { return grain_bits_; }
  bool wide() const {
    return vector_size_ > UINT32_MAX;
  }  // Whether an index takes more than 32 bits.
  const Room& room() const { return room_; }
  // These are as in Backend. `what` names the array in an error.
  float* residual() const { return residual_; }
  float* TakeResidual() { return std::exchange(residual_, nullptr); }
  absl::StatusOr<void*> AddArray(ArrayType type, absl::string_view what);
  // Whether that address is in an array in host memory.
  bool IsOffloaded(const void* address) const;
  Stream& stream() { return stream_; }
  Offloader& offloader() { return *offloader_; }  // Only if the arrays are in host memory.
  Workspace& workspace() { return workspace_; }
  PrefixSpace prefix_space() const { return prefix_space_; }

  // Waits until nothing uses the workspace, and empties all but its first `kept_bytes`. The work
  // that follows is timed under `account`.
  absl::Status Begin(Stream::Account account, size_t kept_bytes = 0);

  // The pieces as they were scanned, the same in the vector's order, the whole gradient, those
  // whose scores are summed, and a replica's weights.
  enum Table : uint8_t { kScanned, kInOrder, kWhole, kChunked, kWeights, kNumTables };
  // See PieceTable::Set.
  absl::StatusOr<DeviceGradient> Describe(Table table, size_t first,
                                          std::span<const DevicePiece> entries, Scaling scaling);
  absl::StatusOr<DeviceGradient> DescribeWhole(const Gradient& gradient) {
    return Describe(kWhole, 0, EntriesFor(gradient.pieces), gradient.scaling);
  }
  absl::StatusOr<DeviceGradient> DescribeWeights(std::span<const Piece> weights) {
    return Describe(kWeights, 0, EntriesFor(weights), {});
  }

  // Uploads the inputs, and then launches.
  absl::Status Launch(absl::string_view doing, absl::FunctionRef<cudaError_t(cudaStream_t)> launch);

  // Queues a copy of the array's first values to the host, and waits for it.
  template <typename T>
  absl::Status Fetch(Mirror<T> array, uint64_t count) {
    const absl::Status status = Workspace::Download(stream_, array, count);
    return status.ok() ? stream_.Wait() : status;
  }

 private:
  explicit Device(const CudaOptions& options);

  absl::Status AllocateScratch();

  const int ordinal_;
  const uint32_t grain_bits_;
  const uint64_t vector_size_;
  const bool offload_;
  const Room room_;
  Stream stream_;
  std::optional<Offloader> offloader_;
  std::vector<std::span<std::byte>> arrays_;
  float* residual_ = nullptr;  // The first of those.
  void* scratch_ = nullptr;
  void* pinned_ = nullptr;
  Workspace workspace_{nullptr, nullptr, 0};
  std::array<PieceTable, kNumTables> tables_;
  PrefixSpace prefix_space_ = {};
};

}  // namespace thresher::gpu
