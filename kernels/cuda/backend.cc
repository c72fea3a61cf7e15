#include "kernels/cuda/backend.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/passes.h"

// Makes the back end's device current until the end of the function.
#define THRESHER_ENTER_DEVICE()                \
  const DeviceScope scope(device_->ordinal()); \
  THRESHER_RETURN_IF_ERROR(scope.status())

namespace thresher::gpu {
namespace {

// Stages everything through the device's arenas, and recycles them whenever it has waited for the
// stream outside a scan.
class CudaBackend final : public Backend {
 public:
  CudaBackend(uint64_t vector_size, std::unique_ptr<Device> device)
      : vector_size_(vector_size), device_(std::move(device)) {}

  absl::Status CheckBuffer(const Buffer& buffer) const override {
    THRESHER_ENTER_DEVICE();
    return device_->CheckPointer(buffer.data);
  }

  absl::Status Borrow(const Buffer& buffer) override {
    THRESHER_ENTER_DEVICE();
    auto* const stream = static_cast<cudaStream_t>(buffer.stream);
    if (std::ranges::count(lenders_, stream) == 0) lenders_.push_back(stream);
    return device_->Order(stream, device_->stream());
  }

  absl::Status GiveBack() override {
    THRESHER_ENTER_DEVICE();
    absl::Status status;
    for (cudaStream_t stream : lenders_) status.Update(device_->Order(device_->stream(), stream));
    lenders_.clear();
    return status;
  }

  absl::Status BeginScan(const ScanRule& rule) override {
    THRESHER_ENTER_DEVICE();
    if (scanning_) THRESHER_RETURN_IF_ERROR(Drain());
    scanning_ = true;
    draw_key_ = rule.draw_key;
    const uint64_t capacity = std::min(rule.capacity, rule.range.size());
    scan_ = {rule.range.begin, rule.range.end, rule.threshold, capacity, {}, {}, {}};
    THRESHER_ASSIGN_OR_RETURN(scan_.counters, device_->scratch().Take<ScanCounters>(1));
    THRESHER_ASSIGN_OR_RETURN(scan_.indices, device_->scratch().Take<uint64_t>(capacity));
    THRESHER_ASSIGN_OR_RETURN(scan_.magnitudes, device_->scratch().Take<float>(capacity));
    return device_->Zero(scan_.counters, sizeof(ScanCounters));
  }

  absl::Status Scan(const Gradient& part) override {
    THRESHER_ENTER_DEVICE();
    THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, UploadTable(part));
    return ToStatus(draw_key_ ? LaunchMark(device_->stream(), table, scan_, *draw_key_)
                              : LaunchScan(device_->stream(), table, scan_),
                    "launching the scan");
  }

  absl::Status FinishScan(ScanResult& result) override {
    THRESHER_ENTER_DEVICE();
    THRESHER_ASSIGN_OR_RETURN(const ScanCounters* counters, Download(scan_.counters, 1));
    THRESHER_RETURN_IF_ERROR(device_->Wait());
    result.finite = counters->non_finite == 0;
    result.count = counters->count;
    result.candidates.clear();
    if (result.finite && result.count > 0 && result.count <= scan_.capacity) {
      THRESHER_RETURN_IF_ERROR(FetchCandidates(result.count, result.candidates));
    }
    Recycle();
    return absl::OkStatus();
  }

  absl::Status SumScores(const Gradient& gradient, std::span<Moments> out) override {
    THRESHER_ENTER_DEVICE();
    THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, UploadTable(gradient, kMomentChunk));
    THRESHER_ASSIGN_OR_RETURN(Moments* const lanes,
                              device_->scratch().Take<Moments>(table.num_tiles * kMomentLanes));
    THRESHER_ASSIGN_OR_RETURN(Moments* const tiles,
                              device_->scratch().Take<Moments>(table.num_tiles));
    THRESHER_RETURN_IF_ERROR(
        ToStatus(LaunchSumScores(device_->stream(), table, gradient.bare, lanes, tiles),
                 "launching the sums"));
    THRESHER_ASSIGN_OR_RETURN(const Moments* staged, Download(tiles, table.num_tiles));
    THRESHER_RETURN_IF_ERROR(Drain());
    for (size_t p = 0; p < table_.size(); ++p) {
      const uint64_t end = p + 1 < table_.size() ? table_[p + 1].first_tile : table.num_tiles;
      out[p] = {};
      for (uint64_t tile = table_[p].first_tile; tile < end; ++tile) out[p].Join(staged[tile]);
    }
    return absl::OkStatus();
  }

