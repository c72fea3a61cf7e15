// An embedded shard: starting it, and its metrics.
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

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
    const Cluster cluster(2, n, kAnyPort);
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
    EXPECT_EQ(of_job("selected_values_total"), 8000);
    EXPECT_NEAR(of_job("density_ratio") / 2, 0.01, 1e-4);
    EXPECT_EQ(of_job("target_density_ratio"), 0.01);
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

}  // namespace
}  // namespace thresher::test
