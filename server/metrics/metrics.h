// A shard's metrics.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "server/follow/archive.h"
#include "server/metrics/families.h"
#include "server/metrics/job_metrics.h"
#include "server/shard_events.h"

namespace thresher {

// Any thread may call Render. All other calls come from one thread.
class Metrics {
 public:
  explicit Metrics(uint64_t max_buffered_bytes);

  // In Prometheus's text format.
  std::string Render();

  Families& shard() { return all_; }

  // A job's series exist from the start of its first run to the end of its last.
  void StartJob(const JobId& job, const JobShape& shape, bool leads);
  void EndJob(const JobId& job);
  // Null unless it is running.
  JobMetrics* Find(const JobId& job);
  // Takes all that the keeper has.
  void RecordKept(const std::vector<Archive::Entry>& jobs);

 private:
  struct IgnoringSlices {
    bool operator()(const JobId& a, const JobId& b) const {
      return std::tie(a.client, a.name) < std::tie(b.client, b.name);
    }
  };

  Families all_;
  std::map<JobId, JobMetrics, IgnoringSlices> jobs_;
  std::map<JobId, Series> kept_;
  std::mutex rendering_;  // Two scrapes at once would both add the same CPU time.
};

}  // namespace thresher
