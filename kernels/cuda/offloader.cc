#include "kernels/cuda/offloader.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/cuda/piece_table.h"
#include "kernels/cuda/runtime.h"

namespace thresher::gpu {
namespace {

// A copy of this many values is long enough to fill the bus. Longer ones would only leave it idle
// for longer at the two ends of a sweep.
constexpr uint64_t kLongestChunk = uint64_t{1} << 22;

// How many of the tiles lie before `index`, which is a multiple of kTileSize or the end of the
// last.
uint32_t TilesBefore(std::span<const DevicePiece> entries, uint64_t index) {
  const auto after = std::ranges::lower_bound(entries, index, {}, &DevicePiece::begin);
  if (after == entries.begin()) return 0;
  const DevicePiece& last = after[-1];
  return static_cast<uint32_t>(last.first_block +
                               CountTiles({last.begin, std::min(last.end, index)}));
}

}  // namespace

Offloader::~Offloader() {
  for (cudaStream_t lane : lanes_) {
    if (lane != nullptr) cudaStreamDestroy(lane);
  }
  if (order_ != nullptr) cudaEventDestroy(order_);
}

absl::Status Offloader::Open() {
  for (cudaStream_t& lane : lanes_) {
    THRESHER_RETURN_IF_ERROR(
        ToStatus(cudaStreamCreateWithFlags(&lane, cudaStreamNonBlocking), "creating a stream"));
  }
  return ToStatus(cudaEventCreateWithFlags(&order_, cudaEventDisableTiming), "creating an event");
}

cudaError_t Offloader::Absorb(cudaStream_t stream, Workspace& workspace,
                              std::span<const DevicePiece> entries, const DeviceGradient& weights,
                              const Sharing& sharing, const DeviceSurvey& survey) {
  const uint64_t unsent_bytes = SizeOf(sharing.dtype);
  const uint64_t most =
      workspace.free_bytes() / lanes_.size() / (sizeof(float) + unsent_bytes + sizeof(Float8));
  const uint64_t length = std::min(kLongestChunk, most / kTileSize * kTileSize);
  const uint64_t end = entries.empty() ? 0 : entries.back().end;

  cudaError_t error = cudaSuccess;
  const auto check = [&](cudaError_t next) { error = error == cudaSuccess ? next : error; };
  std::array<Sharing, 3> staged = {sharing, sharing, sharing};
  for (size_t lane = 0; lane < lanes_.size(); ++lane) {
    staged[lane].shared = workspace.Output<float>(length).device;
    staged[lane].unsent = workspace.Output<char>(length * unsent_bytes).device;
    if (sharing.advance != nullptr) staged[lane].advance = workspace.Output<Float8>(length).device;
    check(Order(stream, lanes_[lane]));
  }
  for (uint64_t begin = 0; begin < end && error == cudaSuccess; begin += length) {
    cudaStream_t lane = lanes_[begin / length % lanes_.size()];
    const Sharing& chunk = staged[begin / length % lanes_.size()];
    const uint64_t size = std::min(length, end - begin);
    const auto copy = [&](void* device, const VectorArray& host, cudaMemcpyKind kind) {
      if (host.data == nullptr) return;
      const bool in = kind == cudaMemcpyHostToDevice;
      check(cudaMemcpyAsync(in ? device : host.At(begin), in ? host.At(begin) : device,
                            size * SizeOf(host.type), kind, lane));
    };
    const auto copy_changing = [&](cudaMemcpyKind kind) {
      copy(chunk.unsent, sharing.unsent_array(), kind);
      copy(chunk.advance, sharing.advance_array(), kind);
    };
    const uint32_t first = TilesBefore(entries, begin);
    copy(chunk.shared, {sharing.shared}, cudaMemcpyHostToDevice);
    copy_changing(cudaMemcpyHostToDevice);
    check(LaunchAbsorb(lane, weights, {begin, first, TilesBefore(entries, begin + size) - first},
                       chunk, survey));
    copy_changing(cudaMemcpyDeviceToHost);
  }
  for (cudaStream_t lane : lanes_) check(Order(lane, stream));
  return error;
}

cudaError_t Offloader::Order(cudaStream_t earlier, cudaStream_t later) {
  const cudaError_t error = cudaEventRecord(order_, earlier);
  return error == cudaSuccess ? cudaStreamWaitEvent(later, order_, 0) : error;
}

}  // namespace thresher::gpu
