#include "server/metrics/job_metrics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/job/limits.h"
#include "common/net/key_text.h"
#include "server/metrics/load_groups.h"

namespace thresher {
namespace {

// Shorter waits are part of every step.
constexpr absl::Duration kLongWait = absl::Seconds(1);

double Ratio(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

prometheus::Labels LabelsOf(const JobId& job) {
  // Not "job": Prometheus gives that label to the scrape target.
  prometheus::Labels labels = {{"job_name", job.name}};
  if (!job.client.empty()) labels["client"] = Fingerprint(job.client);
  return labels;
}

JobMetrics::JobMetrics(Families& families, const JobId& job)
    : all_(families), own_(LabelsOf(job)) {}

void JobMetrics::Start(const JobShape& shape, bool leads) {
  ++num_running_;
  leads_ = leads;
  Reshape(shape);
}

void JobMetrics::Reshape(const JobShape& shape) {
  if (world_size_ != shape.world_size() || num_slices_ != shape.num_slices()) {
    ranks_.clear();
    partitions_.clear();
    slices_.clear();
  }
  world_size_ = shape.world_size();
  num_slices_ = shape.num_slices();
  slice_size_ = shape.num_values();
  if (!leads_) return;
  own_.In(all_.workers).Set(world_size_);
  own_.In(all_.slices).Set(num_slices_);
  own_.In(all_.size).Set(static_cast<double>(slice_size_ * num_slices_));
  // A counter that appears only with its first event hides that event from rate().
  own_.In(all_.steps);
  own_.In(all_.skipped);
  own_.In(all_.broken);
  while (world_size_ <= kMaxShownRanks && ranks_.size() < world_size_) {
    const auto rank = static_cast<uint32_t>(ranks_.size());
    ranks_.emplace_back(rank, own_.With("rank", rank)).series.In(all_.lag);
  }
}

void JobMetrics::RecordWork(absl::Duration queued, absl::Duration work) {
  work_.queue += absl::ToDoubleSeconds(queued);
  work_.sum += absl::ToDoubleSeconds(work);
}

void JobMetrics::RecordRound(uint32_t slice, const RoundSummary& summary) {
  own_.In(all_.job_duration).Observe(absl::ToDoubleSeconds(summary.duration));
  own_.In(all_.dense).Increment(4.0 * static_cast<double>(summary.shard_size) * world_size_);
  const Work work = std::exchange(work_, {});
  usual_work_.queue += (work.queue - usual_work_.queue) / 4;
  usual_work_.sum += (work.sum - usual_work_.sum) / 4;
  if (leads_ && slice == 0) {
    own_.In(summary.skipped ? all_.skipped : all_.steps)
        .Increment(static_cast<double>(summary.num_steps));
    own_.In(all_.target).Set(Ratio(summary.target, slice_size_));
    if (!summary.skipped) RecordMembers(summary.members);
  }
  for (const uint32_t rank : summary.broken) {
    own_.In(all_.broken).Increment();
    own_.In(all_.broken_rank).Set(rank);
  }
  RecordLags(summary);
  if (summary.skipped) return;
  own_.In(all_.selected).Increment(static_cast<double>(summary.selected));
  own_.In(all_.offered).Increment(static_cast<double>(summary.shard_size));
  slices_[slice].density = Ratio(summary.selected, summary.shard_size);
  own_.In(all_.density).Set(MeanOf(&Slice::density));
  if (summary.plan) RecordPlan(slice, summary);
}

void JobMetrics::RecordMembers(std::span<const wire::MemberFigures> members) {
  std::erase_if(members_, [&](const auto& entry) {
    const auto& [rank, host] = entry.first;
    return rank >= members.size() || host != members[rank].host();
  });
  for (uint32_t rank = 0; rank < members.size(); ++rank) {
    const wire::MemberFigures& own = members[rank];
    auto found = members_.find({rank, own.host()});
    if (found == members_.end()) {
      prometheus::Labels labels = own_.With("rank", rank);
      labels["host"] = own.host();
      found = members_.try_emplace({rank, own.host()}, std::move(labels)).first;
    }
    Series& series = found->second;
    series.In(all_.share).Set(own.share());
    if (own.steps_per_second() > 0) series.In(all_.speed).Set(own.steps_per_second());
    if (own.megabits() > 0) series.In(all_.link).Set(125'000.0 * own.megabits());
  }
}

void JobMetrics::RecordLags(const RoundSummary& summary) {
  if (summary.lags.empty()) return;
  own_.In(all_.last_rank).Set(std::ranges::max(summary.lags, {}, &Lag::time).rank);
  for (const Lag& lag : summary.lags) {
    if (const auto known = std::ranges::find(ranks_, lag.rank, &Rank::number);
        known != ranks_.end()) {
      ranks_.splice(ranks_.begin(), ranks_, known);
    } else {
      ranks_.emplace_front(lag.rank, own_.With("rank", lag.rank));
      if (ranks_.size() > kMaxShownRanks) ranks_.pop_back();
    }
    // The slices run side by side.
    ranks_.front().series.In(all_.lag).Increment(absl::ToDoubleSeconds(lag.time) / num_slices_);
  }
}

void JobMetrics::RecordPlan(uint32_t slice, const RoundSummary& summary) {
  const uint64_t total = std::accumulate(summary.loads.begin(), summary.loads.end(), uint64_t{0});
  slices_[slice].threshold = summary.plan->threshold;
  slices_[slice].imbalance =
      total == 0 ? 1 : Ratio(std::ranges::max(summary.loads) * summary.loads.size(), total);
  own_.In(all_.threshold).Set(MeanOf(&Slice::threshold));
  own_.In(all_.imbalance).Set(MeanOf(&Slice::imbalance));
  if (slice >= kMaxShownPartitions) return;
  const size_t limit = std::max<size_t>(1, kMaxShownPartitions / num_slices_);
  for (const LoadGroup& group : GroupLoads(summary.loads, limit)) {
    const uint64_t number = uint64_t{slice} * world_size_ + group.first_partition;
    auto found = partitions_.find(number);
    if (found == partitions_.end()) {
      found = partitions_.try_emplace(number, own_.With("partition", number)).first;
    }
    const uint64_t begin = summary.plan->ForPartition(group.first_partition).partition.begin;
    found->second.In(all_.load).Set(static_cast<double>(group.load));
    found->second.In(all_.start).Set(static_cast<double>(slice * slice_size_ + begin));
  }
}

void JobMetrics::RecordReport(uint32_t slice, const JobReport& report) {
  slices_[slice].report = report;
  slices_[slice].residual_squared = report.residual_norm * report.residual_norm;
  if (leads_) own_.In(all_.residual).Set(std::sqrt(MeanOf(&Slice::residual_squared) * num_slices_));
  if (report.distance) {
    slices_[slice].distance = *report.distance;
    own_.In(all_.distance).Set(MeanOf(&Slice::distance));
  }
  for (const wire::Logged& each : report.logged) {
    if (logged_.size() == kMaxLoggedNames && !logged_.contains(each.name())) continue;
    Series& series = logged_.try_emplace(each.name(), own_.With("name", each.name())).first->second;
    series.In(all_.logged).Set(each.mean());
  }
  ShowWaiting();
}

void JobMetrics::ShowWaiting() {
  std::map<uint32_t, absl::Duration> longest;
  for (const auto& [number, slice] : slices_) {
    const JobReport& report = slice.report;
    if (report.waited <= kLongWait) continue;
    for (const auto* ranks : {&report.awaited.disconnected(), &report.awaited.late()}) {
      for (const uint32_t rank : *ranks) {
        if (longest.size() < size_t{kMaxListedRanks} || longest.contains(rank)) {
          longest[rank] = std::max(longest[rank], report.waited);
        }
      }
    }
  }
  std::erase_if(awaited_, [&](const auto& entry) { return !longest.contains(entry.first); });
  for (const auto& [rank, waited] : longest) {
    Series& series = awaited_.try_emplace(rank, own_.With("rank", rank)).first->second;
    series.In(all_.waiting).Set(absl::ToDoubleSeconds(waited));
  }
}

void JobMetrics::RecordPhaseTimes(const PhaseTimes& times) {
  const auto rounds = static_cast<double>(times.rounds);
  const double sum = std::min(times.away, rounds * usual_work_.sum);
  const double queue = std::min(times.away - sum, rounds * usual_work_.queue);
  const auto rank = std::ranges::find(ranks_, times.rank, &Rank::number);
  for (const auto& [phase, seconds] : {std::pair("compute", times.compute),
                                       {"select", times.select},
                                       {"copy", times.copy},
                                       {"decode", times.decode},
                                       {"wait", times.wait},
                                       {"sum", sum},
                                       {"queue", queue},
                                       {"transfer", times.away - sum - queue}}) {
    own_.In(all_.phases, phase).Increment(seconds);
    if (rank != ranks_.end()) rank->series.In(all_.rank_phases, phase).Increment(seconds);
  }
  own_.In(all_.hidden).Increment(times.hidden);
  own_.In(all_.exposed).Increment(times.exposed);
  own_.In(all_.reported).Increment(rounds);
  if (rank != ranks_.end()) rank->series.In(all_.rank_reported).Increment(rounds);
}

void JobMetrics::RecordTransferred(uint64_t size_bytes) {
  own_.In(all_.transferred).Increment(static_cast<double>(size_bytes));
}

void JobMetrics::RecordMembership(const wire::MembershipStatus& membership) {
  own_.In(all_.workers).Set(membership.members_size());
  own_.In(all_.min_workers).Set(membership.min_workers());
  own_.In(all_.joining).Set(membership.joining());
  own_.In(all_.joins);
  for (int why = wire::DROP_LEFT; why < wire::Drop_ARRAYSIZE; ++why) {
    own_.In(all_.drops, NameOf(static_cast<wire::Drop>(why)), "cause");
  }
}

double JobMetrics::MeanOf(double Slice::*field) const {
  double sum = 0;
  for (const auto& [number, slice] : slices_) sum += slice.*field;
  return sum / static_cast<double>(slices_.size());
}

}  // namespace thresher
