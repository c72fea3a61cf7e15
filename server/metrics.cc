#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <functional>
#include <map>
#include <optional>

#include "common/key_text.h"
#include "common/status.h"
#include "thresher/version.h"

namespace thresher {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Labels;

// From a round on loopback to a slow step on a slow link.
Histogram::BucketBoundaries RoundBuckets() {
  return {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60};
}

double Ratio(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

// The series of one job. They are made on first use and removed with this object.
class JobSeries {
 public:
  explicit JobSeries(JobId job) : job_(std::move(job)) {}
  ~JobSeries() {
    for (const auto& [key, entry] : series_) entry.remove();
  }
  JobSeries(const JobSeries&) = delete;
  JobSeries& operator=(const JobSeries&) = delete;

  template <typename Metric>
  Metric& In(Family<Metric>& family, std::optional<uint32_t> partition = std::nullopt) {
    Entry& entry = series_[{&family, partition}];
    if (entry.metric == nullptr) {
      // Not "job": Prometheus gives that label to the scrape target.
      Labels labels = {{"job_name", job_.name}};
      if (!job_.client.empty()) labels["client"] = Fingerprint(job_.client);
      if (partition) labels["partition"] = absl::StrCat(*partition);
      Metric* metric = nullptr;
      if constexpr (std::is_same_v<Metric, Histogram>) {
        metric = &family.Add(labels, RoundBuckets());
      } else {
        metric = &family.Add(labels);
      }
      entry = {metric, [&family, metric] { family.Remove(metric); }};
    }
    return *static_cast<Metric*>(entry.metric);
  }

  int num_runs = 0;

 private:
  struct Entry {
    void* metric = nullptr;
    std::function<void()> remove;
  };

  JobId job_;
  std::map<std::pair<const void*, std::optional<uint32_t>>, Entry> series_;
};

}  // namespace

struct Metrics::State {
  Family<Counter>& NewCounter(const std::string& name, const std::string& help) const {
    return prometheus::BuildCounter().Name("thresher_" + name).Help(help).Register(*registry);
  }
  Family<Gauge>& NewGauge(const std::string& name, const std::string& help) const {
    return prometheus::BuildGauge().Name("thresher_" + name).Help(help).Register(*registry);
  }
  Family<Histogram>& NewHistogram(const std::string& name, const std::string& help) const {
    return prometheus::BuildHistogram().Name("thresher_" + name).Help(help).Register(*registry);
  }

  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();

  Gauge& build =
      NewGauge("build_info", "Always 1; the labels name the release.").Add({{"version", kVersion}});
  Gauge& running = NewGauge("jobs", "Jobs running at this shard.").Add({});
  Counter& received = NewCounter("received_bytes_total", "Bytes from workers.").Add({});
  Counter& sent = NewCounter("sent_bytes_total", "Bytes to workers.").Add({});
  Counter& rounds = NewCounter("rounds_total", "Rounds completed.").Add({});
  Counter& refusals = NewCounter("refusals_total", "Errors sent to peers.").Add({});
  Counter& rebuilt =
      NewCounter("rebuilt_jobs_total", "Jobs rebuilt after their state here was lost.").Add({});
  Counter& lost = NewCounter("lost_workers_total", "Workers declared dead.").Add({});
  Counter& denied =
      NewCounter("denied_connections_total", "Connections with a key that is not allowed.").Add({});
  Gauge& buffered = NewGauge("buffered_bytes", "What counts towards max_buffered_bytes.").Add({});
  Histogram& duration =
      NewHistogram("round_duration_seconds", "From a round's first message to its last.")
          .Add({}, RoundBuckets());

  // Each shard gives its own part of these.
  Family<Counter>& job_received = NewCounter("job_received_bytes_total", "Bytes from the job.");
  Family<Counter>& job_sent = NewCounter("job_sent_bytes_total", "Bytes to the job.");
  Family<Counter>& selected = NewCounter("job_selected_values_total", "Values summed here.");
  Family<Gauge>& density =
      NewGauge("job_density_ratio", "The part of this shard's values selected in the last step.");
  Family<Gauge>& workers = NewGauge("job_workers", "The job's world size.");
  Family<Histogram>& job_duration =
      NewHistogram("job_round_duration_seconds", "From a round's first message to its last.");

