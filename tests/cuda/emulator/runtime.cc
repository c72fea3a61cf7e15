#include "tests/cuda/emulator/runtime.h"

#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "tests/cuda/emulator/allocation.h"
#include "tests/cuda/emulator/fault.h"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name):
// the names are CUDA's.

struct CUstream_st {
  int device = 0;
  std::deque<std::function<void()>> queue;
  double milliseconds = 0;
};

struct CUevent_st {
  // A place in a stream's queue.
  struct Record {
    CUstream_st* stream = nullptr;
    bool queried = false;
    std::optional<double> reached;  // By the stream's clock.
  };

  std::shared_ptr<Record> record;
  bool timed = false;
};

namespace thresher::emulator {
namespace {

using Record = CUevent_st::Record;

constexpr int kNumDevices = 2;
constexpr int kPinned = -1;

struct Block {
  std::unique_ptr<Allocation> allocation;
  int device;
  bool zeros;
};

struct Runtime {
  std::mutex mutex;
  State state;
  std::map<const char*, Block> blocks;
  std::map<cudaEvent_t, std::unique_ptr<CUevent_st>> events;
  // The first are the devices' default streams. None is removed, since an event may point at it.
  std::deque<CUstream_st> streams = {{.device = 0, .queue = {}}, {.device = 1, .queue = {}}};
};

Runtime& Get() {
  static Runtime runtime;
  return runtime;
}

thread_local int current_device = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t Fail(cudaError_t error) { return last_error = error; }

CUstream_st& Resolve(cudaStream_t stream) {
  return stream != nullptr ? *stream : Get().streams[static_cast<size_t>(current_device)];
}

void RunNext(CUstream_st& stream) {
  if (Get().state.stalled) Fault("a call blocks for as long as the device is stalled");
  const std::function<void()> work = std::move(stream.queue.front());
  stream.queue.pop_front();
  work();
}

void Reach(const std::shared_ptr<Record>& record) {
  while (record != nullptr && !record->reached) RunNext(*record->stream);
}

void Drain(CUstream_st& stream) {
  while (!stream.queue.empty()) RunNext(stream);
}

void DrainAll() {
  ++Get().state.device_synchronisations;
  for (CUstream_st& stream : Get().streams) Drain(stream);
}

void ForEachBlock(int device, void (Allocation::*action)()) {
  for (const auto& [data, block] : Get().blocks) {
    if (block.device == device) std::invoke(action, block.allocation);
  }
}

// Queues work that can reach the memory of the stream's device, and of no other.
cudaError_t Enqueue(cudaStream_t handle, float milliseconds, std::function<void()> work) {
  CUstream_st& stream = Resolve(handle);
  if (stream.device != current_device) return Fail(cudaErrorInvalidResourceHandle);
  stream.queue.emplace_back([&stream, milliseconds, work = std::move(work)] {
    ForEachBlock(stream.device, &Allocation::Reveal);
    work();
    ForEachBlock(stream.device, &Allocation::Hide);
    stream.milliseconds += milliseconds;
  });
  return cudaSuccess;
}

// The block that holds all those bytes, or null.
Block* Find(const void* pointer, size_t size) {
  const auto* const address = static_cast<const char*>(pointer);
  auto found = Get().blocks.upper_bound(address);
  if (found == Get().blocks.begin()) return nullptr;
  --found;
  const size_t end = static_cast<size_t>(address - found->first) + size;
  return end <= found->second.allocation->bytes().size() ? &found->second : nullptr;
}

bool OnDevice(const void* pointer, size_t size) {
  const Block* block = Find(pointer, size);
  return block != nullptr && block->device != kPinned;
}

cudaError_t Allocate(void** pointer, size_t size, int device) {
  const std::lock_guard lock(Get().mutex);
  State& state = Get().state;
  if (state.live_bytes + size > state.memory_limit_bytes) return Fail(cudaErrorMemoryAllocation);
  auto allocation = std::make_unique<Allocation>(size);
  char* const data = allocation->bytes().data();
  if (data == nullptr) return Fail(cudaErrorMemoryAllocation);
  if (device != kPinned) allocation->Hide();
  const bool zeros = allocation->vast();
  Get().blocks[data] = {std::move(allocation), device, zeros};
  ++state.allocations;
  state.live_bytes += size;
  if (device == kPinned) state.pinned_bytes += size;
  *pointer = data;
  return cudaSuccess;
}

// As in CUDA, this waits for everything.
cudaError_t Free(void* pointer) {
  const std::lock_guard lock(Get().mutex);
  if (pointer == nullptr) return cudaSuccess;
  DrainAll();
  const auto block = Get().blocks.extract(static_cast<char*>(pointer));
  if (block.empty()) Fault("freeing what was not allocated");
  const size_t size = block.mapped().allocation->bytes().size();
  Get().state.live_bytes -= size;
  if (block.mapped().device == kPinned) Get().state.pinned_bytes -= size;
  return cudaSuccess;
}

}  // namespace

State& GetState() { return Get().state; }

cudaError_t Launch(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  const std::lock_guard lock(Get().mutex);
  State& state = Get().state;
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.y * grid.z * block.y * block.z != 1) Fault("only one dimension is emulated");
  if (grid.x == 0 || block.x == 0 || block.x > kMostThreads) {
    return Fail(cudaErrorInvalidConfiguration);
  }
  if (state.launch_error != cudaSuccess) return Fail(state.launch_error);
  ++state.launches;
  return Enqueue(config.stream, state.launch_milliseconds, [=, &state, kernel = std::move(kernel)] {
    RunGrid(grid.x, block.x, kernel, state.schedule);
  });
}

