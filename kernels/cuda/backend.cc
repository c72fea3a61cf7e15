#include "kernels/cuda/backend.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/pick_maker.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/scanner.h"
#include "kernels/cuda/summer.h"
#include "kernels/merge.h"
#include "kernels/top.h"

// Makes the back end's device current until the end of the function.
#define THRESHER_ENTER_DEVICE()                \
  const DeviceScope scope(device_->ordinal()); \
  THRESHER_RETURN_IF_ERROR(scope.status())

namespace thresher::gpu {
namespace {

using Account = Stream::Account;

// Candidates stay on the device, unless there are more than its scratch memory was sized for.
class CudaBackend final : public Backend {
 public:
  CudaBackend(const CudaOptions& options, std::unique_ptr<Device> device)
      : Backend(options.num_grains, options.grain), device_(std::move(device)) {}

  absl::Status CheckBuffer(const Buffer& buffer) const override {
    THRESHER_ENTER_DEVICE();
    return CheckPointer(device_->ordinal(), buffer.data);
  }

  absl::Status Borrow(const Buffer& buffer) override {
    THRESHER_ENTER_DEVICE();
    auto* const stream = static_cast<cudaStream_t>(buffer.stream);
    if (std::ranges::count(lenders_, stream) == 0) lenders_.push_back(stream);
    return device_->stream().Follow(stream);
  }

  absl::Status GiveBack() override {
    THRESHER_ENTER_DEVICE();
    absl::Status status;
    for (cudaStream_t stream : lenders_) status.Update(device_->stream().Precede(stream));
    lenders_.clear();
    return status;
  }

  DeviceTime TakeDeviceTime() override { return device_->stream().TakeTime(); }

  absl::Status BeginScan(const ScanRule& rule) override {
    THRESHER_ENTER_DEVICE();
    DropAll();
    return scanner_.Begin(rule);
  }

  absl::Status Scan(const Gradient& part) override {
    THRESHER_ENTER_DEVICE();
    return scanner_.Scan(part);
  }

  absl::StatusOr<ScanResult> FinishScan() override {
    THRESHER_ENTER_DEVICE();
    return scanner_.Finish();
  }

  absl::Status KeepLargest(const Gradient& gradient, Range range, uint64_t count) override {
    THRESHER_ENTER_DEVICE();
    summer_.Forget();
    uint64_t available = 0;
    gradient.ForEachPart(ValuesOf(range), [&](const Piece& part) {
      available += part.idle ? 0 : GrainsOf(part).size();
    });
    count = std::min(count, available);
    if (!on_host_ && count <= device_->room().slots) {
      const bool enough = count == 0 || (scanner_.in_slots() && scanner_.size() >= count);
      return enough ? picks_.KeepLargest(count) : picks_.TopUp(gradient, range, count);
    }
    if ((on_host_ ? on_host_->size() : scanner_.size()) < count) {
      THRESHER_ASSIGN_OR_RETURN(on_host_, Top(*this, gradient, range, count));
    }
    THRESHER_RETURN_IF_ERROR(MoveToHost());
    on_host_->KeepLargest(count);
    return absl::OkStatus();
  }

  absl::StatusOr<CandidateSummary> Summarise() override {
    THRESHER_ENTER_DEVICE();
    if (on_device()) return picks_.Summarise();
    THRESHER_RETURN_IF_ERROR(MoveToHost());
    return thresher::Summarise(*on_host_);
  }

  absl::StatusOr<std::vector<CodedList>> Deal(const Dealing& dealing) override {
    THRESHER_ENTER_DEVICE();
    if (on_device()) {
      THRESHER_ASSIGN_OR_RETURN(auto lists, picks_.Deal(dealing));
      if (lists) return *std::move(lists);
    }
    THRESHER_ASSIGN_OR_RETURN(const Candidates candidates, TakeCandidates());
    return thresher::Deal(candidates, dealing);
  }

  absl::StatusOr<Candidates> TakeCandidates() override {
    THRESHER_ENTER_DEVICE();
    THRESHER_RETURN_IF_ERROR(MoveToHost());
    return *std::exchange(on_host_, std::nullopt);
  }

