#include "kernels/cuda/device.h"

#include <algorithm>
#include <bit>

#include "common/status.h"
#include "kernels/cuda/runtime.h"

namespace thresher::gpu {
namespace {

absl::Status Allocated(cudaError_t error, size_t size_bytes, absl::string_view what) {
  return ToStatus(error, absl::StrFormat("allocating %d bytes of %s", size_bytes, what));
}

}  // namespace

Device::Device(const CudaOptions& options)
    : ordinal_(options.device),
      grain_bits_(static_cast<uint32_t>(std::countr_zero(options.grain))),
      vector_size_(options.num_grains * options.grain),
      offload_(options.offload),
      room_(options),
      stream_(options) {}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const CudaOptions& options) {
  const DeviceScope scope(options.device);
  THRESHER_RETURN_IF_ERROR(scope.status());
  std::unique_ptr<Device> device(new Device(options));
  THRESHER_RETURN_IF_ERROR(device->stream_.Open());
  if (options.offload) THRESHER_RETURN_IF_ERROR(device->offloader_.emplace().Open());
  for (const auto load : {LoadScan, LoadPicks, LoadGather, LoadCommit, LoadSumScores, LoadSweeps}) {
    THRESHER_RETURN_IF_ERROR(ToStatus(load(), "loading the kernels"));
  }
  THRESHER_ASSIGN_OR_RETURN(void* const residual,
                            device->AddArray(ArrayType::kFloat32, "the residual"));
  device->residual_ = static_cast<float*>(residual);
  THRESHER_RETURN_IF_ERROR(device->AllocateScratch());
  THRESHER_RETURN_IF_ERROR(device->Launch("loading the kernels", [&](cudaStream_t stream) {
    return LoadRunningTotals(stream, device->prefix_space_);
  }));
  return device;
}

Device::~Device() {
  const DeviceScope scope(ordinal_);
  offloader_.reset();
  // Freeing would block for as long as the device is stuck.
  if (!stream_.Close()) return;
  for (const auto array : arrays_) offload_ ? cudaFreeHost(array.data()) : cudaFree(array.data());
  cudaFree(scratch_);
  cudaFreeHost(pinned_);
}

absl::Status Device::Begin(Stream::Account account, size_t kept_bytes) {
  THRESHER_RETURN_IF_ERROR(stream_.Wait());
  workspace_.Reset(kept_bytes);
  stream_.ChargeTo(account);
  return absl::OkStatus();
}

absl::StatusOr<DeviceGradient> Device::Describe(Table table, size_t first,
                                                std::span<const DevicePiece> entries,
                                                Scaling scaling) {
  THRESHER_ASSIGN_OR_RETURN(const DevicePiece* const pieces,
                            tables_[table].Set(stream_, first, entries));
  const uint64_t tiles =
      entries.empty()
          ? 0
          : entries.back().first_block + CountTiles({entries.back().begin, entries.back().end});
  return DeviceGradient{pieces,
                        static_cast<uint32_t>(entries.size()),
                        static_cast<uint32_t>(tiles),
                        residual(),
                        scaling,
                        grain_bits_};
}

absl::Status Device::Launch(absl::string_view doing,
                            absl::FunctionRef<cudaError_t(cudaStream_t)> launch) {
  THRESHER_RETURN_IF_ERROR(workspace_.Upload(stream_));
  return stream_.Launch(doing, launch);
}

absl::StatusOr<void*> Device::AddArray(ArrayType type, absl::string_view what) {
  const size_t size_bytes = vector_size_ * SizeOf(type);
  void* memory = nullptr;
  // Kernels reach pinned memory by the same address as the host does.
  THRESHER_RETURN_IF_ERROR(
      Allocated(offload_ ? cudaMallocHost(&memory, size_bytes) : cudaMalloc(&memory, size_bytes),
                size_bytes, absl::StrCat(offload_ ? "pinned" : "device", " memory for ", what)));
  arrays_.emplace_back(static_cast<std::byte*>(memory), size_bytes);
  if (offload_) std::ranges::fill(arrays_.back(), std::byte{0});
  if (!offload_) THRESHER_RETURN_IF_ERROR(stream_.Zero(memory, size_bytes));
  return memory;
}

bool Device::IsOffloaded(const void* address) const {
  return offload_ && std::ranges::any_of(arrays_, [&](std::span<std::byte> array) {
           const auto* const byte = static_cast<const std::byte*>(address);
           const std::less<> before;
           return !before(byte, array.data()) && before(byte, array.data() + array.size());
         });
}

absl::Status Device::AllocateScratch() {
  const auto num_sums = static_cast<uint32_t>(room_.sums);
  size_t storage_bytes = 0;
  THRESHER_RETURN_IF_ERROR(
      ToStatus(SizeRunningTotals(num_sums, storage_bytes), "sizing the prefix sums"));
  const size_t scratch_bytes =
      room_.size_bytes + kNumTables * Workspace::Bytes<DevicePiece>(room_.pieces) +
      Workspace::Bytes<uint64_t>(num_sums) + Workspace::Bytes<char>(storage_bytes);
  THRESHER_RETURN_IF_ERROR(
      Allocated(cudaMalloc(&scratch_, scratch_bytes), scratch_bytes, "device memory for scratch"));
  THRESHER_RETURN_IF_ERROR(
      Allocated(cudaMallocHost(&pinned_, scratch_bytes), scratch_bytes, "pinned memory"));
  Workspace all(pinned_, scratch_, scratch_bytes);
  const Mirror<char> front = all.Output<char>(room_.size_bytes);
  workspace_ = {front.host.data(), front.device, room_.size_bytes};
  for (PieceTable& table : tables_) table = PieceTable(all.Output<DevicePiece>(room_.pieces));
  prefix_space_ = {all.Output<uint64_t>(num_sums).device, num_sums,
                   all.Output<char>(storage_bytes).device, storage_bytes};
  return absl::OkStatus();
}

}  // namespace thresher::gpu