  absl::Status Merge(const Pairs& a, const Pairs& b, Pairs& sum) override {
    THRESHER_ENTER_DEVICE();
    THRESHER_ASSIGN_OR_RETURN(const DevicePairs first, UploadPairs(a));
    THRESHER_ASSIGN_OR_RETURN(const DevicePairs second, UploadPairs(b));
    DevicePairs merged = {a.size() + b.size(), {}, {}};
    THRESHER_ASSIGN_OR_RETURN(merged.indices, device_->scratch().Take<uint64_t>(merged.size));
    THRESHER_ASSIGN_OR_RETURN(merged.values, device_->scratch().Take<float>(merged.size));
    THRESHER_RETURN_IF_ERROR(
        ToStatus(LaunchMerge(device_->stream(), first, second, merged), "launching the merge"));
    THRESHER_ASSIGN_OR_RETURN(const uint64_t* indices, Download(merged.indices, merged.size));
    THRESHER_ASSIGN_OR_RETURN(const float* values, Download(merged.values, merged.size));
    THRESHER_RETURN_IF_ERROR(Drain());
    sum.Resize(0);
    for (uint64_t i = 0; i < merged.size; ++i) {
      if (indices[i] != kHole) sum.Add(indices[i], values[i]);
    }
    return absl::OkStatus();
  }

