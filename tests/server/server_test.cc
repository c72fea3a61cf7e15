// An embedded shard: starting it, and its metrics.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/job/limits.h"
#include "server/metrics/metrics.h"
#include "server/metrics/phase_tracker.h"
#include "server/round/arrivals.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

TEST(Server, NamesWhatKeepsItFromStarting) {
  const Server first = StartShard(kAnyPort, kAnyPort);
  const auto start = [](const std::string& listen, const std::string& metrics) {
    return Server::Start({.listen = listen, .metrics_listen = metrics, .logger = MemoryLogger()});
  };
  EXPECT_TRUE(FailsWith(start(first.address(), ""), {first.address(), "in use"}));
  EXPECT_TRUE(FailsWith(start("127.0.0.1:0", first.metrics_address()), {"metrics", "in use"}));
  EXPECT_TRUE(FailsWith(start("7470", ""), {"listen: '7470' has no port"}));
  EXPECT_TRUE(FailsWith(start("127.0.0.1:0", "x"), {"metrics_listen: 'x' has no port"}));
  EXPECT_TRUE(FailsWith(start("0.0.0.0:0", ""), {"not encrypted", "insecure"}));
}

TEST(Server, LetsGoOfItsMetricsPortWhenItStops) {
  const ReservedPort port;
  for (int start = 0; start < 20; ++start) {
    const Server shard = StartShard(kAnyPort, port.address());
    EXPECT_EQ(Scrape(port.address()).at("thresher_jobs"), 0);
  }
  EXPECT_THROW(Scrape(port.address()), std::runtime_error);
}

// Each sample, added up over the shards.
std::map<std::string, double> ScrapeAll(const Cluster& cluster) {
  std::map<std::string, double> sums;
  for (const Server& shard : cluster.shards) {
    for (const auto& [name, value] : Scrape(shard.metrics_address())) sums[name] += value;
  }
  return sums;
}