  absl::Status SumScores(const Gradient& gradient, std::span<Moments> out) override {
    THRESHER_ENTER_DEVICE();
    DropAll();
    THRESHER_RETURN_IF_ERROR(device_->Begin(Account::kWork));
    uint64_t num_chunks = 0;
    for (const Piece& piece : gradient.pieces) num_chunks += CountChunks(piece.range);
    THRESHER_ASSIGN_OR_RETURN(
        DeviceGradient table,
        device_->Describe(Device::kChunked, 0, EntriesFor(gradient.pieces, 0, CountChunks),
                          gradient.scaling));
    table.num_blocks = static_cast<uint32_t>(num_chunks);
    const Mirror<Moments> chunks = device_->workspace().Output<Moments>(num_chunks);
    THRESHER_RETURN_IF_ERROR(device_->Launch("launching the sums", [&](cudaStream_t stream) {
      return LaunchSumScores(stream, table, gradient.bare, chunks.device);
    }));
    THRESHER_RETURN_IF_ERROR(device_->Fetch(chunks, num_chunks));
    auto chunk = chunks.host.begin();
    for (size_t p = 0; p < out.size(); ++p) {
      out[p] = {};
      for (uint64_t i = CountChunks(gradient.pieces[p].range); i > 0; --i) out[p].Join(*chunk++);
    }
    return absl::OkStatus();
  }

  // Both lists and their sum are in host memory.
  absl::Status Merge(const Pairs& a, const Pairs& b, Pairs& sum) override {
    thresher::Merge(a, b, sum);
    return absl::OkStatus();
  }

  absl::Status Gather(const Gradient& gradient, const Selection& selection, WireType wire,
                      void* out) override {
    THRESHER_ENTER_DEVICE();
    DropCandidates();
    return summer_.Gather(gradient, selection, wire, out);
  }

  absl::Status Commit(const Gradient& gradient, std::span<const Update> updates,
                      WireType wire) override {
    THRESHER_ENTER_DEVICE();
    DropCandidates();
    return summer_.Commit(gradient, updates, wire);
  }

  float* TakeResidual() override { return device_->TakeResidual(); }

  absl::StatusOr<void*> AddArray(ArrayType type) override {
    THRESHER_ENTER_DEVICE();
    return device_->AddArray(type, "a replica");
  }

  absl::StatusOr<Survey> SweepWeights(Sweep sweep, std::span<const Piece> weights,
                                      const Sharing& sharing) override {
    THRESHER_ENTER_DEVICE();
    DropAll();
    THRESHER_RETURN_IF_ERROR(device_->Begin(Account::kCommit));
    THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, device_->DescribeWeights(weights));
    Stream& stream = device_->stream();
    const Mirror<DeviceSums> sums = device_->workspace().Output<DeviceSums>(kSurveySums);
    const Mirror<Counter> largest = device_->workspace().Output<Counter>(weights.size());
    THRESHER_RETURN_IF_ERROR(stream.Zero(sums.device, sums.host.size_bytes()));
    THRESHER_RETURN_IF_ERROR(stream.Zero(largest.device, largest.host.size_bytes()));
    THRESHER_RETURN_IF_ERROR(device_->Launch("launching a sweep", [&](cudaStream_t own) {
      const DeviceSurvey survey = {sums.device, largest.device};
      if (sweep != Sweep::kAbsorb) return LaunchSweep(own, sweep, table, sharing, survey);
      if (!device_->IsOffloaded(sharing.shared)) {
        return LaunchAbsorb(own, table, {0, 0, table.num_blocks}, sharing, survey);
      }
      return device_->offloader().Absorb(own, device_->workspace(), EntriesFor(weights), table,
                                         sharing, survey);
    }));
    THRESHER_RETURN_IF_ERROR(Workspace::Download(stream, sums, kSurveySums));
    THRESHER_RETURN_IF_ERROR(device_->Fetch(largest, weights.size()));
    Survey whole(weights.size());
    for (size_t piece = 0; const Counter bits : largest.host) {
      whole.Add(piece++, {.largest_bits = static_cast<uint32_t>(bits)});
    }
    for (const DeviceSums& part : sums.host) {
      whole.fingerprint += part.fingerprint;
      whole.gap_squares += part.gap_squares;
      whole.shared_squares += part.shared_squares;
      whole.num_steady += part.num_steady;
      whole.num_turned += part.num_turned;
    }
    return whole;
  }

