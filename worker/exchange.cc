#include "worker/exchange.h"

#include <algorithm>

#include "common/status.h"

namespace thresher {

Exchange::Exchange(const Config& config) : config_(config), parts_(shape_.num_shards()) {}

ScanRule Exchange::Rule(const Progress& progress) const {
  return shape_.dense() ? ScanRule{} : config_.method->Rule(ContextOf(progress));
}

absl::Status Exchange::Start(const Progress& progress, Backend& backend, const Gradient& gradient,
                             std::vector<Outgoing>& out) {
  backend_ = &backend;
  gradient_ = gradient;
  num_results_ = 0;
  for (Part& part : parts_) {
    part.selected = false;
    part.result.reset();
  }
  THRESHER_RETURN_IF_ERROR(backend.FinishScan(scan_));
  if (!shape_.dense()) return SendPicks(progress, out);
  for (uint32_t shard = 0; shard < parts_.size(); ++shard) {
    if (parts_[shard].starts.empty()) parts_[shard].starts = shape_.stripes().StripeStarts(shard);
    THRESHER_RETURN_IF_ERROR(SendValues(shard, out));
  }
  return absl::OkStatus();
}

absl::Status Exchange::Handle(uint32_t shard, const Message& reply, std::vector<Outgoing>& out) {
  Part& part = parts_[shard];
  if (reply.header.has_selection() && !part.selected) {
    const Stripes& stripes = shape_.stripes();
    part.starts.clear();
    THRESHER_RETURN_IF_ERROR(ReadSelection(reply, stripes.ShardSize(shard), part.starts));
    stripes.ToGlobal(shard, part.starts);
    return SendValues(shard, out);
  }
  if (reply.header.has_result() && !part.result) {
    THRESHER_RETURN_IF_ERROR(CheckResult(shard, reply));
    part.result = reply;
    ++num_results_;
  }
  return absl::OkStatus();
}

absl::StatusOr<StepStats> Exchange::Commit(Progress& progress) {
  StepStats stats;
  stats.step = progress.step;
  stats.target = shape_.TargetCount(progress.step);
  stats.threshold = progress.assignment.threshold;
  stats.load = load_;
  stats.skipped = std::ranges::any_of(
      parts_, [](const Part& part) { return part.result->header.result().skipped(); });
  if (stats.skipped) {
    THRESHER_RETURN_IF_ERROR(backend_->FillWithNan(gradient_));
    return stats;
  }
  std::vector<Update> updates;
  for (const Part& part : parts_) {
    updates.push_back({RunsOf(part), part.result->payload.bytes().data()});
    stats.selected += RunsOf(part).Count(shape_.vector_size());
  }
  stats.density = static_cast<double>(stats.selected) / static_cast<double>(shape_.vector_size());
  THRESHER_RETURN_IF_ERROR(backend_->Commit(gradient_, updates, shape_.wire()));
  progress = {progress.step + 1,
              FromWire(parts_[shape_.lead_shard()].result->header.result().next())};
  for (Part& part : parts_) part.result->payload = {};
  return stats;
}

StepContext Exchange::ContextOf(const Progress& progress) const {
  return {shape_, progress.step, shape_.TargetCount(progress.step), progress.assignment};
}

Runs Exchange::RunsOf(const Part& part) const {
  return {part.starts, shape_.dense() ? shape_.stripes().stripe_size() : 1};
}

absl::Status Exchange::SendPicks(const Progress& progress, std::vector<Outgoing>& out) {
  wire::LoadReport report;
  ToWire(progress.assignment, *report.mutable_assignment());
  if (scan_.finite) {
    THRESHER_RETURN_IF_ERROR(
        config_.method->Pick(ContextOf(progress), *backend_, gradient_, scan_, report));
  } else {
    scan_.candidates.clear();
  }
  load_ = report.load();

  const Stripes& stripes = shape_.stripes();
  const Candidates& picks = scan_.candidates;
  const bool trims = config_.method->trims();
  for (Part& part : parts_) part.picks.clear();
  for (size_t i = 0; i < picks.size(); ++i) {
    const Stripes::Place place = stripes.Locate(picks.indices[i]);
    PickList& list = parts_[place.shard].picks;
    list.indices.push_back(place.local);
    if (trims) list.keys.push_back(KeyOf(picks.magnitudes[i]));
  }
  for (uint32_t shard = 0; shard < parts_.size(); ++shard) {
    Message message;
    WritePicks(parts_[shard].picks, stripes.LocalRange(shard, progress.assignment.partition),
               message);
    if (shard == shape_.lead_shard()) *message.header.mutable_picks()->mutable_report() = report;
    out.push_back({shard, std::move(message)});
  }
  return absl::OkStatus();
}

absl::Status Exchange::SendValues(uint32_t shard, std::vector<Outgoing>& out) {
  parts_[shard].selected = true;
  Message message;
  message.header.mutable_values()->set_non_finite(!scan_.finite);
  if (scan_.finite) {
    const Runs runs = RunsOf(parts_[shard]);
    std::vector<uint8_t> values(runs.Count(shape_.vector_size()) * SizeOf(shape_.wire()));
    THRESHER_RETURN_IF_ERROR(backend_->Gather(gradient_, runs, shape_.wire(), values.data()));
    message.SetPayload(Payload(std::move(values)));
  }
  out.push_back({shard, std::move(message)});
  return absl::OkStatus();
}

absl::Status Exchange::CheckResult(uint32_t shard, const Message& reply) const {
  const wire::Result& result = reply.header.result();
  if (!parts_[shard].selected) return Invalid("a result came before its selection");
  if (result.skipped()) return absl::OkStatus();
  if (!scan_.finite) return Invalid("the result ignores this rank's Inf or NaN");
  const uint64_t size_bytes =
      RunsOf(parts_[shard]).Count(shape_.vector_size()) * SizeOf(shape_.wire());
  if (reply.payload.size() != size_bytes) {
    return Invalid("the result has %d bytes, where the selection takes %d", reply.payload.size(),
                   size_bytes);
  }
  if (shard == shape_.lead_shard() && !shape_.dense() && !result.has_next()) {
    return Invalid("the result has no plan for the next step");
  }
  return Validate(FromWire(result.next()), shape_.vector_size());
}

}  // namespace thresher
