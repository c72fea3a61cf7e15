#include "server/round.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/mean.h"
#include "server/selection.h"

namespace thresher {

Round::Round(const JobContext& job, uint64_t step, absl::Time now)
    : job_(job), started_(now), parts_(job.shape.world_size()) {
  summary_.step = step;
  summary_.leads = job.leads();
  summary_.vector_size = job.shape.vector_size();
  summary_.target = job.shape.TargetCount(step);
  summary_.shard_size = job.shape.stripes().ShardSize(job.shard);
  summary_.selected = summary_.shard_size;
  if (picking()) picks_.resize(parts_.size());
  if (picking() && job.leads()) monitor_.emplace(job.shape, step);
}

absl::Status Round::Add(uint32_t rank, const Message& message, absl::Time now) {
  Part& part = parts_[rank];
  if (message.header.has_picks() && picking() && !part.picked) {
    THRESHER_RETURN_IF_ERROR(
        WithContext(AddPicks(rank, message), absl::StrFormat("bad picks from rank %d", rank)));
    part.picked = true;
    if (++num_picked_ == parts_.size()) THRESHER_RETURN_IF_ERROR(FinishPicking());
  } else if (message.header.has_values() && !part.contributed) {
    // After a restart, values that answer the old shard's selection may precede others' picks.
    part.contributed = true;
    part.non_finite = message.header.values().non_finite();
    part.values = message.payload;
    ++num_contributed_;
  }
  if (complete() || picking() || num_contributed_ < parts_.size()) return absl::OkStatus();
  summary_.duration = now - started_;
  return FinishSumming();
}

bool Round::WaitsFor(uint32_t rank) const {
  return picking() ? !parts_[rank].picked : !parts_[rank].contributed;
}

Message Round::Reply(size_t number, uint32_t rank) const {
  if (number == 0 && selection_) return *selection_;
  Message reply = *result_;
  if (next_plan_ && !summary_.skipped) {
    ToWire(next_plan_->ForPartition(job_.shape.OwnedPartition(rank, step() + 1)),
           *reply.header.mutable_result()->mutable_next());
  }
  return reply;
}

absl::Status Round::AddPicks(uint32_t rank, const Message& message) {
  THRESHER_RETURN_IF_ERROR(ReadPicks(message, summary_.shard_size, picks_[rank]));
  return monitor_ ? monitor_->Add(rank, message.header.picks().report()) : absl::OkStatus();
}

absl::Status Round::FinishPicking() {
  if (monitor_) {
    THRESHER_ASSIGN_OR_RETURN(const Loads loads, std::move(*monitor_).Finish());
    monitor_.reset();
    next_plan_ = job_.controller->NextPlan(loads);
    summary_.plan = loads.plan;
    for (const wire::LoadReport& report : loads.reports) summary_.loads.push_back(report.load());
  }
  const uint64_t share = job_.shape.stripes().Share(job_.shard, summary_.target, step());
  THRESHER_ASSIGN_OR_RETURN(const std::vector<uint64_t> indices, Select(picks_, share));
  picks_.clear();
  summary_.selected = indices.size();
  WriteSelection(indices, summary_.shard_size, selection_.emplace());
  return absl::OkStatus();
}

absl::Status Round::FinishSumming() {
  Message result;
  summary_.skipped = std::ranges::any_of(parts_, &Part::non_finite);
  if (!summary_.skipped) {
    const uint64_t size_bytes = summary_.selected * SizeOf(job_.shape.wire());
    std::vector<const void*> inputs;
    for (const Part& part : parts_) {
      if (part.values.size() != size_bytes) {
        return Invalid("rank %d sent %d bytes of values, where the selection takes %d",
                       inputs.size(), part.values.size(), size_bytes);
      }
      inputs.push_back(part.values.bytes().data());
    }
    std::vector<uint8_t> means(size_bytes);
    if (!Mean(inputs, summary_.selected, job_.shape.wire(), means.data())) {
      return Invalid("a rank sent Inf or NaN without saying so");
    }
    result.SetPayload(Payload(std::move(means)));
  }
  result.header.mutable_result()->set_skipped(summary_.skipped);
  for (Part& part : parts_) part.values = {};
  result_ = std::move(result);
  return absl::OkStatus();
}

}  // namespace thresher
