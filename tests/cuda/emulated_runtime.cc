#include "tests/cuda/emulated_runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name):
// the names are CUDA's.

struct CUstream_st {
  int device = 0;
  std::deque<std::function<void()>> queue;
  uint64_t num_done = 0;
};

// A place in a stream's queue.
struct CUevent_st {
  CUstream_st* stream = nullptr;
  uint64_t position = 0;
};

namespace thresher::test {
namespace {

constexpr int kNumDevices = 2;
constexpr int kPinned = -1;

struct Allocation {
  size_t size;
  int device;
  bool untouched;  // Still the zero pages that mmap gave.
};

struct Runtime {
  std::mutex mutex;
  RuntimeState state;
  std::map<char*, Allocation> allocations;
  // The first are the devices' default streams. None is removed, since an event may point at it.
  std::deque<CUstream_st> streams = {{.device = 0, .queue = {}}, {.device = 1, .queue = {}}};
};

Runtime& Get() {
  static Runtime runtime;
  return runtime;
}

thread_local int current_device = 0;

CUstream_st& Resolve(cudaStream_t stream) {
  return stream != nullptr ? *stream : Get().streams[static_cast<size_t>(current_device)];
}

CUevent_st EndOf(CUstream_st& stream) { return {&stream, stream.num_done + stream.queue.size()}; }

void RunUntil(CUevent_st place) {
  while (place.stream != nullptr && place.stream->num_done < place.position) {
    const std::function<void()> work = std::move(place.stream->queue.front());
    place.stream->queue.pop_front();
    work();
    ++place.stream->num_done;
  }
}

void RunAll() {
  for (CUstream_st& stream : Get().streams) RunUntil(EndOf(stream));
}

void Protect(int device, int protection) {
  for (const auto& [data, allocation] : Get().allocations) {
    if (allocation.device == device) mprotect(data, allocation.size, protection);
  }
}

// Queues work that can reach the memory of the stream's device, and of no other.
cudaError_t Enqueue(cudaStream_t handle, std::function<void()> work) {
  CUstream_st& stream = Resolve(handle);
  if (stream.device != current_device) return cudaErrorInvalidResourceHandle;
  stream.queue.emplace_back([device = stream.device, work = std::move(work)] {
    Protect(device, PROT_READ | PROT_WRITE);
    work();
    Protect(device, PROT_NONE);
  });
  return cudaSuccess;
}

Allocation* Find(const void* pointer) {
  auto* const address = static_cast<char*>(const_cast<void*>(pointer));
  auto found = Get().allocations.upper_bound(address);
  if (found == Get().allocations.begin()) return nullptr;
  --found;
  return address < found->first + found->second.size ? &found->second : nullptr;
}

cudaError_t Allocate(void** pointer, size_t size, int device) {
  const std::lock_guard lock(Get().mutex);
  RuntimeState& state = Get().state;
  if (state.live_bytes + size > state.memory_limit_bytes) return cudaErrorMemoryAllocation;
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return cudaErrorMemoryAllocation;
  // Real memory does not start as zeros. Only a vast block is spared, to keep it unbacked.
  const bool vast = size >> 30 > 0;
  if (!vast) std::memset(memory, 0xa5, size);
  if (device != kPinned) mprotect(memory, size, PROT_NONE);
  Get().allocations[static_cast<char*>(memory)] = {size, device, vast};
  ++state.allocations;
  state.live_bytes += size;
  *pointer = memory;
  return cudaSuccess;
}

// As in CUDA, this waits for everything.
cudaError_t Free(void* pointer) {
  const std::lock_guard lock(Get().mutex);
  if (pointer == nullptr) return cudaSuccess;
  RunAll();
  ++Get().state.device_synchronisations;
  const size_t size = Get().allocations.extract(static_cast<char*>(pointer)).mapped().size;
  Get().state.live_bytes -= size;
  munmap(pointer, size);
  return cudaSuccess;
}

}  // namespace

RuntimeState& EmulatedRuntime() { return Get().state; }

extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "emulated failure";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kNumDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kNumDevices) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t size) { return Allocate(data, size, current_device); }
cudaError_t cudaMallocHost(void** data, size_t size) { return Allocate(data, size, kPinned); }
cudaError_t cudaFree(void* data) { return Free(data); }
cudaError_t cudaFreeHost(void* data) { return Free(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::lock_guard lock(Get().mutex);
  *attributes = {};
  if (const Allocation* found = Find(pointer)) {
    attributes->type = found->device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = found->device;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::lock_guard lock(Get().mutex);
  *stream = &Get().streams.emplace_back();
  (*stream)->device = current_device;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(Get().mutex);
  RunUntil(EndOf(Resolve(stream)));
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(Get().mutex);
  ++Get().state.device_synchronisations;
  RunAll();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::lock_guard lock(Get().mutex);
  *event = EndOf(Resolve(stream));
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const std::lock_guard lock(Get().mutex);
  RunUntil(*event);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::lock_guard lock(Get().mutex);
  Resolve(stream).queue.emplace_back([place = *event] { RunUntil(place); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const std::lock_guard lock(Get().mutex);
  const auto on_device = [size](const void* pointer) {
    const Allocation* first = Find(pointer);
    return first != nullptr && first->device != kPinned &&
           first == Find(static_cast<const char*>(pointer) + size - 1);
  };
  if (on_device(to) != (kind != cudaMemcpyDeviceToHost) ||
      on_device(from) != (kind != cudaMemcpyHostToDevice)) {
    return cudaErrorInvalidValue;
  }
  Get().state.copied_bytes += size;
  return Enqueue(stream, [=] { std::memcpy(to, from, size); });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t stream) {
  const std::lock_guard lock(Get().mutex);
  if (std::exchange(Find(memory)->untouched, false) && value == 0) return cudaSuccess;
  return Enqueue(stream, [=] { std::memset(memory, value, size); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const std::lock_guard lock(Get().mutex);
  ++Get().state.launches;
  const cudaError_t error = Enqueue(stream, [=] { function(argument); });
  return error != cudaSuccess ? error : Get().state.launch_error;
}

}  // extern "C"
}  // namespace thresher::test

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
