#include "kernels/cuda/device.h"

#include <algorithm>

#include "common/status.h"

namespace thresher::gpu {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kSmallestBlock = size_t{1} << 20;

absl::StatusOr<void*> Allocate(Arena::Kind kind, size_t size) {
  void* memory = nullptr;
  const bool pinned = kind == Arena::Kind::kPinned;
  THRESHER_RETURN_IF_ERROR(ToStatus(
      pinned ? cudaMallocHost(&memory, size) : cudaMalloc(&memory, size),
      absl::StrFormat("allocating %d bytes of %s memory", size, pinned ? "pinned" : "device")));
  return memory;
}

}  // namespace

absl::Status ToStatus(cudaError_t error, absl::string_view doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or the next launch would be blamed for it.
  absl::StatusCode code = absl::StatusCode::kInternal;
  if (error == cudaErrorMemoryAllocation) code = absl::StatusCode::kResourceExhausted;
  if (error == cudaErrorInvalidDevice) code = absl::StatusCode::kInvalidArgument;
  if (error == cudaErrorInsufficientDriver || error == cudaErrorNoDevice) {
    code = absl::StatusCode::kFailedPrecondition;
  }
  return {code, absl::StrFormat("CUDA failed while %s: %s", doing, cudaGetErrorString(error))};
}

DeviceScope::DeviceScope(int device) {
  int current = 0;
  cudaError_t error = cudaGetDevice(&current);
  if (error == cudaSuccess && current != device) {
    error = cudaSetDevice(device);
    if (error == cudaSuccess) previous_ = current;
  }
  if (error != cudaSuccess) status_ = ToStatus(error, absl::StrCat("opening device ", device));
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

void Arena::Reset() {
  for (Block& block : blocks_) block.used = 0;
}

void Arena::Free() {
  for (const Block& block : blocks_) {
    kind_ == Kind::kPinned ? cudaFreeHost(block.data) : cudaFree(block.data);
  }
  blocks_.clear();
}

absl::StatusOr<void*> Arena::TakeBytes(size_t size) {
  size = (size + kAlignment - 1) / kAlignment * kAlignment;
  auto block = std::ranges::find_if(blocks_, [&](Block b) { return b.size - b.used >= size; });
  if (block == blocks_.end()) {
    // Counts vary from step to step, so leave room for them to.
    const size_t block_size = std::max(kSmallestBlock, 2 * size);
    THRESHER_ASSIGN_OR_RETURN(void* const memory, Allocate(kind_, block_size));
    block = blocks_.insert(block, {static_cast<char*>(memory), block_size, 0});
  }
  block->used += size;
  return block->data + (block->used - size);
}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(int ordinal, size_t vector_size) {
  const DeviceScope scope(ordinal);
  THRESHER_RETURN_IF_ERROR(scope.status());
  std::unique_ptr<Device> device(new Device(ordinal));
  THRESHER_RETURN_IF_ERROR(ToStatus(
      cudaStreamCreateWithFlags(&device->stream_, cudaStreamNonBlocking), "creating a stream"));
  THRESHER_RETURN_IF_ERROR(ToStatus(
      cudaEventCreateWithFlags(&device->event_, cudaEventDisableTiming), "creating an event"));
  const size_t size_bytes = vector_size * sizeof(float);
  THRESHER_ASSIGN_OR_RETURN(device->residual_, Allocate(Arena::Kind::kDevice, size_bytes));
  THRESHER_RETURN_IF_ERROR(device->Zero(device->residual_, size_bytes));
  return device;
}

// Errors are of no use here: the runtime may already be unloading.
Device::~Device() {
  const DeviceScope scope(ordinal_);
  if (event_ != nullptr) {
    Wait().IgnoreError();
    cudaEventDestroy(event_);
  }
  if (stream_ != nullptr) cudaStreamDestroy(stream_);
  cudaFree(residual_);
  scratch_.Free();
  pinned_.Free();
}

absl::Status Device::Copy(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind) {
  if (size_bytes == 0) return absl::OkStatus();
  return ToStatus(cudaMemcpyAsync(to, from, size_bytes, kind, stream_), "copying");
}

absl::Status Device::Zero(void* memory, size_t size_bytes) {
  return ToStatus(cudaMemsetAsync(memory, 0, size_bytes, stream_), "clearing memory");
}

absl::Status Device::Wait() {
  THRESHER_RETURN_IF_ERROR(ToStatus(cudaEventRecord(event_, stream_), "recording an event"));
  return ToStatus(cudaEventSynchronize(event_), "running the step's kernels");
}

void Device::Recycle() {
  scratch_.Reset();
  pinned_.Reset();
}

// A wait holds on to the record that it was given, so one event serves them all.
absl::Status Device::Order(cudaStream_t earlier, cudaStream_t later) {
  THRESHER_RETURN_IF_ERROR(ToStatus(cudaEventRecord(event_, earlier), "recording an event"));
  return ToStatus(cudaStreamWaitEvent(later, event_, 0), "ordering two streams");
}

absl::Status Device::CheckPointer(const void* pointer) const {
  cudaPointerAttributes attributes{};
  THRESHER_RETURN_IF_ERROR(
      ToStatus(cudaPointerGetAttributes(&attributes, pointer), "looking up a buffer"));
  if (attributes.type == cudaMemoryTypeManaged) return absl::OkStatus();
  if (attributes.type != cudaMemoryTypeDevice) {
    return Invalid("the buffer is said to be on CUDA device %d, but is in host memory", ordinal_);
  }
  if (attributes.device != ordinal_) {
    return Invalid("the buffer is said to be on CUDA device %d, but is on device %d", ordinal_,
                   attributes.device);
  }
  return absl::OkStatus();
}

}  // namespace thresher::gpu