TEST(Metrics, AgreeWithTheWorkersOwnCounts) {
  for (const int n : {1, 3}) {
    Cluster cluster(2, n, kAnyPort);
    // Only shards count heartbeats, which go by the clock and must stay small beside the steps.
    cluster.options.density = 0.25;
    std::vector<Client> clients = cluster.ConnectAll({{"v", 200'000}});
    double sent = 0;
    double received = 0;
    Outcomes last;
    for (uint64_t step = 0; step < 4; ++step) {
      Vectors gradients = NoiseForRanks(n, 200'000, step);
      last = StepAll(clients, gradients);
      for (const auto& stats : last) {
        sent += static_cast<double>(stats.value().sent_bytes);
        received += static_cast<double>(stats.value().received_bytes);
      }
    }
    const std::map<std::string, double> samples = ScrapeAll(cluster);
    const auto of_job = [&](const std::string& name, const std::string& labels = "") {
      return samples.at(absl::StrCat("thresher_job_", name, "{job_name=\"test\"", labels, "}"));
    };
    EXPECT_NEAR(samples.at("thresher_received_bytes_total") / sent, 1, 0.02);
    EXPECT_NEAR(samples.at("thresher_sent_bytes_total") / received, 1, 0.02);
    EXPECT_NEAR(of_job("received_bytes_total") / sent, 1, 0.02);
    EXPECT_NEAR(of_job("sent_bytes_total") / received, 1, 0.02);
    EXPECT_EQ(samples.at("thresher_round_duration_seconds_count"), 8);
    EXPECT_EQ(of_job("steps_total"), 4);
    EXPECT_EQ(of_job("selected_values_total"), 200'000);
    EXPECT_NEAR(of_job("density_ratio") / 2, 0.25, 1e-4);
    EXPECT_EQ(of_job("target_density_ratio"), 0.25);
    EXPECT_DOUBLE_EQ(of_job("threshold"), last[0]->threshold);
    std::vector<double> loads;
    while (loads.size() < last.size()) {
      loads.push_back(of_job("partition_load", absl::StrCat(",partition=\"", loads.size(), "\"")));
    }
    for (const auto& stats : last) EXPECT_THAT(loads, testing::Contains(stats->load));
  }
}

TEST(Metrics, OfAJobGoAwayWithIt) {
  const Cluster cluster(1, 1, kAnyPort);
  std::vector<Client> clients = cluster.ConnectAll({{"v", 10}});
  Vectors gradients = NoiseForRanks(1, 10, 1);
  ASSERT_OK(StepAll(clients, gradients)[0]);
  EXPECT_EQ(ScrapeAll(cluster).at("thresher_jobs"), 1);
  clients.clear();
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (ScrapeAll(cluster).at("thresher_jobs") > 0) ASSERT_LT(absl::Now(), deadline);
  for (const auto& [name, value] : ScrapeAll(cluster)) {
    EXPECT_THAT(name, testing::Not(testing::HasSubstr("job_name")));
  }
  EXPECT_EQ(ScrapeAll(cluster).at("thresher_rounds_total"), 1);
}

// A lead shard's metrics, fed by hand.
class JobSeries : public testing::Test {
 protected:
  JobMetrics& Start(uint32_t world_size, uint32_t num_slices = 1) {
    wire::JobSpec spec;
    spec.set_world_size(world_size);
    spec.set_num_slices(num_slices);
    spec.add_servers("shard:1");
    spec.add_tensors()->set_size(kSize);
    spec.set_density(0.01);
    spec.set_warmup_density(0.01);
    spec.set_wire(wire::VALUE_TYPE_BF16);
    for (uint32_t slice = 0; slice < num_slices; ++slice) {
      metrics_.StartJob({"", "job", slice}, JobShape("job", spec), /*leads=*/true);
    }
    return *metrics_.Find({"", "job"});
  }

  // Partition p has a load of p.
  static RoundSummary Summary(uint32_t world_size, uint32_t last_rank) {
    RoundSummary summary;
    summary.shard_size = kSize;
    summary.selected = summary.target = kSize / 100;
    summary.lags = {{last_rank, absl::Seconds(2)}};
    summary.plan = Plan{1, EvenBounds(kSize, world_size)};
    while (summary.loads.size() < world_size) summary.loads.push_back(summary.loads.size());
    return summary;
  }

  // Of the samples whose lines have all of `words`.
  std::vector<double> Values(const std::vector<std::string>& words) {
    std::vector<double> values;
    for (const absl::string_view line : absl::StrSplit(metrics_.Render(), '\n')) {
      const auto has = [&](const std::string& word) { return absl::StrContains(line, word); };
      if (absl::StartsWith(line, "thresher_") && std::ranges::all_of(words, has)) {
        values.push_back(std::stod(std::string(line.substr(line.rfind(' ')))));
      }
    }
    return values;
  }

  static constexpr uint64_t kSize = 100'000;
  Metrics metrics_{0};
};

TEST_F(JobSeries, AreBoundedInALargeJobAndGoAwayWithIt) {
  constexpr uint32_t kWorkers = 1024;
  JobMetrics& job = Start(kWorkers);
  JobReport report = {.waited = absl::Seconds(2)};
  for (uint32_t rank = 0; rank < 100; ++rank) {
    job.RecordRound(0, Summary(kWorkers, rank));
    job.RecordPhaseTimes({.rank = rank, .rounds = 1});
    report.awaited.add_late(rank);
  }
  job.RecordReport(0, report);
  EXPECT_THAT(Values({"rank_lag"}), SizeIs(kMaxShownRanks));
  EXPECT_THAT(Values({"rank_lag", "rank=\"99\""}), ElementsAre(2));
  EXPECT_THAT(Values({"rank_phase", "compute"}), SizeIs(kMaxShownRanks));
  EXPECT_THAT(Values({"job_reported_steps"}), ElementsAre(100));
  EXPECT_THAT(Values({"waiting_seconds"}), SizeIs(kMaxListedRanks));
  EXPECT_THAT(Values({"partition_load"}), SizeIs(kMaxShownPartitions));
  EXPECT_THAT(Values({"partition_load", "partition=\"16\""}), ElementsAre(31));

  metrics_.EndJob({"", "job"});
  EXPECT_THAT(Values({"job_name"}), IsEmpty());
}

TEST_F(JobSeries, OfSlicesAreJoinedAndStayUntilTheLastEnds) {
  JobMetrics& job = Start(/*world_size=*/64, /*num_slices=*/2);
  for (const uint32_t slice : {0U, 1U}) {
    job.RecordRound(slice, Summary(64, 5));
    job.RecordReport(slice, {.residual_norm = 3.0 + slice});
  }
  EXPECT_THAT(Values({"thresher_jobs"}), ElementsAre(1));
  EXPECT_THAT(Values({"job_steps"}), ElementsAre(1));
  EXPECT_THAT(Values({"vector_values"}), ElementsAre(2 * kSize));
  EXPECT_THAT(Values({"residual_norm"}), ElementsAre(5));
  EXPECT_THAT(Values({"rank_lag", "rank=\"5\""}), ElementsAre(2));
  EXPECT_THAT(Values({"partition_load"}), SizeIs(kMaxShownPartitions));
  EXPECT_THAT(Values({"partition_start", "partition=\"64\""}), ElementsAre(kSize));

  metrics_.EndJob({"", "job", 0});
  EXPECT_THAT(Values({"job_steps"}), ElementsAre(1));
  metrics_.EndJob({"", "job", 1});
  EXPECT_THAT(Values({"job_name"}), IsEmpty());
}

TEST_F(JobSeries, SplitTimeAwayIntoTheShardsWorkAndTransfer) {
  JobMetrics& job = Start(2);
  for (int round = 0; round < 100; ++round) {
    job.RecordWork(/*queued=*/absl::Seconds(1), /*work=*/absl::Seconds(2));
    job.RecordRound(0, Summary(2, 0));
  }
  job.RecordPhaseTimes({.rank = 0, .rounds = 2, .away = 10});
  job.RecordPhaseTimes({.rank = 1, .rounds = 1, .away = 2.5});
  const auto phases = [&](const std::string& rank) {
    return std::vector{Values({rank, "\"sum\""}).at(0), Values({rank, "\"queue\""}).at(0),
                       Values({rank, "\"transfer\""}).at(0)};
  };
  const auto near = testing::DoubleNear(1e-9);
  EXPECT_THAT(phases("rank=\"0\""), testing::Pointwise(near, {4.0, 2.0, 4.0}));
  EXPECT_THAT(phases("rank=\"1\""), testing::Pointwise(near, {2.0, 0.5, 0.0}));
}

TEST(Arrivals, GiveTheLastRanksLagAndEveryRanksWait) {
  Arrivals arrivals(3);
  for (const auto& [rank, second] : {std::pair(2U, 1), {0U, 3}, {2U, 4}, {1U, 8}}) {
    EXPECT_FALSE(arrivals.all());
    arrivals.Note(rank, absl::FromUnixSeconds(second));
  }
  RoundSummary summary;
  arrivals.AddTo(summary);
  EXPECT_THAT(summary.lags, ElementsAre(testing::FieldsAre(1, absl::Seconds(5))));
  EXPECT_THAT(summary.waits, ElementsAre(absl::Seconds(5), absl::Seconds(0), absl::Seconds(7)));
}

// Of a worker that computes for 1 s in each round, and is blocked for 4 s.
wire::PhaseTotals Totals(uint64_t rounds, double residual_norm = 0) {
  wire::PhaseTotals totals;
  totals.set_rounds(rounds);
  totals.set_compute(rounds * 1'000'000);
  totals.set_blocked(rounds * 4'000'000);
  totals.set_residual_norm(residual_norm);
  return totals;
}

// Rounds, and then seconds of computing, of waiting for others, and away.
std::vector<double> Figures(const std::optional<PhaseTimes>& times) {
  if (!times) return {};
  return {static_cast<double>(times->rounds), times->compute, times->wait, times->away};
}

TEST(PhaseTracker, CountsEachRoundOnceWithItsOwnWait) {
  PhaseTracker tracker(1, /*rebuilt=*/false);
  tracker.NoteRound(0, std::array{absl::Seconds(3)});
  tracker.NoteRound(1, std::array{absl::Seconds(1)});
  EXPECT_THAT(Figures(tracker.Take(0, Totals(1))), ElementsAre(1, 1, 3, 1));
  EXPECT_THAT(Figures(tracker.Take(0, Totals(1))), IsEmpty());
  tracker.NoteRound(2, std::array{absl::Seconds(2)});
  EXPECT_THAT(Figures(tracker.Take(0, Totals(3))), ElementsAre(2, 2, 3, 5));
  EXPECT_THAT(Figures(tracker.Take(0, Totals(2))), IsEmpty());
}

TEST(PhaseTracker, NeverGivesANegativeTime) {
  PhaseTracker tracker(1, /*rebuilt=*/false);
  tracker.NoteRound(0, std::array{absl::Seconds(9)});
  EXPECT_THAT(Figures(tracker.Take(0, Totals(1))), ElementsAre(1, 1, 4, 0));
  wire::PhaseTotals shrunk;
  shrunk.set_rounds(2);
  EXPECT_THAT(Figures(tracker.Take(0, shrunk)), ElementsAre(1, 0, 0, 0));
}

TEST(PhaseTracker, OfARebuiltJobLeavesOutWhatCameBefore) {
  PhaseTracker tracker(1, /*rebuilt=*/true);
  EXPECT_THAT(Figures(tracker.Take(0, Totals(1000))), IsEmpty());
  EXPECT_THAT(Figures(tracker.Take(0, Totals(1001))), ElementsAre(1, 1, 0, 4));
}

TEST(PhaseTracker, AveragesTheNormsOfThoseWhoHaveReported) {
  PhaseTracker tracker(3, /*rebuilt=*/false);
  EXPECT_EQ(tracker.RootMeanSquare(&wire::PhaseTotals::residual_norm), 0);
  tracker.Take(0, Totals(1, /*residual_norm=*/1));
  tracker.Take(2, Totals(1, /*residual_norm=*/7));
  EXPECT_EQ(tracker.RootMeanSquare(&wire::PhaseTotals::residual_norm), 5);
}

}  // namespace
}  // namespace thresher::test
