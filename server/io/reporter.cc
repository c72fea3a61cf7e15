#include "server/io/reporter.h"

#include "common/net/clock.h"
#include "common/net/key_text.h"
#include "common/status.h"

namespace thresher {
namespace {

std::string Describe(const JobId& job) {
  const std::string owner = job.client.empty() ? "" : " of client " + Fingerprint(job.client);
  return absl::StrCat("job ", Quote(job.name), owner);
}

}  // namespace

void Reporter::OnJobStarted(const JobId& job, const JobShape& shape, bool leads, bool rebuilt) {
  metrics_.StartJob(job, shape, leads);
  if (job.slice > 0) return;
  log_.Info(absl::StrFormat("%s %s %d workers", Describe(job),
                            rebuilt ? "was lost here, and is rebuilt from its" : "started with",
                            shape.world_size()));
  if (rebuilt) metrics_.shard().rebuilt.Increment();
}

void Reporter::OnWorkerLost(const JobId& job, uint32_t rank) {
  log_.Warn(absl::StrFormat("%s has lost rank %d", Describe(job), rank));
  metrics_.shard().lost.Increment();
}

void Reporter::OnRankGone(const JobId& job, uint32_t rank, wire::Drop why) {
  if (job.slice == 0 && hooks_.on_member) hooks_.on_member(job, rank, why);
}

void Reporter::OnResending(const JobId& job, uint32_t messages) {
  metrics_.Find(job)->RecordResending(messages);
}

void Reporter::OnReport(const JobId& job, const JobReport& report) {
  metrics_.Find(job)->RecordReport(job.slice, report);
}

void Reporter::OnPhaseTimes(const JobId& job, const PhaseTimes& times) {
  metrics_.Find(job)->RecordPhaseTimes(times);
}

void Reporter::OnRoundCompleted(const JobId& job, const RoundSummary& summary) {
  metrics_.shard().rounds.Increment();
  metrics_.shard().duration.Observe(absl::ToDoubleSeconds(summary.duration));
  metrics_.Find(job)->RecordRound(job.slice, summary);
  round_completed_at_ = MonotonicNow();
}

void Reporter::OnResultAwaited() { result_awaited_at_ = MonotonicNow(); }

void Reporter::OnJobEnded(const JobId& job) {
  if (job.slice == 0) log_.Info(Describe(job) + " ended");
  metrics_.EndJob(job);
}

void Reporter::OnRefused(const absl::Status& reason) {
  metrics_.shard().refusals.Increment();
  // One cause often goes to every rank.
  if (reason.message() == last_refusal_) return;
  last_refusal_ = CleanReason(reason.message());
  log_.Warn(absl::StrCat("refused: ", last_refusal_));
}

void Reporter::OnElasticJobStarted(const JobId& job, const JobShape& shape, bool leads) {
  metrics_.StartJob(job, shape, leads);
  OnTransferred(job, 0);
  if (leads) OnMembership(job, {});
  if (job.slice == 0) log_.Info(Describe(job) + " is here, and is elastic");
}

void Reporter::OnRosterStarted(const JobId& job, const JobShape& shape) {
  metrics_.Find(job)->Reshape(shape);
}

void Reporter::OnTransferred(const JobId& job, uint64_t size_bytes) {
  metrics_.Find(job)->RecordTransferred(size_bytes);
}

// A worker's slices come and go together, so the first stands for them all.
void Reporter::OnMemberJoined(const JobId& job, uint32_t member, uint64_t step) {
  if (job.slice > 0) return;
  log_.Info(absl::StrFormat("%s has gained member %d at step %d", Describe(job), member, step));
  metrics_.Find(job)->RecordJoin();
  if (hooks_.on_member) hooks_.on_member(job, member, wire::DROP_NONE);
}

void Reporter::OnMemberDropped(const JobId& job, uint32_t member, wire::Drop why) {
  if (job.slice > 0) return;
  const std::string text =
      absl::StrFormat("%s has lost member %d: %s", Describe(job), member, NameOf(why));
  why == wire::DROP_LEFT ? log_.Info(text) : log_.Warn(text);
  metrics_.Find(job)->RecordDrop(why);
  if (hooks_.on_member) hooks_.on_member(job, member, why);
}

void Reporter::OnJobFinished(const JobId& job, uint64_t step) {
  if (job.slice == 0) log_.Info(absl::StrFormat("%s has finished at step %d", Describe(job), step));
}

void Reporter::OnMembership(const JobId& job, const wire::MembershipStatus& membership) {
  if (job.slice == 0) metrics_.Find(job)->RecordMembership(membership);
}

}  // namespace thresher
