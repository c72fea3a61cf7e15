// Agreeing on the indices: picks to the shards, and their selections back. Subclasses do the sum.
//
// A job that picks early sends its values at the last round's selection, right behind its picks for
// the next round. A step without such a selection waits for its own, and uses that twice.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/wire/index_messages.h"
#include "worker/step/picker.h"

namespace thresher {

class SharedSelection : public Method {
 public:
  // With no picker, every index is selected from the start.
  explicit SharedSelection(std::unique_ptr<Picker> picker) : picker_(std::move(picker)) {}

  bool needs_weights() const final { return picker_ && picker_->traits.needs_weights; }
  Plan FirstPlan(const JobShape& shape) const final {
    return picker_ ? picker_->FirstPlan(shape) : Method::FirstPlan(shape);
  }
  ScanRule Rule(const Step& step) const final {
    return picker_ && step.progress.selection.empty() ? picker_->Rule(step) : ScanRule{};
  }
  uint64_t MostPieces(const Layout& layout, const JobShape& shape) const final {
    return Method::MostPieces(layout, shape) + (picker_ ? picker_->ExtraPieces(layout, shape) : 0);
  }
  bool selecting() const final { return !picked_; }

  absl::Status Start(Step& step) final;
  absl::Status TakeSelection(Step& step, uint32_t shard, const Message& reply) final;
  absl::Status Advance(Step& step) final;

 protected:
  virtual void BeginSum(Step& step) = 0;
  // Does whatever the selections and relays so far allow.
  virtual absl::Status Sum(Step& step) = 0;

  bool all_known() const { return num_known_ == parts_.size(); }
  // Whether the shard's Values can be sent. That takes its selection, or every shard's if it must
  // be told the total.
  bool CanAnswer(const Step& step, uint32_t shard) const;
  Message ValuesFor(const Step& step, uint32_t shard) const;

  const Selection& SelectionAt(uint32_t shard) const { return *parts_[shard]; }
  uint64_t ValuesAt(const Step& step, uint32_t shard) const {
    return parts_[shard]->size() * step.shape.grain();
  }
  uint64_t CountGrains() const;

 private:
  bool WantsCount(const Step& step, uint32_t shard) const;
  Picks PickEarly(Step& step, wire::LoadReport& report);
  absl::Status SendPicks(Step& step);

  const std::unique_ptr<Picker> picker_;
  std::vector<std::optional<Selection>> parts_;  // For each shard, once it is known.
  size_t num_known_ = 0;
  bool picked_ = true;
};

std::unique_ptr<Method> SumAtShards(std::unique_ptr<Picker> picker);
std::unique_ptr<Method> SumInRing(std::unique_ptr<Picker> picker);

}  // namespace thresher