  // Only the lead shard gives these.
  Family<Counter>& steps = NewCounter("job_steps_total", "Steps committed.");
  Family<Counter>& skipped = NewCounter("job_skipped_steps_total", "Steps skipped for Inf or NaN.");
  Family<Gauge>& size = NewGauge("job_vector_values", "The length of the job's vector.");
  Family<Gauge>& target = NewGauge("job_target_density_ratio", "The density aimed at.");
  Family<Gauge>& threshold = NewGauge("job_threshold", "The threshold of the last step.");
  Family<Gauge>& load = NewGauge("job_partition_load", "Values at or above the threshold.");
  Family<Gauge>& start = NewGauge("job_partition_start", "The first index of the partition.");

  std::map<JobId, JobSeries> jobs;
  std::unique_ptr<prometheus::Exposer> exposer;
};

Metrics::Metrics() : state_(std::make_unique<State>()) { state_->build.Set(1); }

Metrics::~Metrics() = default;

absl::StatusOr<uint16_t> Metrics::Expose(const Address& address) {
  try {
    state_->exposer = std::make_unique<prometheus::Exposer>(address.ToString(), /*num_threads=*/2);
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot serve metrics on %s: the port is in use, or the address is not this host's",
        address.ToString()));
  }
  state_->exposer->RegisterCollectable(state_->registry);
  return static_cast<uint16_t>(state_->exposer->GetListeningPorts().front());
}

void Metrics::StartJob(const JobId& job, uint32_t world_size, bool rebuilt) {
  JobSeries& series = state_->jobs.try_emplace(job, job).first->second;
  ++series.num_runs;
  series.In(state_->workers).Set(world_size);
  state_->running.Increment();
  if (rebuilt) state_->rebuilt.Increment();
}

void Metrics::EndJob(const JobId& job) {
  if (--state_->jobs.at(job).num_runs == 0) state_->jobs.erase(job);
  state_->running.Decrement();
}

void Metrics::RecordRound(const JobId& job, const RoundSummary& summary) {
  State& s = *state_;
  JobSeries& series = s.jobs.at(job);
  s.rounds.Increment();
  s.duration.Observe(absl::ToDoubleSeconds(summary.duration));
  series.In(s.job_duration).Observe(absl::ToDoubleSeconds(summary.duration));
  if (summary.leads) {
    series.In(s.steps).Increment(summary.skipped ? 0 : 1);
    series.In(s.skipped).Increment(summary.skipped ? 1 : 0);
    series.In(s.size).Set(static_cast<double>(summary.vector_size));
    series.In(s.target).Set(Ratio(summary.target, summary.vector_size));
  }
  if (summary.skipped) return;
  series.In(s.selected).Increment(static_cast<double>(summary.selected));
  series.In(s.density).Set(Ratio(summary.selected, summary.shard_size));
  if (!summary.plan) return;
  series.In(s.threshold).Set(summary.plan->threshold);
  for (uint32_t p = 0; p < summary.loads.size(); ++p) {
    series.In(s.load, p).Set(static_cast<double>(summary.loads[p]));
    series.In(s.start, p).Set(static_cast<double>(summary.plan->ForPartition(p).partition.begin));
  }
}

void Metrics::RecordReceived(const JobId& job, uint64_t size_bytes) {
  state_->received.Increment(static_cast<double>(size_bytes));
  if (const auto found = state_->jobs.find(job); found != state_->jobs.end()) {
    found->second.In(state_->job_received).Increment(static_cast<double>(size_bytes));
  }
}

void Metrics::RecordSent(const JobId& job, uint64_t size_bytes) {
  state_->sent.Increment(static_cast<double>(size_bytes));
  if (const auto found = state_->jobs.find(job); found != state_->jobs.end()) {
    found->second.In(state_->job_sent).Increment(static_cast<double>(size_bytes));
  }
}

void Metrics::RecordRefusal() { state_->refusals.Increment(); }

void Metrics::RecordLostWorker() { state_->lost.Increment(); }

void Metrics::RecordDenied(int connections) { state_->denied.Increment(connections); }

void Metrics::RecordBuffered(uint64_t size_bytes) {
  state_->buffered.Set(static_cast<double>(size_bytes));
}

}  // namespace thresher