  absl::Status Gather(const Gradient& gradient, Runs runs, WireType wire, void* out) override {
    if (runs.starts.empty()) return absl::OkStatus();
    THRESHER_ENTER_DEVICE();
    THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, UploadTable(gradient));
    THRESHER_ASSIGN_OR_RETURN(DeviceRuns positions, UploadRuns(runs, wire));
    const size_t size_bytes = positions.count * SizeOf(wire);
    THRESHER_ASSIGN_OR_RETURN(char* const values, device_->scratch().Take<char>(size_bytes));
    positions.values = values;
    THRESHER_RETURN_IF_ERROR(
        ToStatus(LaunchGather(device_->stream(), table, positions), "launching the gather"));
    THRESHER_ASSIGN_OR_RETURN(const char* staged, Download(values, size_bytes));
    THRESHER_RETURN_IF_ERROR(Drain());
    std::memcpy(out, staged, size_bytes);
    return absl::OkStatus();
  }

  // Takes all its memory before the first launch, so that running out changes nothing.
  absl::Status Commit(const Gradient& gradient, std::span<const Update> updates,
                      WireType wire) override {
    THRESHER_ENTER_DEVICE();
    THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, UploadTable(gradient));
    std::vector<DeviceRuns> all;
    for (const Update& update : updates) {
      THRESHER_ASSIGN_OR_RETURN(DeviceRuns positions, UploadRuns(update.runs, wire));
      const std::span means(static_cast<const char*>(update.means), positions.count * SizeOf(wire));
      THRESHER_ASSIGN_OR_RETURN(positions.values, Upload<char>(means));
      if (update.refunds != nullptr) {
        THRESHER_ASSIGN_OR_RETURN(positions.refunds,
                                  Upload<float>(std::span(update.refunds, positions.count)));
      }
      all.push_back(positions);
    }
    cudaError_t error = LaunchAbsorb(device_->stream(), table);
    for (const DeviceRuns& positions : all) {
      if (error == cudaSuccess) error = LaunchSettle(device_->stream(), table, positions);
    }
    return ToStatus(error, "launching the commit");
  }

  absl::Status FillWithNan(const Gradient& gradient) override {
    THRESHER_ENTER_DEVICE();
    THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, UploadTable(gradient));
    return ToStatus(LaunchFillWithNan(device_->stream(), table), "launching the fill");
  }

  absl::Status ReadResidual(uint64_t begin, std::span<float> out) override {
    THRESHER_ENTER_DEVICE();
    THRESHER_RETURN_IF_ERROR(device_->Copy(out.data(), device_->residual() + begin,
                                           out.size_bytes(), cudaMemcpyDeviceToHost));
    return Drain();
  }

  absl::Status WriteResidual(uint64_t begin, std::span<const float> values) override {
    THRESHER_ENTER_DEVICE();
    THRESHER_RETURN_IF_ERROR(device_->Copy(device_->residual() + begin, values.data(),
                                           values.size_bytes(), cudaMemcpyHostToDevice));
    return Drain();
  }

 private:
  void Recycle() {
    scanning_ = false;
    device_->Recycle();
  }

  // What was staged can still be read afterwards, until more is.
  absl::Status Drain() {
    THRESHER_RETURN_IF_ERROR(device_->Wait());
    Recycle();
    return absl::OkStatus();
  }

  // Queues a copy of `values`, converted to T. Returns where it will be on the device.
  template <typename T, typename From>
  absl::StatusOr<T*> Upload(std::span<const From> values) {
    THRESHER_ASSIGN_OR_RETURN(T* const staged, device_->pinned().Take<T>(values.size()));
    THRESHER_ASSIGN_OR_RETURN(T* const target, device_->scratch().Take<T>(values.size()));
    std::ranges::transform(values, staged, [](const From& value) { return static_cast<T>(value); });
    THRESHER_RETURN_IF_ERROR(
        device_->Copy(target, staged, values.size() * sizeof(T), cudaMemcpyHostToDevice));
    return target;
  }

  // Queues a copy to the host. Returns where it will be once the stream has been waited for.
  template <typename T>
  absl::StatusOr<const T*> Download(const T* source, size_t count) {
    THRESHER_ASSIGN_OR_RETURN(T* const staged, device_->pinned().Take<T>(count));
    THRESHER_RETURN_IF_ERROR(
        device_->Copy(staged, source, count * sizeof(T), cudaMemcpyDeviceToHost));
    return staged;
  }

  absl::StatusOr<DeviceGradient> UploadTable(const Gradient& gradient,
                                             uint64_t tile_size = kTileSize) {
    table_.clear();
    uint64_t tiles = 0;
    for (const Piece& p : gradient.pieces) {
      table_.push_back({p.range.begin, p.range.end, tiles, p.data, p.weights, p.threshold, p.dtype,
                        p.weight_dtype, p.idle});
      tiles += (p.range.size() + tile_size - 1) / tile_size;
    }
    THRESHER_ASSIGN_OR_RETURN(const DevicePiece* pieces,
                              Upload<DevicePiece>(std::span<const DevicePiece>(table_)));
    return DeviceGradient{pieces, table_.size(), tiles, device_->residual(), gradient.scaling};
  }

  absl::StatusOr<DeviceRuns> UploadRuns(Runs runs, WireType wire) {
    DeviceRuns out = {
        {}, vector_size_ > UINT32_MAX, runs.length, runs.Count(vector_size_), wire, {}, {}};
    if (out.wide) {
      THRESHER_ASSIGN_OR_RETURN(out.starts, Upload<uint64_t>(runs.starts));
    } else {
      THRESHER_ASSIGN_OR_RETURN(out.starts, Upload<uint32_t>(runs.starts));
    }
    return out;
  }

  absl::StatusOr<DevicePairs> UploadPairs(const Pairs& pairs) {
    DevicePairs out = {pairs.size(), {}, {}};
    THRESHER_ASSIGN_OR_RETURN(out.indices, Upload<uint64_t>(std::span(pairs.indices)));
    THRESHER_ASSIGN_OR_RETURN(out.values, Upload<float>(std::span(pairs.values)));
    return out;
  }

  absl::Status FetchCandidates(uint64_t count, Candidates& candidates) {
    THRESHER_ASSIGN_OR_RETURN(char* const scratch,
                              device_->scratch().Take<char>(SortScratchBytes(count)));
    THRESHER_RETURN_IF_ERROR(
        ToStatus(LaunchSort(device_->stream(), scan_, count, scratch), "launching the sort"));
    THRESHER_ASSIGN_OR_RETURN(const uint64_t* indices, Download(scan_.indices, count));
    THRESHER_ASSIGN_OR_RETURN(const float* magnitudes, Download(scan_.magnitudes, count));
    THRESHER_RETURN_IF_ERROR(device_->Wait());
    candidates.indices.assign(indices, indices + count);
    candidates.magnitudes.assign(magnitudes, magnitudes + count);
    return absl::OkStatus();
  }

  const uint64_t vector_size_;
  const std::unique_ptr<Device> device_;
  std::vector<cudaStream_t> lenders_;
  std::vector<DevicePiece> table_;
  DeviceScan scan_{};
  std::optional<uint64_t> draw_key_;
  bool scanning_ = false;
};

}  // namespace
}  // namespace thresher::gpu

namespace thresher {

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(uint64_t vector_size, int device) {
  THRESHER_ASSIGN_OR_RETURN(auto opened, gpu::Device::Open(device, vector_size));
  return std::make_unique<gpu::CudaBackend>(vector_size, std::move(opened));
}

}  // namespace thresher
