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

// The runs of one name share their series, as they do elsewhere.
void Metrics::RecordKept(const std::vector<Archive::Entry>& jobs) {
  std::map<JobId, std::vector<const wire::KeptFigures*>> by_name;
  for (const Archive::Entry& entry : jobs) by_name[entry.job].push_back(&entry.figures);
  std::erase_if(kept_, [&](const auto& entry) { return !by_name.contains(entry.first); });
  for (const auto& [job, runs] : by_name) {
    uint64_t step = 0;
    uint64_t size_bytes = 0;
    bool finished = true;
    bool failing = false;
    for (const wire::KeptFigures* run : runs) {
      step = std::max(step, run->step());
      size_bytes += run->size_bytes();
      finished &= run->finished();
      failing |= !run->error().empty();
    }
    Series& series = kept_.try_emplace(job, LabelsOf(job)).first->second;
    series.In(all_.kept_step).Set(static_cast<double>(step));
    series.In(all_.kept_bytes).Set(static_cast<double>(size_bytes));
    series.In(all_.kept_finished).Set(finished ? 1 : 0);
    series.In(all_.kept_failing).Set(failing ? 1 : 0);
  }
}

JobMetrics* Metrics::Find(const JobId& job) {
  const auto found = jobs_.find(job);
  return found == jobs_.end() ? nullptr : &found->second;
}

}  // namespace thresher
