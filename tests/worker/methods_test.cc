// What is particular to the published methods, beyond their golden cases.
#include <bit>
#include <cmath>
#include <set>

#include "tests/support/cluster.h"
#include "tests/support/matchers.h"
#include "tests/support/simulation.h"
#include "worker/methods/importance.h"
#include "worker/methods/spardl.h"

namespace thresher::test {
namespace {

using testing::Each;
using testing::ElementsAre;

ClientOptions Options(const std::string& method, int n, double density) {
  ClientOptions options;
  options.method = method;
  options.world_size = n;
  options.density = density;
  options.wire = WireType::kFloat32;
  return options;
}

TEST(TopK, EveryRankContributesAtEveryRanksPicks) {
  Simulation simulation(Options("topk", 2, 0.34), 2, {{"v", 3}}, 1);
  Vectors gradients = {{4, 1, 0}, {2, 0, -6}};
  simulation.Step(gradients);
  EXPECT_THAT(gradients, Each(ElementsAre(3, 0, -3)));
}

TEST(Threshold, PicksAnywhereAndForcesNothing) {
  Simulation simulation(Options("threshold", 2, 1.0 / 3), 2, {{"v", 3}}, 1);
  Vectors gradients = {{0.25, 0, 0}, {0, 0, -0.25}};
  EXPECT_EQ(simulation.Step(gradients)[0].selected, 0U);
  EXPECT_THAT(gradients, Each(Each(0)));
  gradients = {{0.25, 0.25, 0.125}, {0, 0, -0.25}};
  EXPECT_EQ(simulation.Step(gradients)[0].threshold, 0.5);
  EXPECT_THAT(gradients, Each(ElementsAre(0.25, 0, -0.1875)));
}

TEST(Importance, ThresholdFollowsTheSpreadOfTheScores) {
  const ImportanceRules rules = {.gamma = 0.25};
  EXPECT_DOUBLE_EQ(rules.Threshold(2, {12, 84}, 4), 3);     // 1, 1, 1, 9
  EXPECT_DOUBLE_EQ(rules.Threshold(2, {8, 20}, 4), 1.875);  // 1, 3, 1, 3
  EXPECT_DOUBLE_EQ(rules.Threshold(2, {6, 36}, 4), 3.125);  // 6, 0, 0, 0
  EXPECT_DOUBLE_EQ(rules.Threshold(2, {0, 0}, 4), 2);
  EXPECT_DOUBLE_EQ(rules.Threshold(0.01, {12, 84}, 4), 0.1);
  EXPECT_DOUBLE_EQ(rules.Threshold(0.01, {8, 20}, 4), 0.001);
}

TEST(Importance, MarkersDifferAndEveryRankGetsItsTurn) {
  std::vector<int> turns(5);
  for (uint64_t step = 0; step < 1000; ++step) {
    const std::vector<uint32_t> markers = ImportanceRules().Markers(5, step);
    ASSERT_EQ(std::set(markers.begin(), markers.end()).size(), 2U);
    for (const uint32_t rank : markers) ++turns.at(rank);
  }
  EXPECT_THAT(turns, Each(testing::AllOf(testing::Gt(340), testing::Lt(460))));
  EXPECT_THAT(ImportanceRules().Markers(1, 7), ElementsAre(0));
}

TEST(Importance, MarksWithTheChanceOfScoreOverThreshold) {
  Cluster cluster(2, 1);
  cluster.options.method = "importance";
  cluster.options.method_options = {{"mode", "fixed"}, {"tau0", "2"}, {"gamma", "0.25"}};
  constexpr size_t kCopies = 20'000;
  std::vector<Client> clients = cluster.ConnectAll({{"v", 4 * kCopies}});
  Vectors gradients(1);
  std::vector<float> weights;
  for (size_t i = 0; i < kCopies; ++i) {
    gradients[0].insert(gradients[0].end(), {1, 3, -2, 1.5});
    weights.insert(weights.end(), {1, 1, 2, -0.5});
  }
  ASSERT_OK(StepAll(clients, gradients, weights)[0]);
  std::vector<double> marked(4);
  for (size_t i = 0; i < 4 * kCopies; ++i) marked[i % 4] += gradients[0][i] != 0 ? 1 : 0;
  const auto about = testing::DoubleNear(kCopies * 8.0 / 15, 300);
  EXPECT_THAT(marked, ElementsAre(about, kCopies, about, kCopies));
  EXPECT_EQ(clients[0].SaveState().value().threshold, 2);
}

TEST(Importance, IsSteeredToItsDensityAtAnyScaleAndHoldsStillOnZeros) {
  for (const float scale : {1e-6F, 1e3F}) {
    Simulation simulation(Options("importance", 4, 0.02), 3, {{"a", 15'000}, {"b", 5'000}}, 1);
    Vectors zeros(4, std::vector<float>(20'000));
    simulation.Step(zeros);
    EXPECT_EQ(simulation.State(0).threshold, 0.05);
    double density = 0;
    for (uint64_t step = 0; step < 60; ++step) {
      Vectors gradients = NoiseForRanks(4, 20'000, step + 1, scale);
      const StepStats stats = simulation.Step(gradients)[0];
      if (step >= 30) density += stats.density / 30;
    }
    EXPECT_NEAR(density, 0.02, 0.002) << scale;
  }
}

TEST(Importance, StepStaysOpenUntilItHasTheWeights) {
  Cluster cluster(1, 1);
  cluster.options.method = "importance";
  Client client = cluster.Connect(0, {{"w", 2}});
  std::vector<float> gradient = {1, 0};
  std::vector<float> weights = {1, 1};
  EXPECT_TRUE(FailsWith(client.AllReduce(Buffer::Of(gradient)), {"needs the weights", "'w'"}));
  EXPECT_TRUE(FailsWith(client.PushWeights("w", Buffer::Of(std::span(weights).first(1))),
                        {"weights: the buffer for tensor 'w' has 1 values"}));
  ASSERT_OK(client.PushWeights("w", Buffer::Of(weights)));
  EXPECT_EQ(client.Wait().value().selected, 1U);
  EXPECT_THAT(weights, Each(1));
}

TEST(SparDl, OfferSeeksKappaDistinctIndices) {
  std::vector<int64_t> saved;
  std::vector<uint64_t> sizes;
  for (const uint64_t distinct : {400U, 420U, 450U, 510U, 505U, 490U}) {
    spardl::Offer offer(2000, 0.25, 2, saved);
    offer.Adapt(distinct);
    sizes.push_back(offer.size());
    saved = offer.Save();
  }
  EXPECT_THAT(sizes, ElementsAre(252, 256, 260, 258, 256, 257));
  EXPECT_EQ(spardl::Offer(2000, 0.125, 2, saved).size(), 125U);
  saved[0] = INT64_MAX;
  EXPECT_EQ(spardl::Offer(2000, 0.25, 2, saved).size(), 2000U);
}

TEST(SparDl, TakesThePublishedRoundsAndWords) {
  for (unsigned n = 1; n <= 14; ++n) {
    ClientOptions options = Options("spardl", static_cast<int>(n), 0.0625);
    options.topology = Topology::kMesh;
    Simulation simulation(options, 2, {{"v", 160 * uint64_t{n}}}, n);
    Vectors gradients = NoiseForRanks(options.world_size, 160 * uint64_t{n}, n);
    for (const StepStats& stats : simulation.Step(gradients)) {
      EXPECT_EQ(stats.mesh_rounds, 2 * std::bit_width(n - 1));
      EXPECT_EQ(stats.mesh_words, 4 * 10 * (n - 1));
      EXPECT_EQ(stats.selected, 10 * n);
    }
  }
}

TEST(Ring, SumThatOverflowsLosesNothing) {
  ClientOptions options = Options("dense", 4, 1);
  options.topology = Topology::kMesh;
  Simulation simulation(options, 1, {{"v", 1}}, 1);
  Vectors gradients(4, {0x1p127F});
  simulation.Step(gradients);
  double total = 4.0 * gradients[0][0];
  for (const std::vector<float>& residual : simulation.Residuals()) total += residual[0];
  EXPECT_NEAR(total / 0x1p129, 1, 1e-6);
}

TEST(Metrics, GiveTheDensityOfEveryKindOfRound) {
  Cluster cluster(2, 4, kAnyPort);
  std::vector<std::vector<Client>> jobs;
  for (const char* method : {"spardl", "deft", "topk", "dense"}) {
    for (const Topology topology : {Topology::kServers, Topology::kMesh}) {
      cluster.options.method = method;
      cluster.options.topology = topology;
      cluster.options.job = absl::StrCat("job", jobs.size());
      Vectors gradients = NoiseForRanks(4, 8000, 1);
      const Outcomes outcomes =
          StepAll(jobs.emplace_back(cluster.ConnectAll({{"v", 8000}})), gradients);
      const std::string label = absl::StrCat("{job_name=\"", cluster.options.job, "\"}");
      double selected = 0;
      double steps = 0;
      for (const Server& shard : cluster.shards) {
        std::map<std::string, double> samples = Scrape(shard.metrics_address());
        selected += samples["thresher_job_selected_values_total" + label];
        steps += samples["thresher_job_steps_total" + label];
      }
      EXPECT_EQ(selected, outcomes[0].value().selected) << label;
      EXPECT_EQ(steps, 1) << label;
    }
  }
}

}  // namespace
}  // namespace thresher::test
