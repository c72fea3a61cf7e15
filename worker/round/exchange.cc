#include "worker/round/exchange.h"

#include "common/invariant.h"
#include "common/status.h"

namespace thresher {

Exchange::Exchange(const Config& config, std::unique_ptr<Method> method)
    : method_(std::move(method)),
      step_{config.shape, config.layout, config.rank, config.chunk_bytes},
      has_result_(config.shape.num_shards()) {}

ScanRule Exchange::Open(const Progress& progress) {
  step_.progress = progress;
  return method_->Rule(step_);
}

absl::Status Exchange::Start(Backend& backend, const StepInput& input) {
  step_.backend = &backend;
  step_.gradient = input.gradient;
  step_.weights = input.weights;
  step_.apply = input.apply;
  step_.sits_out = input.idle && step_.shape.own_pace();
  step_.next_selection.assign(step_.shape.picks_early() ? step_.shape.num_shards() : 0, {});
  step_.stats = {};
  step_.stats.workers = static_cast<int>(step_.shape.world_size());
  step_.stats.threshold = step_.progress.assignment.threshold;
  step_.mail.BeginRound();
  has_result_.assign(has_result_.size(), false);
  num_results_ = 0;
  next_ = step_.progress.assignment;
  THRESHER_ASSIGN_OR_RETURN(step_.scan, backend.FinishScan());
  step_.scan.finite &= !input.spoilt;
  THRESHER_RETURN_IF_ERROR(method_->Start(step_));
  THRESHER_RETURN_IF_ERROR(method_->Advance(step_));
  step_.mail.OpenTheRest();
  return absl::OkStatus();
}

absl::Status Exchange::Handle(uint32_t shard, const Message& reply) {
  if (reply.header.has_result()) return TakeResult(shard, reply);
  if (reply.header.has_chunk()) {
    return has_result_[shard] ? absl::OkStatus() : method_->TakeChunk(step_, shard, reply);
  }
  THRESHER_RETURN_IF_ERROR(reply.header.has_relay() ? step_.mail.Accept(reply)
                                                    : method_->TakeSelection(step_, shard, reply));
  return method_->Advance(step_);
}

absl::StatusOr<StepStats> Exchange::Commit(Progress& progress) {
  THRESHER_ASSERT(complete());
  THRESHER_ASSIGN_OR_RETURN(const StepStats stats,
                            step_.Conclude([&] { return method_->Commit(step_); }));
  progress.selection.clear();
  if (!stats.skipped) {
    progress = {step_.number() + 1,
                next_,
                step_.progress.method_state,
                std::move(step_.next_selection),
                progress.density,
                next_share_};
  }
  return stats;
}

absl::Status Exchange::TakeResult(uint32_t shard, const Message& reply) {
  if (has_result_[shard]) return absl::OkStatus();
  const wire::Result& result = reply.header.result();
  if (!step_.mail.SentValues(shard)) return Invalid("a result came before this rank's values");
  const uint32_t world_size = step_.shape.world_size();
  step_.stats.workers = static_cast<int>(world_size - std::min(world_size, result.num_idle()));
  if (result.skipped()) {
    step_.stats.skipped = true;
  } else {
    if (!step_.finite()) return Invalid("the result ignores this rank's Inf or NaN");
    if (shard == step_.shape.lead_shard()) {
      next_share_ = result.share() > 0 ? std::min(result.share(), 1.0F) : 0;
    }
    if (step_.shape.steered() && shard == step_.shape.lead_shard()) {
      if (!result.has_next()) return Invalid("the result has no plan for the next step");
      next_ = FromWire(result.next());
      THRESHER_RETURN_IF_ERROR(
          Validate(next_, step_.shape.num_grains(), !step_.shape.partitioned()));
    }
    THRESHER_RETURN_IF_ERROR(method_->TakeResult(step_, shard, reply));
  }
  has_result_[shard] = true;
  ++num_results_;
  return absl::OkStatus();
}

}  // namespace thresher
