// How the default method holds its density and its balance.
#include <cmath>

#include "tests/support/matchers.h"
#include "tests/support/simulation.h"

namespace thresher::test {
namespace {

ClientOptions Options(int n, double density) {
  ClientOptions options;
  options.world_size = n;
  options.density = density;
  options.wire = WireType::kFloat32;
  return options;
}

TEST(Trim, OneWorkerAndOneShardGiveTheTopK) {
  Simulation simulation(Options(1, 0.34), 1, {{"v", 6}}, 1);
  Vectors gradients = {{1, -5, 2, 0, 2, 0.5}};
  simulation.Step(gradients);
  EXPECT_EQ(gradients[0], (std::vector<float>{0, -5, 2, 0, 0, 0}));
  gradients = {{0, 0, 0, 0, 0, 1}};
  simulation.Step(gradients);
  EXPECT_EQ(gradients[0], (std::vector<float>{0, 0, 0, 0, 2, 1.5}));
}

TEST(Trim, SendsExactlyKFromTheFirstStepAndAcrossJumpsOfScale) {
  for (const uint32_t shards : {1U, 2U, 5U}) {
    Simulation simulation(Options(4, 0.01), shards, {{"v", 20'000}}, 1);
    for (uint64_t step = 0; step < 80; ++step) {
      Vectors gradients =
          NoiseForRanks(4, 20'000, step, std::array{1e-9F, 1e-6F, 1e3F, 1.0F}[step / 20]);
      ASSERT_EQ(simulation.Step(gradients)[0].selected, 200U) << "step " << step;
    }
  }
}

TEST(Trim, ThresholdSettlesAndPartitionsEvenOut) {
  constexpr uint64_t kSize = 40'000;
  Simulation simulation(Options(4, 0.01), 2, {{"v", kSize}}, 1);
  std::array<double, 4> loads = {};
  for (uint64_t step = 0; step < 100; ++step) {
    Vectors gradients = NoiseForRanks(4, kSize, step);
    for (std::vector<float>& gradient : gradients) {
      for (uint64_t i = 0; i < kSize / 5; ++i) gradient[i] *= 30;
    }
    const std::vector<StepStats> stats = simulation.Step(gradients);
    for (uint32_t rank = 0; step >= 60 && rank < 4; ++rank) {
      loads[simulation.worker(rank).config().shape.OwnedPartition(rank, step)] +=
          static_cast<double>(stats[rank].load) / 40;
    }
  }
  // On a tail as light as this one, the controller's estimate falls somewhat short of 2k.
  const double mean = (loads[0] + loads[1] + loads[2] + loads[3]) / 4;
  EXPECT_THAT(4 * mean / 400, testing::AllOf(testing::Gt(1.5), testing::Lt(2.1)));
  EXPECT_THAT(loads, testing::Each(testing::DoubleNear(mean, 0.03 * mean)));
}

TEST(Trim, ZeroGradientsMoveNothingAndDoNoHarm) {
  Simulation simulation(Options(3, 0.01), 2, {{"v", 30'000}}, 1);
  for (int step = 0; step < 9; ++step) {
    Vectors zeros(3, std::vector<float>(30'000));
    EXPECT_LE(simulation.Step(zeros)[0].selected, 300U);
    ASSERT_THAT(zeros[0], testing::Each(0));
  }
  EXPECT_EQ(simulation.State(1).partition_begin, 10'000U);
  Vectors gradients = NoiseForRanks(3, 30'000, 1, 1e-20F);
  EXPECT_EQ(simulation.Step(gradients)[0].selected, 300U);
}

TEST(Trim, EveryValueGetsItsTurnWhenKIsBelowTheShardCount) {
  Simulation simulation(Options(2, 0.001), 5, {{"v", 300}}, 1);
  for (int step = 0; step < 700; ++step) {
    Vectors gradients = step == 0 ? NoiseForRanks(2, 300, 1) : Vectors(2, std::vector<float>(300));
    ASSERT_LE(simulation.Step(gradients)[0].selected, 1U);
  }
  EXPECT_THAT(simulation.Residuals(), testing::Each(testing::Each(0)));
}

TEST(Trim, TensorThatRanksUseInTurnIsNotStarved) {
  for (const uint64_t phase : {0U, 1U}) {
    Simulation simulation(Options(2, 0.05), 1, {{"a", 100}, {"b", 100}}, 1);
    int sent = 0;
    for (uint64_t step = 0; step < 40; ++step) {
      Vectors gradients = NoiseForRanks(2, 200, step);
      for (const size_t rank : {0U, 1U}) {
        ASSERT_OK(simulation.worker(rank).MarkUnused((step + rank + phase) % 2));
      }
      simulation.Step(gradients);
      sent += gradients[0] != std::vector<float>(200) ? 1 : 0;
    }
    EXPECT_GE(sent, 10) << "phase " << phase;
  }
}

TEST(Trim, WarmUpFallsGeometrically) {
  ClientOptions options = Options(2, 1.0 / 256);
  options.warmup_steps = 6;
  Simulation simulation(options, 2, {{"v", 25'601}}, 1);
  for (const uint64_t k : {6400U, 3200U, 1600U, 800U, 400U, 200U, 100U, 100U}) {
    Vectors gradients = NoiseForRanks(2, 25'601, k);
    const StepStats stats = simulation.Step(gradients)[0];
    EXPECT_EQ(stats.target, k);
    EXPECT_EQ(stats.selected, k);
  }
}

TEST(Trim, OneLargeTensorLoadsTheShardsEvenly) {
  Simulation simulation(Options(4, 0.01), 4, {{"large", 160'000}, {"small", 40'000}}, 1);
  for (uint64_t step = 0; step < 8; ++step) {
    Vectors gradients = NoiseForRanks(4, 200'000, step);
    for (std::vector<float>& gradient : gradients) std::fill_n(gradient.rbegin(), 40'000, 0);
    simulation.Step(gradients);
  }
  double mean = 0;
  for (uint32_t shard = 0; shard < 4; ++shard) {
    mean += static_cast<double>(simulation.ShardBytes(shard)) / 4;
  }
  for (uint32_t shard = 0; shard < 4; ++shard) {
    EXPECT_NEAR(static_cast<double>(simulation.ShardBytes(shard)) / mean, 1, 0.05);
  }
}

}  // namespace
}  // namespace thresher::test
