#include "server/job_status.h"

#include <algorithm>

#include "common/job/limits.h"
#include "server/metrics/load_groups.h"

namespace thresher {

JobStatus::JobStatus(JobId id, const JobContext& job, const Roster& roster, ShardObserver& observer)
    : id_(std::move(id)),
      job_(job),
      observer_(observer),
      has_replicas_(roster.spec().has_replication()),
      every_(roster.spec().replication().every()),
      elastic_(roster.spec().has_elasticity()),
      phase_tracker_(roster.members.size(), roster.WasUnderWay()) {
  elastic_ ? observer_.OnRosterStarted(id_, job.shape)
           : observer_.OnJobStarted(id_, job.shape, job.leads(), roster.WasUnderWay());
  for (const Applicant& member : roster.members) {
    if (hosts_.size() < kMaxShownRanks) hosts_.push_back(member.host);
  }
  status_.set_started(true);
  status_.set_world_size(job.shape.world_size());
  status_.set_num_slices(job.shape.num_slices());
  status_.set_method(CleanReason(roster.spec().method()));
  status_.set_shard_size(job.shape.ValuesIn(job.shape.ShardSize(job.shard)));
}

JobStatus::~JobStatus() {
  if (!elastic_) observer_.OnJobEnded(id_);
}

void JobStatus::NoteReceived(const Message& message) {
  status_.set_received_bytes(status_.received_bytes() + message.payload.size());
}

void JobStatus::NoteSent(const Message& message) {
  status_.set_sent_bytes(status_.sent_bytes() + message.payload.size());
}

void JobStatus::NoteRound(uint64_t number, RoundSummary summary) {
  if (summary.collective) return;
  // Updates are sent after their steps, and gradients within one.
  const uint64_t step = every_ > 0 ? summary.training_step
                                   : (has_replicas_ ? summary.training_step : summary.step) + 1;
  if (every_ > 0) {
    const uint64_t most = job_.shape.own_pace() && status_.step() > 0 ? kMaxStepsAhead : every_;
    summary.num_steps = std::min(most, step - std::min(step, status_.step()));
  }
  for (size_t rank = 0; rank < summary.members.size(); ++rank) {
    summary.members[rank].set_host(hosts_[rank]);
  }
  observer_.OnRoundCompleted(id_, summary);
  phase_tracker_.NoteRound(number, summary.waits);
  if (summary.skipped) return;
  status_.set_step(step);
  status_.mutable_members()->Assign(summary.members.begin(), summary.members.end());
  status_.set_density(static_cast<double>(summary.selected) /
                      static_cast<double>(std::max<uint64_t>(1, summary.shard_size)));
  status_.set_target_density(summary.density);
  status_.clear_loads();
  for (const LoadGroup& group : GroupLoads(summary.loads, kMaxShownPartitions)) {
    status_.add_loads(group.load);
  }
}

void JobStatus::NotePhaseTotals(uint32_t rank, const wire::PhaseTotals& totals) {
  if (!job_.leads()) return;
  std::optional<PhaseTimes> times = phase_tracker_.Take(rank, totals);
  if (!times) return;
  times->rounds *= std::max(1U, every_);
  observer_.OnPhaseTimes(id_, *times);
}

void JobStatus::Report(JobReport report, absl::Time now) {
  // A second is long enough to have all workers in each mean.
  report.logged = logged_.Take(now, absl::Seconds(1));
  UpdateLogged(report.logged, *status_.mutable_logged());
  if (job_.leads()) {
    report.residual_norm = phase_tracker_.RootMeanSquare(&wire::PhaseTotals::residual_norm);
    if (every_ > 0) report.distance = phase_tracker_.RootMeanSquare(&wire::PhaseTotals::distance);
  }
  observer_.OnReport(id_, report);
}

}  // namespace thresher