  absl::Status Share(std::span<const Piece> weights, const Sharing& sharing,
                     std::span<const Update> updates, WireType wire) override {
    THRESHER_ENTER_DEVICE();
    DropCandidates();
    return summer_.Share(weights, sharing, updates, wire);
  }

  absl::Status Scale(const Gradient& unsent, const Selection& selection, float factor) override {
    THRESHER_ENTER_DEVICE();
    DropAll();
    return summer_.Scale(unsent, selection, factor);
  }

  absl::Status FillWithNan(const Gradient& gradient) override {
    THRESHER_ENTER_DEVICE();
    DropAll();
    THRESHER_RETURN_IF_ERROR(device_->Begin(Account::kCommit));
    THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, device_->DescribeWhole(gradient));
    return device_->Launch("launching the fill",
                           [&](cudaStream_t stream) { return LaunchFillWithNan(stream, table); });
  }

  float* residual() override { return device_->residual(); }

  // These two go through pinned memory, since a copy to or from pageable memory blocks, and cannot
  // time out.
  absl::Status Download(const void* from, std::span<std::byte> out) override {
    const auto* const source = static_cast<const std::byte*>(from);
    return InParts(out.size(), [&](std::span<std::byte> pinned, uint64_t offset) {
      const std::byte* part = source + offset;
      if (!device_->IsOffloaded(from)) {
        THRESHER_RETURN_IF_ERROR(
            device_->stream().Copy(pinned.data(), part, pinned.size(), cudaMemcpyDeviceToHost));
        THRESHER_RETURN_IF_ERROR(device_->stream().Wait());
        part = pinned.data();
      }
      std::copy_n(part, pinned.size(), &out[offset]);
      return absl::OkStatus();
    });
  }

  absl::Status Upload(std::span<const std::byte> bytes, void* to) override {
    return InParts(bytes.size(), [&](std::span<std::byte> pinned, uint64_t offset) {
      std::byte* const part = static_cast<std::byte*>(to) + offset;
      const bool direct = device_->IsOffloaded(to);
      std::copy_n(&bytes[offset], pinned.size(), direct ? part : pinned.data());
      return device_->stream().Copy(part, pinned.data(), direct ? 0 : pinned.size(),
                                    cudaMemcpyHostToDevice);
    });
  }

 private:
  bool on_device() const { return !on_host_ && scanner_.size() > 0 && scanner_.in_slots(); }

  absl::Status MoveToHost() {
    if (on_host_) return absl::OkStatus();
    THRESHER_ASSIGN_OR_RETURN(on_host_, scanner_.Take());
    return absl::OkStatus();
  }

  void DropCandidates() {
    scanner_.Drop();
    on_host_.reset();
  }

  // Frees the workspace.
  void DropAll() {
    DropCandidates();
    summer_.Forget();
  }

  // Calls copy(pinned, offset) for each part of that many bytes, with the stream idle.
  absl::Status InParts(uint64_t size_bytes,
                       absl::FunctionRef<absl::Status(std::span<std::byte>, uint64_t)> copy) {
    THRESHER_ENTER_DEVICE();
    DropAll();
    const uint64_t most = device_->room().size_bytes;
    for (uint64_t offset = 0; offset < size_bytes; offset += most) {
      THRESHER_RETURN_IF_ERROR(device_->Begin(Account::kNone));
      const uint64_t count = std::min(most, size_bytes - offset);
      THRESHER_RETURN_IF_ERROR(copy(device_->workspace().Output<std::byte>(count).host, offset));
    }
    return absl::OkStatus();
  }

  const std::unique_ptr<Device> device_;
  Scanner scanner_{*device_};
  PickMaker picks_{*device_, scanner_};
  Summer summer_{*device_};
  std::optional<Candidates> on_host_;  // In place of the scanner's.
  std::vector<cudaStream_t> lenders_;
};

}  // namespace
}  // namespace thresher::gpu

namespace thresher {

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const CudaOptions& options) {
  THRESHER_ASSIGN_OR_RETURN(auto opened, gpu::Device::Open(options));
  return std::make_unique<gpu::CudaBackend>(options, std::move(opened));
}

}  // namespace thresher
