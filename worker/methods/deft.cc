// DEFT (Yoon and Oh, ICPP 2023): one rank deals the segments out, and each rank picks the exact top
// of its own, with more from those whose norm is larger.
#include <algorithm>
#include <bit>
#include <cmath>

#include "common/status.h"
#include "common/wire/bit_packing.h"
#include "kernels/top.h"
#include "worker/methods/deft_plan.h"
#include "worker/methods/method.h"
#include "worker/step/picker.h"

namespace thresher {
namespace {

// The leader's relay has a field for each segment: its bin, or n if it is sent whole.
class Deft final : public Picker {
 public:
  Deft() : Picker(Traits()) {}

  uint64_t ExtraPieces(const Layout& layout, const JobShape& shape) const override {
    return deft::Segments(layout, shape.world_size()).size();
  }

  absl::Status Prepare(Step& step) override {
    if (segments_.empty()) segments_ = deft::Segments(step.layout, step.shape.world_size());
    if (step.finite()) THRESHER_RETURN_IF_ERROR(SetQuotas(step));
    if (step.rank != Leader(step)) return absl::OkStatus();
    Message deal;
    deal.header.set_rank(step.rank);
    deal.header.mutable_relay()->set_non_finite(!step.finite());
    if (step.finite()) deal.SetPayload(Bins(step));
    step.mail.Relay(kPickerStage, std::nullopt, deal);
    return step.mail.Accept(deal);  // The leader need not wait for its own.
  }

  bool CanPick(Step& step) const override {
    return step.mail.Await(kPickerStage, Leader(step)) != nullptr;
  }

  Picks Pick(Step& step, wire::LoadReport& report) override {
    const Message& deal = *step.mail.Await(kPickerStage, Leader(step));
    if (deal.header.relay().non_finite()) return Deal({}, DealingFor(step));
    const uint32_t bits = FieldBits(step);
    if (deal.payload.size() != BytesForBits(segments_.size() * bits)) {
      return Invalid("the bins from rank %d take %d bytes, which does not fit %d segments",
                     Leader(step), deal.payload.size(), segments_.size());
    }
    std::vector<TopRequest> requests;
    for (size_t j = 0; j < segments_.size(); ++j) {
      const uint64_t bin = UnpackField(deal.payload.bytes(), bits, j);
      if (bin == step.shape.OwnedPartition(step.rank, step.number())) {
        requests.push_back({segments_[j], quotas_[j]});
      } else if (bin == step.shape.world_size() && step.rank == Leader(step)) {
        requests.push_back({segments_[j], segments_[j].size()});
      }
    }
    THRESHER_ASSIGN_OR_RETURN(std::vector<Candidates> tops,
                              TopOfEach(*step.backend, step.gradient, requests));
    Candidates picks;
    for (Candidates& top : tops) picks.Add(std::move(top));
    report.set_load(picks.size());
    return Deal(picks, DealingFor(step));
  }

 private:
  static uint32_t Leader(const Step& step) {
    return static_cast<uint32_t>(step.number() % step.shape.world_size());
  }
  static uint32_t FieldBits(const Step& step) {
    return static_cast<uint32_t>(std::bit_width(step.shape.world_size()));
  }

  absl::Status SetQuotas(Step& step) {
    std::vector<Piece> pieces;  // A tensor, and so a segment, lies within one piece.
    for (const Range segment : segments_) {
      step.gradient.ForEachPart(segment, [&](const Piece& part) { pieces.push_back(part); });
    }
    std::vector<Moments> moments(pieces.size());
    THRESHER_RETURN_IF_ERROR(step.backend->SumScores({pieces, step.gradient.scaling}, moments));
    std::vector<float> norms(moments.size());
    std::ranges::transform(moments, norms.begin(), [](Moments sums) {
      return static_cast<float>(std::min<double>(std::sqrt(sums.squares), kLargest<float>));
    });
    quotas_ = deft::Quotas(segments_, norms, step.target());
    return absl::OkStatus();
  }

  Payload Bins(const Step& step) const {
    const uint32_t n = step.shape.world_size();
    const deft::Packing packing = deft::Pack(segments_, quotas_, n);
    std::vector<uint32_t> fields(segments_.size(), n);
    for (uint32_t bin = 0; bin < n; ++bin) {
      for (const size_t j : packing.bins[bin]) fields[j] = bin;
    }
    std::vector<uint8_t> bytes(BytesForBits(fields.size() * FieldBits(step)));
    FieldWriter writer(bytes.data(), FieldBits(step));
    writer.Append<uint32_t>(fields, 0);
    writer.Finish();
    return Payload(std::move(bytes));
  }

  std::vector<Range> segments_;
  std::vector<uint64_t> quotas_;
};

}  // namespace

MethodOr MakeDeft(MethodOptions& /*options*/, wire::JobSpec& spec) {
  return WithSharedSelection(std::make_unique<Deft>(), spec);
}

}  // namespace thresher
