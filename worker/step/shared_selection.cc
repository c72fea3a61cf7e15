#include "worker/step/shared_selection.h"

#include <cstring>

#include "common/hash.h"
#include "common/status.h"
#include "kernels/top.h"

namespace thresher {
namespace {

// In early picks, values that are being sent count this many times. So only those are picked again
// that are far larger than the rest.
constexpr float kWeightOfSent = 0.25F;

uint64_t HashOf(const CodedList& list) {
  uint64_t hash = Mix(list.size()) ^ list.shape().range.begin;
  const std::span<const uint8_t> bytes = list.bytes().bytes();
  for (size_t offset = 0; offset < bytes.size(); offset += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[offset], std::min(sizeof(word), bytes.size() - offset));
    hash = Mix(hash ^ word);
  }
  return hash | 1;
}

}  // namespace

std::unique_ptr<Method> WithSharedSelection(std::unique_ptr<Picker> picker, wire::JobSpec& spec) {
  wire::Scheme& scheme = *spec.mutable_scheme();
  if (picker) {
    scheme.set_picking(picker->traits.partitioned ? wire::Scheme::PICKING_PARTITIONED
                                                  : wire::Scheme::PICKING_ANYWHERE);
    scheme.set_shuffle_owners(picker->traits.shuffle_owners);
    scheme.set_steered(picker->traits.steered);
  }
  scheme.set_summing(spec.mesh() ? wire::Scheme::SUMMING_NONE : wire::Scheme::SUMMING_VALUES);
  return spec.mesh() ? SumInRing(std::move(picker)) : SumAtShards(std::move(picker));
}

absl::Status CollectAll(Step& step, const Gradient& gradient, ScanRule rule) {
  if (step.scan.count <= rule.capacity) return absl::OkStatus();
  rule.capacity = step.scan.count;
  return ScanRange(*step.backend, gradient, rule).status();
}

absl::Status SharedSelection::Start(Step& step) {
  parts_.assign(step.shape.num_shards(), std::nullopt);
  picked_ = !picker_;
  const std::vector<CodedList>& early = step.progress.selection;
  num_known_ = picker_ ? early.size() : parts_.size();
  for (uint32_t shard = 0; shard < num_known_; ++shard) {
    parts_[shard] = {step.shape.stripes(), shard};
    if (picker_) parts_[shard]->list = early[shard];
  }
  BeginSum(step);
  return picker_ ? picker_->Prepare(step) : absl::OkStatus();
}

absl::Status SharedSelection::TakeSelection(Step& step, uint32_t shard, const Message& reply) {
  if (!picked_) return Invalid("a selection came before this rank's picks");
  const Stripes& stripes = step.shape.stripes();
  THRESHER_ASSIGN_OR_RETURN(CodedList list, ReadSelection(reply, stripes.ShardSize(shard)));
  if (shard < step.next_selection.size()) step.next_selection[shard] = list;
  if (parts_[shard]) return absl::OkStatus();
  parts_[shard] = {stripes, shard, std::move(list)};
  ++num_known_;
  return absl::OkStatus();
}

absl::Status SharedSelection::Advance(Step& step) {
  if (picked_) return Sum(step);
  picked_ = !step.finite() || picker_->CanPick(step);
  if (!picked_) return absl::OkStatus();
  THRESHER_RETURN_IF_ERROR(SendPicks(step));
  return step.progress.selection.empty() ? absl::OkStatus() : Sum(step);
}

bool SharedSelection::CanAnswer(const Step& step, uint32_t shard) const {
  return WantsCount(step, shard) ? all_known() : parts_[shard].has_value();
}

Message SharedSelection::ValuesFor(const Step& step, uint32_t shard) const {
  Message message;
  message.header.mutable_values()->set_non_finite(!step.finite());
  if (WantsCount(step, shard)) message.header.mutable_values()->set_selected(CountGrains());
  if (!step.progress.selection.empty()) {
    wire::EarlySelection& early = *message.header.mutable_values()->mutable_early();
    early.set_count(step.progress.selection[shard].size());
    early.set_hash(HashOf(step.progress.selection[shard]));
  }
  return message;
}

uint64_t SharedSelection::CountGrains() const {
  uint64_t count = 0;
  for (const std::optional<Selection>& part : parts_) count += part->size();
  return count;
}

bool SharedSelection::WantsCount(const Step& step, uint32_t shard) const {
  return picker_ && picker_->traits.steered_by_selected && shard == step.shape.lead_shard();
}

// What is being sent stays in the unsent change until its result is in. It is scaled down only for
// the length of this call.
Picks SharedSelection::PickEarly(Step& step, wire::LoadReport& report) {
  std::vector<Piece> own;
  step.gradient.ForEachPart(step.backend->ValuesOf(step.progress.assignment.partition),
                            [&](const Piece& part) {
                              if (!part.idle) own.push_back(part);
                            });
  const auto scale = [&](float factor) {
    for (const std::optional<Selection>& part : parts_) {
      THRESHER_RETURN_IF_ERROR(step.backend->Scale({own, {}}, *part, factor));
    }
    return absl::OkStatus();
  };
  THRESHER_RETURN_IF_ERROR(scale(kWeightOfSent));
  Picks picks = [&]() -> Picks {
    THRESHER_ASSIGN_OR_RETURN(step.scan,
                              ScanRange(*step.backend, step.gradient, picker_->Rule(step)));
    return picker_->Pick(step, report);
  }();
  THRESHER_RETURN_IF_ERROR(scale(1 / kWeightOfSent));
  return picks;
}

absl::Status SharedSelection::SendPicks(Step& step) {
  wire::LoadReport report;
  ToWire(step.progress.assignment, *report.mutable_assignment());
  const auto pick = [&]() -> Picks {
    if (!step.finite() || step.sits_out) return Deal({}, DealingFor(step));
    return step.progress.selection.empty() ? picker_->Pick(step, report) : PickEarly(step, report);
  };
  THRESHER_ASSIGN_OR_RETURN(const std::vector<CodedList> picks, pick());
  step.stats.load = step.shape.ValuesIn(report.load());
  for (uint32_t shard = 0; shard < parts_.size(); ++shard) {
    Message message;
    WritePicks(picks[shard], message);
    if (shard == step.shape.lead_shard()) {
      *message.header.mutable_picks()->mutable_report() = report;
    }
    step.mail.Send(shard, std::move(message));
  }
  return absl::OkStatus();
}

}  // namespace thresher
