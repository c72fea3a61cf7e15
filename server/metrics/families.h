// Every metric that a shard exports. docs/reference/metrics.md describes them.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <string>

#include "thresher/version.h"

namespace thresher {

// From a round on loopback to a slow step on a slow link.
inline prometheus::Histogram::BucketBoundaries RoundBuckets() {
  return {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60};
}

struct Families {
  using Counter = prometheus::Counter;
  using Gauge = prometheus::Gauge;
  using Histogram = prometheus::Histogram;
  using Counters = prometheus::Family<Counter>;
  using Gauges = prometheus::Family<Gauge>;
  using Histograms = prometheus::Family<Histogram>;

  Counters& NewCounter(const std::string& name, const std::string& help) {
    return prometheus::BuildCounter().Name("thresher_" + name).Help(help).Register(registry);
  }
  Gauges& NewGauge(const std::string& name, const std::string& help) {
    return prometheus::BuildGauge().Name("thresher_" + name).Help(help).Register(registry);
  }
  Histograms& NewHistogram(const std::string& name, const std::string& help) {
    return prometheus::BuildHistogram().Name("thresher_" + name).Help(help).Register(registry);
  }

  prometheus::Registry registry;

  Gauge& build =
      NewGauge("build_info", "Always 1; the labels name the release.").Add({{"version", kVersion}});
  Gauge& started = NewGauge("start_time_seconds", "When the shard started, in Unix time.").Add({});
  Gauge& resident = NewGauge("resident_memory_bytes", "Of the whole process.").Add({});
  Counter& cpu = NewCounter("cpu_seconds_total", "Of the whole process.").Add({});
  Counter& busy = NewCounter("busy_seconds_total", "Time at work, encryption included.").Add({});
  Gauge& buffered = NewGauge("buffered_bytes", "What counts towards max_buffered_bytes.").Add({});
  Gauge& max_buffered = NewGauge("max_buffered_bytes", "The limit on buffered bytes.").Add({});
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
  Histogram& duration =
      NewHistogram("round_duration_seconds", "From a round's first message to its last.")
          .Add({}, RoundBuckets());

  // Each shard gives its own part of these.
  Counters& job_received = NewCounter("job_received_bytes_total", "Bytes from the job.");
  Counters& job_sent = NewCounter("job_sent_bytes_total", "Bytes to the job.");
  Counters& dense = NewCounter("job_dense_bytes_total", "What dense fp32 would take, each way.");
  Counters& selected = NewCounter("job_selected_values_total", "Values summed here.");
  Counters& offered = NewCounter("job_offered_values_total", "Values that those were chosen from.");
  Counters& resent = NewCounter("job_resent_messages_total", "Messages sent again on rejoining.");
  Counters& transferred =
      NewCounter("job_transferred_bytes_total", "State passed on to workers that catch up.");
  Gauges& density =
      NewGauge("job_density_ratio", "The part of this shard's values selected in the last step.");
  Gauges& waiting = NewGauge("job_waiting_seconds", "How long the open round has awaited a rank.");
  Histograms& job_duration =
      NewHistogram("job_round_duration_seconds", "From a round's first message to its last.");

  // Only the lead shard gives these.
  Gauges& workers = NewGauge("job_workers", "The job's world size, or its members.");
  Gauges& slices = NewGauge("job_slices", "The processes that make up one worker.");
  Gauges& size = NewGauge("job_vector_values", "The length of the job's vector.");
  Counters& steps = NewCounter("job_steps_total", "Steps committed.");
  Counters& skipped = NewCounter("job_skipped_steps_total", "Steps whose exchange was skipped.");
  Counters& broken = NewCounter("job_broken_changes_total", "Replicas' changes that were dropped.");
  Gauges& broken_rank = NewGauge("job_broken_rank", "The last replica whose change was dropped.");
  Gauges& target = NewGauge("job_target_density_ratio", "The density aimed at.");
  Gauges& threshold = NewGauge("job_threshold", "The threshold of the last step.");
  Gauges& load = NewGauge("job_partition_load", "Values at or above the threshold.");
  Gauges& start = NewGauge("job_partition_start", "The first index of the partition.");
  Gauges& imbalance = NewGauge("job_partition_imbalance_ratio", "The heaviest load over the mean.");
  Gauges& residual = NewGauge("job_residual_norm", "The workers' root mean square L2 norm.");
  Counters& phases = NewCounter("job_phase_seconds_total", "The workers' time, added up.");
  Counters& hidden = NewCounter("job_hidden_seconds_total", "Exchanging while workers compute.");
  Counters& exposed = NewCounter("job_exposed_seconds_total", "Exchanging while they stand still.");
  Gauges& distance =
      NewGauge("job_replica_distance_ratio", "From the shared weights, relative to their norm.");
  Counters& reported = NewCounter("job_reported_steps_total", "The steps that this time covers.");
  Gauges& last_rank = NewGauge("job_last_rank", "The worker that came last in the last step.");
  Counters& lag = NewCounter("job_rank_lag_seconds_total", "Behind the median, when it came last.");
  Counters& rank_phases = NewCounter("job_rank_phase_seconds_total", "One worker's time.");
  Counters& rank_reported =
      NewCounter("job_rank_reported_steps_total", "The steps that one worker's time covers.");
  Gauges& speed = NewGauge("job_member_steps_per_second", "The steps that a replica takes itself.");
  Gauges& share = NewGauge("job_member_share_ratio", "A replica's share of the job's work.");
  Gauges& link = NewGauge("job_member_link_bytes_per_second", "As a replica has measured it.");
  Gauges& logged = NewGauge("job_logged", "The mean of what the workers have logged by that name.");

  // And only that of an elastic job these.
  Gauges& min_workers = NewGauge("job_min_workers", "Below this many members the job waits.");
  Gauges& joining = NewGauge("job_joining_workers", "Workers that are present but not members.");
  Counters& joins = NewCounter("job_joins_total", "Workers that have become members.");
  Counters& drops = NewCounter("job_drops_total", "Members that have left or been dropped.");

  // The shard with the keeper gives these, also for jobs that have no workers.
  Gauges& kept_step = NewGauge("kept_step", "The step of the job that is safe on the disk.");
  Gauges& kept_finished = NewGauge("kept_finished", "1 if that is the job's end.");
  Gauges& kept_bytes = NewGauge("kept_bytes", "What the job takes on the disk.");
  Gauges& kept_failing = NewGauge("kept_failing", "1 while the job cannot be stored or read.");
};

}  // namespace thresher
