// The back end of a site's first rank, whose vector is spread over all the ranks.
#pragma once

#include <functional>
#include <vector>

#include "kernels/host_picker.h"
#include "worker/layout.h"
#include "worker/site/passes.h"
#include "worker/site/segments.h"

namespace thresher {

// Each pass is one request, which every rank's SitePart answers for its own values. What travels is
// in proportion to the selection, except for Download and Upload. Its pointers are SiteAddresses.
//
// It picks and gathers the same bits as one back end with the whole vector would.
class SiteBackend final : public HostPicker {
 public:
  // Gives request(rank) to each rank, and returns their answers in order.
  using Ask = std::function<absl::StatusOr<std::vector<Packet>>(
      absl::FunctionRef<const Packet&(uint32_t rank)> request)>;

  // `tensors` are those of SiteParts, as `layout` has laid them out.
  SiteBackend(const std::vector<Weights>& tensors, const Layout& layout, uint64_t num_grains,
              uint32_t grain, std::vector<Segment> segments, Ask ask);

  // The whole tensors of the weights or of the gradients.
  std::vector<Buffer> Buffers(SiteAddress::Region region) const;

  absl::Status BeginScan(const ScanRule& rule) override;
  absl::Status Scan(const Gradient& part) override;
  absl::StatusOr<ScanResult> FinishScan() override;
  absl::Status Gather(const Gradient& gradient, const Selection& selection, WireType wire,
                      void* out) override;
  absl::Status Commit(const Gradient& gradient, std::span<const Update> updates,
                      WireType wire) override;
  float* TakeResidual() override;
  absl::StatusOr<void*> AddArray(ArrayType type) override;
  absl::StatusOr<Survey> SweepWeights(Sweep sweep, std::span<const Piece> weights,
                                      const Sharing& sharing) override;
  absl::Status Share(std::span<const Piece> weights, const Sharing& sharing,
                     std::span<const Update> updates, WireType wire) override;
  absl::Status Scale(const Gradient& unsent, const Selection& selection, float factor) override;
  absl::Status FillWithNan(const Gradient& gradient) override;
  absl::Status SumScores(const Gradient& gradient, std::span<Moments> out) override;
  float* residual() override { return residual_; }
  absl::Status Download(const void* from, std::span<std::byte> out) override;
  absl::Status Upload(std::span<const std::byte> bytes, void* to) override;

 private:
  absl::StatusOr<std::vector<Packet>> AskAll(const Packet& request);
  absl::Status AskWithUpdates(Packet request, std::span<const Update> updates, WireType wire);
  // The scan's finds among the grains that no rank has whole.
  absl::StatusOr<std::vector<Found>> ScanSplitGrains();
  // Calls visit(part, offset) for parts of a size that suits a message.
  absl::Status ForEachWindow(const void* address, uint64_t size_bytes,
                             absl::FunctionRef<absl::Status(const SiteBytes&, uint64_t)> visit);

  const std::vector<Segment> segments_;
  const Ask ask_;
  std::vector<Piece> tensors_;  // Only their ranges and types.
  std::vector<uint64_t> split_grains_;
  std::vector<ArrayType> arrays_ = {ArrayType::kFloat32};  // The residual is the first.
  float* residual_;
  ScanRule rule_;
  std::vector<Piece> scanned_;
  Scaling scaling_;
};

}  // namespace thresher
