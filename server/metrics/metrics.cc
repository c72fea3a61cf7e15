#include "server/metrics/metrics.h"

#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <ctime>
#include <fstream>

namespace thresher {

Metrics::Metrics(uint64_t max_buffered_bytes) {
  all_.build.Set(1);
  all_.started.SetToCurrentTime();
  all_.max_buffered.Set(static_cast<double>(max_buffered_bytes));
}

std::string Metrics::Render() {
  const std::lock_guard lock(rendering_);
  all_.cpu.Increment(static_cast<double>(std::clock()) / CLOCKS_PER_SEC - all_.cpu.Value());
  if (double pages = 0; std::ifstream("/proc/self/statm") >> pages >> pages) {  // The second field.
    all_.resident.Set(pages * static_cast<double>(sysconf(_SC_PAGESIZE)));
  }
  return prometheus::TextSerializer().Serialize(all_.registry.Collect());
}

void Metrics::StartJob(const JobId& job, const JobShape& shape, bool leads) {
  jobs_.try_emplace(job, all_, job).first->second.Start(shape, leads);
  if (job.slice == 0) all_.running.Increment();
}

void Metrics::EndJob(const JobId& job) {
  if (jobs_.at(job).End()) jobs_.erase(job);
  if (job.slice == 0) all_.running.Decrement();
}

JobMetrics* Metrics::Find(const JobId& job) {
  const auto found = jobs_.find(job);
  return found == jobs_.end() ? nullptr : &found->second;
}

}  // namespace thresher
