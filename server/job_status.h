// What one run shows of itself, to `thresher status` and to the shard's observer.
#pragma once

#include <cstdint>

#include "common/job/logged.h"
#include "server/membership/lobby.h"
#include "server/metrics/phase_tracker.h"
#include "server/round/round.h"
#include "server/shard_events.h"

namespace thresher {

// Nothing here affects a round. Does no I/O and reads no clock.
class JobStatus {
 public:
  // `job` and `observer` outlive this. Calls OnJobStarted now, and OnJobEnded on destruction,
  // unless the job is elastic.
  JobStatus(JobId id, const JobContext& job, const Roster& roster, ShardObserver& observer);
  ~JobStatus();
  JobStatus(const JobStatus&) = delete;
  JobStatus& operator=(const JobStatus&) = delete;

  void NoteResending(uint32_t messages) const { observer_.OnResending(id_, messages); }
  void NoteReceived(const Message& message);
  void NoteSent(const Message& message);
  void NoteRound(uint64_t number, RoundSummary summary);
  void NotePhaseTotals(uint32_t rank, const wire::PhaseTotals& totals);
  void NoteLogged(const wire::Heartbeat& heartbeat) { logged_.AddAll(heartbeat.logged()); }
  const LoggedMeans& unreported() const { return logged_; }

  // Fills in the run's figures. The caller adds whom it is waiting for.
  void Describe(wire::ShardStatus::Job& status) const { status.MergeFrom(status_); }
  // Passes `report` to the observer, with the residual's norm and what is newly logged filled in.
  void Report(JobReport report, absl::Time now);

 private:
  const JobId id_;
  const JobContext& job_;
  ShardObserver& observer_;
  const bool has_replicas_;
  const uint32_t every_;  // 0 unless the ranks are replicas that send updates.
  const bool elastic_;
  PhaseTracker phase_tracker_;
  std::vector<std::string> hosts_;  // Of the ranks that are shown.
  LoggedMeans logged_;
  wire::ShardStatus::Job status_;
};

}  // namespace thresher
