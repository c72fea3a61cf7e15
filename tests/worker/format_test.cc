// Grains, narrow values and the option `compression`, on the simulated network.
#include <cmath>

#include "common/net/framing.h"
#include "common/wire/codec.h"
#include "kernels/coding.h"
#include "tests/support/matchers.h"
#include "tests/support/simulation.h"
#include "worker/options/compression.h"

namespace thresher::test {
namespace {

using testing::ElementsAre;

ClientOptions Options(int n, double density, int grain, WireType wire = WireType::kFloat32) {
  ClientOptions options;
  options.world_size = n;
  options.density = density;
  options.grain = grain;
  options.wire = wire;
  return options;
}

ClientOptions Compressed(int n, double compression) {
  ClientOptions options;
  options.world_size = n;
  options.compression = compression;
  return options;
}

absl::Status Refusal(ClientOptions options) {
  options.servers = {"127.0.0.1:1"};
  return Config::Create(options, {{"v", 1000}}).status();
}

TEST(Grains, AreSelectedWholeByTheirNormAndNeverSpanTensors) {
  Simulation simulation(Options(1, 8.0 / 15, 4), 1, {{"a", 6}, {"b", 9}}, 1);
  Vectors gradients = {{4, 0, 0, 0, 3, 4, 2.5, 2.5, 2.5, 2, 1, 1, 1, 1, 3}};
  const StepStats stats = simulation.Step(gradients)[0];
  EXPECT_THAT(gradients[0], ElementsAre(0, 0, 0, 0, 3, 4, 2.5, 2.5, 2.5, 2, 0, 0, 0, 0, 0));
  EXPECT_EQ(stats.target, 8U);
  EXPECT_EQ(stats.selected, 8U);
}

TEST(Grains, StateOfAnotherGrainKeepsItsResidualAndStep) {
  const std::vector<Tensor> tensors = {{"a", 701}, {"b", 299}};
  uint64_t step = 0;
  std::vector<ClientState> states;
  for (const int grain : {1, 8, 64, 1}) {
    Simulation simulation(Options(3, 0.2, grain), 2, tensors, 1);
    for (size_t rank = 0; rank < states.size(); ++rank) {
      ASSERT_OK(simulation.worker(rank).CarriedStateBetweenSteps().value()->Load(states[rank]));
      EXPECT_EQ(simulation.State(rank).residuals, states[rank].residuals);
    }
    for (const uint64_t end = step + 4; step < end; ++step) {
      Vectors gradients = NoiseForRanks(3, 1000, step);
      ASSERT_EQ(simulation.Step(gradients)[0].step, step);
    }
    states = {simulation.State(0), simulation.State(1), simulation.State(2)};
  }
}

// What leaves the residuals is exactly what the shard has averaged.
TEST(NarrowValues, OnlyTheMeansRoundingIsNotKept) {
  constexpr uint64_t kSize = 3200;
  for (const WireType wire : {WireType::kInt8, WireType::kInt4, WireType::kInt2}) {
    Simulation simulation(Options(2, 0.25, 32, wire), 1, {{"v", kSize}}, 1);
    for (uint64_t step = 0; step < 5; ++step) {
      const Vectors fed = NoiseForRanks(2, kSize, step);
      const Vectors before = simulation.Residuals();
      Vectors results = fed;
      simulation.Step(results);
      const Vectors after = simulation.Residuals();
      const auto round = [&](std::vector<float> values) {
        std::vector<uint8_t> bytes(SizeOf(wire, kSize));
        EncodeValues(wire, values.data(), kSize, bytes.data());
        DecodeValues(wire, bytes.data(), kSize, values.data());
        return values;
      };
      std::vector<float> mean(kSize);
      for (const size_t rank : {0U, 1U}) {
        std::vector<float> own(kSize);
        std::ranges::transform(fed[rank], before[rank], own.begin(), std::plus());
        const std::vector<float> rounded = round(own);
        for (uint64_t i = 0; i < kSize; ++i) {
          const std::span grain = std::span(results[0]).subspan(i / 32 * 32, 32);
          const float sent = std::ranges::count(grain, 0) < 32 ? rounded[i] : 0;
          ASSERT_EQ(after[rank][i], own[i] - sent) << "index " << i;
          mean[i] += sent / 2;
        }
      }
      ASSERT_EQ(results[0], round(mean));
    }
  }
}

TEST(NarrowValues, DenseTensorsShareNoScale) {
  Simulation simulation(Options(1, 1, 1, WireType::kInt4), 1, {{"a", 2}, {"b", 2}, {"c", 1}}, 1);
  Vectors gradients = {{7168, -1024, 7, 2, 0}};
  EXPECT_EQ(simulation.Step(gradients)[0].selected, 5U);
  EXPECT_THAT(gradients[0], ElementsAre(7168, -1024, 7, 2, 0));
}

TEST(Formats, WhatCannotUseOneRefusesItByName) {
  for (const int grain : {0, -4, 3, 128}) {
    EXPECT_TRUE(FailsWith(Refusal(Options(1, 0.1, grain)), {"grain is", "power of two"}));
  }
  for (const char* method : {"exdyna", "micro", "deft", "importance", "spardl", "topk", "dense"}) {
    ClientOptions options = Options(1, 0.1, 4);
    options.method = method;
    EXPECT_TRUE(FailsWith(Refusal(options), {method, "grain=4"}));
    options = Compressed(1, 100);
    options.method = method;
    EXPECT_TRUE(FailsWith(Refusal(options), {method, "compression"}));
  }
  ClientOptions options = Options(1, 0.1, 1, WireType::kInt4);
  options.method = "spardl";
  EXPECT_TRUE(FailsWith(Refusal(options), {"spardl", "wire=int4"}));
  options.method = "trim";
  options.topology = Topology::kMesh;
  EXPECT_TRUE(FailsWith(Refusal(options), {"mesh", "wire=int4"}));
}

TEST(Compression, IsRefusedBesideWhatItPicksAndOutOfRange) {
  for (const std::string name : {"density", "grain", "wire"}) {
    // Each is given with its default value, and still counts as given.
    ClientOptions options = Compressed(1, 100);
    if (name == "density") options.density = 0.01;
    if (name == "grain") options.grain = 1;
    if (name == "wire") options.wire = WireType::kBFloat16;
    EXPECT_TRUE(FailsWith(Refusal(options), {"compression picks the", name}));
  }
  for (const double compression : {0.02, -1.0, 1e9, double{NAN}}) {
    EXPECT_TRUE(FailsWith(Refusal(Compressed(1, compression)), {"compression is", "expected 1"}));
  }
}

TEST(Compression, IsMetInEveryStepAndNotByFar) {
  constexpr uint64_t kSize = 300'001;
  const std::vector<Tensor> tensors = {{"a", 1001}, {"b", kSize - 1001}};
  for (int trial = 0; const double compression : {1.0, 3.0, 7.0, 8.0, 40.0, 150.0, 300.0}) {
    const int n = std::array{1, 2, 4, 7}[++trial % 4];
    const auto shards = static_cast<uint32_t>(1 + trial % 3);
    SCOPED_TRACE(absl::StrFormat("%g with %d workers and %d shards", compression, n, shards));
    Simulation simulation(Compressed(n, compression), shards, tensors, 1);
    std::vector<uint64_t> bytes;
    simulation.on_delivery = [&](Path path, const Message& message) {
      bytes[path.rank] += WireBytes(ToFrames(message));
    };
    const double allowed = kDenseBytesPerValue * kSize / compression;
    for (uint64_t step = 0; step < 5; ++step) {
      Vectors gradients = NoiseForRanks(n, kSize, step, step == 3 ? 1e9F : 1);
      // All that is large lies at one end.
      for (std::vector<float>& gradient : gradients) {
        for (uint64_t i = kSize / 9; i < kSize && step >= 2; ++i) gradient[i] *= 1e-9F;
      }
      bytes.assign(gradients.size(), 0);
      simulation.Step(gradients);
      if (step == 0) continue;  // It has the greetings.
      const auto most = static_cast<double>(std::ranges::max(bytes));
      EXPECT_LE(most, allowed) << "step " << step;
      EXPECT_GT(most, (compression < 8 ? 0.45 : 0.8) * allowed) << "step " << step;
    }
  }
}

TEST(Compression, TinyModelStillTrainsAndIsTold) {
  ClientOptions options = Compressed(2, 150);
  options.servers = {"127.0.0.1:1"};
  const Config config = Config::Create(options, {{"v", 3000}}).value();
  EXPECT_FALSE(config.meets_compression);
  EXPECT_GT(config.spec.density(), DensityOf(Compressed(2, 150)) / 2);
}

}  // namespace
}  // namespace thresher::test
