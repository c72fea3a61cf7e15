// The series of one job name, with its slices joined. They go away with this object.
#pragma once

#include <cstdint>
#include <list>
#include <map>

#include "common/job/position.h"
#include "server/metrics/series.h"
#include "server/shard_events.h"

namespace thresher {

prometheus::Labels LabelsOf(const JobId& job);

class JobMetrics {
 public:
  // `families` outlives this.
  JobMetrics(Families& families, const JobId& job);

  // Each run of each slice starts and ends once. End returns whether none is left.
  void Start(const JobShape& shape, bool leads);
  bool End() { return --num_running_ == 0; }
  // For each roster of an elastic job.
  void Reshape(const JobShape& shape);

  void RecordReceived(uint64_t size_bytes) { received_.Increment(static_cast<double>(size_bytes)); }
  void RecordSent(uint64_t size_bytes) { sent_.Increment(static_cast<double>(size_bytes)); }
  void RecordResending(uint32_t messages) { own_.In(all_.resent).Increment(messages); }
  // For a message that the shard has answered: how long it lay queued, and what the answer took.
  void RecordWork(absl::Duration queued, absl::Duration work);
  void RecordRound(uint32_t slice, const RoundSummary& summary);
  void RecordReport(uint32_t slice, const JobReport& report);
  void RecordPhaseTimes(const PhaseTimes& times);
  void RecordTransferred(uint64_t size_bytes);
  void RecordJoin() { own_.In(all_.joins).Increment(); }
  void RecordDrop(wire::Drop why) { own_.In(all_.drops, NameOf(why), "cause").Increment(); }
  void RecordMembership(const wire::MembershipStatus& membership);

 private:
  struct Slice {
    double density = 0;
    double threshold = 0;
    double imbalance = 0;
    double residual_squared = 0;
    double distance = 0;
    JobReport report;
  };
  struct Rank {
    Rank(uint32_t own_number, prometheus::Labels labels)
        : number(own_number), series(std::move(labels)) {}

    uint32_t number;
    Series series;
  };
  // Seconds that each round has had to spend at this shard.
  struct Work {
    double queue = 0;
    double sum = 0;
  };

  void RecordMembers(std::span<const wire::MemberFigures> members);
  void RecordLags(const RoundSummary& summary);
  void RecordPlan(uint32_t slice, const RoundSummary& summary);
  void ShowWaiting();
  double MeanOf(double Slice::*field) const;

  Families& all_;
  Series own_;
  Families::Counter& received_ = own_.In(all_.job_received);
  Families::Counter& sent_ = own_.In(all_.job_sent);
  std::list<Rank> ranks_;  // The one that came last most recently is first.
  std::map<uint64_t, Series> partitions_;
  std::map<uint32_t, Series> awaited_;
  std::map<std::pair<uint32_t, std::string>, Series> members_;  // By rank and host.
  std::map<std::string, Series> logged_;
  std::map<uint32_t, Slice> slices_;
  int num_running_ = 0;
  bool leads_ = false;
  uint32_t world_size_ = 0;
  uint32_t num_slices_ = 1;
  uint64_t slice_size_ = 0;
  Work work_;        // Since the last round.
  Work usual_work_;  // A moving mean.
};

}  // namespace thresher