cudaError_t RunOnDevice(cudaStream_t stream, std::function<void()> work) {
  const std::lock_guard lock(Get().mutex);
  return Enqueue(stream, 0, std::move(work));
}

extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "emulated failure";
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kNumDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  std::string_view("Emulator").copy(properties->name, sizeof(properties->name));
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kNumDevices) return Fail(cudaErrorInvalidDevice);
  current_device = device;
  const std::lock_guard lock(Get().mutex);
  Get().state.opened_devices |= 1U << device;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(Get().mutex);
  DrainAll();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t size) { return Allocate(data, size, current_device); }
cudaError_t cudaMallocHost(void** data, size_t size) { return Allocate(data, size, kPinned); }
cudaError_t cudaFree(void* data) { return Free(data); }
cudaError_t cudaFreeHost(void* data) { return Free(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::lock_guard lock(Get().mutex);
  *attributes = {};
  if (const Block* found = Find(pointer, 1)) {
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
  Drain(Resolve(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::lock_guard lock(Get().mutex);
  Resolve(stream).queue.emplace_back([record = event->record] { Reach(record); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const std::lock_guard lock(Get().mutex);
  auto made = std::make_unique<CUevent_st>();
  made->timed = (flags & cudaEventDisableTiming) == 0;
  *event = made.get();
  Get().events[*event] = std::move(made);
  ++Get().state.live_events;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const std::lock_guard lock(Get().mutex);
  Get().state.live_events -= Get().events.erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const std::lock_guard lock(Get().mutex);
  CUstream_st& stream = Resolve(handle);
  event->record = std::make_shared<Record>();
  event->record->stream = &stream;
  stream.queue.emplace_back(
      [record = event->record] { record->reached = record->stream->milliseconds; });
  return cudaSuccess;
}

// The first question about a record always comes too early.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock(Get().mutex);
  if (Get().state.capturing && capture_mode == cudaStreamCaptureModeGlobal) {
    return Fail(cudaErrorStreamCaptureUnsupported);
  }
  if (event->record == nullptr || event->record->reached) return cudaSuccess;
  if (!std::exchange(event->record->queried, true) || Get().state.stalled) {
    return Fail(cudaErrorNotReady);
  }
  Reach(event->record);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  const std::lock_guard lock(Get().mutex);
  for (cudaEvent_t event : {start, stop}) {
    if (!event->timed || event->record == nullptr) return Fail(cudaErrorInvalidResourceHandle);
    if (!event->record->reached) return Fail(cudaErrorNotReady);
  }
  *milliseconds = static_cast<float>(*stop->record->reached - *start->record->reached);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const std::lock_guard lock(Get().mutex);
  if (OnDevice(to, size) != (kind != cudaMemcpyDeviceToHost) ||
      OnDevice(from, size) != (kind != cudaMemcpyHostToDevice)) {
    return Fail(cudaErrorInvalidValue);
  }
  Get().state.copied_bytes += size;
  return Enqueue(stream, Get().state.copy_milliseconds, [=] { std::memcpy(to, from, size); });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t stream) {
  const std::lock_guard lock(Get().mutex);
  if (!OnDevice(memory, size)) return Fail(cudaErrorInvalidValue);
  if (std::exchange(Find(memory, size)->zeros, false) && value == 0) return cudaSuccess;
  return Enqueue(stream, 0, [=] { std::memset(memory, value, size); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const std::lock_guard lock(Get().mutex);
  Resolve(stream).queue.emplace_back([=] { function(argument); });
  return cudaSuccess;
}

}  // extern "C"
}  // namespace thresher::emulator

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
