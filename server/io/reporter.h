// Turns what happens in a shard into lines of its log and its metrics.
#pragma once

#include <string>
#include <utility>

#include "common/log.h"
#include "server/io/hooks.h"
#include "server/metrics/metrics.h"
#include "server/shard_events.h"

namespace thresher {

// Not thread-safe.
class Reporter final : public ShardObserver {
 public:
  // `metrics` and `hooks` outlive this.
  Reporter(Log log, Metrics& metrics, const ServerHooks& hooks)
      : log_(std::move(log)), metrics_(metrics), hooks_(hooks) {}

  // When OnRoundCompleted and OnResultAwaited were last called. A stopping shard waits by these.
  absl::Time round_completed_at() const { return round_completed_at_; }
  absl::Time result_awaited_at() const { return result_awaited_at_; }

  void OnJobStarted(const JobId& job, const JobShape& shape, bool leads, bool rebuilt) override;
  void OnWorkerLost(const JobId& job, uint32_t rank) override;
  void OnRankGone(const JobId& job, uint32_t rank, wire::Drop why) override;
  void OnRoundCompleted(const JobId& job, const RoundSummary& summary) override;
  void OnResending(const JobId& job, uint32_t messages) override;
  void OnReport(const JobId& job, const JobReport& report) override;
  void OnPhaseTimes(const JobId& job, const PhaseTimes& times) override;
  void OnResultAwaited() override;
  void OnJobEnded(const JobId& job) override;
  void OnRefused(const absl::Status& reason) override;
  void OnElasticJobStarted(const JobId& job, const JobShape& shape, bool leads) override;
  void OnRosterStarted(const JobId& job, const JobShape& shape) override;
  void OnTransferred(const JobId& job, uint64_t size_bytes) override;
  void OnMemberJoined(const JobId& job, uint32_t member, uint64_t step) override;
  void OnMemberDropped(const JobId& job, uint32_t member, wire::Drop why) override;
  void OnJobFinished(const JobId& job, uint64_t step) override;
  void OnMembership(const JobId& job, const wire::MembershipStatus& membership) override;

 private:
  const Log log_;
  Metrics& metrics_;
  const ServerHooks& hooks_;
  std::string last_refusal_;
  absl::Time round_completed_at_ = absl::InfinitePast();
  absl::Time result_awaited_at_ = absl::InfinitePast();
};

}  // namespace thresher
