// Replicas whose weights are on a device, through real shards.
#include <atomic>
#include <cmath>
#include <future>

#include "tests/cuda/device_rank.h"
#include "tests/support/matchers.h"
#include "tests/support/sites.h"

namespace thresher::test {
namespace {

constexpr uint64_t kSize = 20'003;

// Every state that a rank goes through, and then its last weights.
std::pair<std::vector<ReplicaState>, std::vector<uint32_t>> Train(int rank,
                                                                  const ReplicaOptions& options,
                                                                  bool on_device) {
  std::vector<float> weights = Noise(kSize, static_cast<uint64_t>(rank));
  std::vector<float> gradient(kSize);
  DeviceRank device(kSize, 0);
  DeviceRank device_gradient(kSize, 0);
  const auto fetch = [&] {
    if (on_device) std::ranges::copy(device.Read(), weights.begin());
  };
  Replica replica = JoinAs(rank, options, on_device ? device.Write(weights) : Buffer::Of(weights));
  std::vector<ReplicaState> states;
  while (replica.step() < 13 + 4 * static_cast<uint64_t>(rank)) {
    fetch();
    if (options.send == Send::kUpdates) {
      AddChange(replica, weights);
      if (rank == 1 && replica.step() == 7) weights[77] = INFINITY;
    } else {
      AddChange(replica, gradient);
      const Buffer buffer = on_device ? device_gradient.Write(gradient) : Buffer::Of(gradient);
      EXPECT_OK(replica.BeforeStep({&buffer, 1}));
      std::ranges::transform(weights, on_device ? device_gradient.Read() : gradient,
                             weights.begin(), std::minus());
      std::ranges::fill(gradient, 0);
    }
    device.Write(weights);
    EXPECT_OK(replica.AfterStep());
    if (replica.step() % 4 != 1) continue;
    EXPECT_OK(replica.ShowSharedWeights());
    EXPECT_OK(replica.ShowOwnWeights());
    states.push_back(replica.SaveState().value());
    if (replica.step() == 1) {
      EXPECT_OK(replica.LoadState(states.back()));
    }
  }
  EXPECT_OK(replica.Finish());
  fetch();
  return {states, Bits(weights)};
}

TEST(DeviceReplica, GivesTheBitsOfTheHost) {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess) GTEST_SKIP() << "no GPU";
  const Cluster cluster(2, 2);
  for (int variant = 0; variant < 4; ++variant) {
    ReplicaOptions options = ReplicaOptionsFor(cluster);
    if (variant == 3) {
      options.send = Send::kGradients;
      options.every = 1;
    }
    if (variant >= 2) options.delay = 0;
    if (variant == 1) options.outer_momentum = 0.5;
    options.offload = variant > 0;
    const auto run = [&](bool on_device) {
      options.job = absl::StrCat(on_device ? "device" : "host", variant);
      return OnRanks(2, [&](int rank) { return Train(rank, options, on_device); });
    };
    const auto on_host = run(false);
    EXPECT_TRUE(run(true) == on_host) << variant;
  }
}

// The whole weights of a site of three, whose first two ranks may be on the device.
std::vector<float> TrainAsSite(const ReplicaOptions& options, uint64_t seed, bool on_device) {
  return OnSite(options, 3, seed, [&](const ReplicaOptions& own, Parts& parts) {
    const bool here = on_device && own.site.rank < 2;
    DeviceRank device(parts.values.size(), 0);
    std::vector<Weights> weights = parts.Describe(parts.values);
    for (Buffer rest = device.Write(parts.values); Weights & each : weights) {
      rest.size = each.buffer.size;
      if (here) each.buffer = rest;
      rest.data = static_cast<float*>(rest.data) + rest.size;
    }
    Replica replica = Replica::Create(own, weights).value();
    for (uint64_t step = 0; step <= 13; ++step) {
      const std::vector<float> change = parts.Of(Noise(kSiteValues, step, 0.01F));
      std::ranges::transform(parts.values, change, parts.values.begin(), std::plus());
      device.Write(parts.values);
      EXPECT_OK(step < 13 ? replica.AfterStep().status() : replica.Finish(/*exact=*/false));
      if (step == 8) {
        EXPECT_OK(replica.LoadState(replica.SaveState().value()));
      }
      const std::vector<float> now = device.Read();
      if (here) std::ranges::copy(now, parts.values.begin());
    }
  });
}

// Beside a site of another layout, which finds any fingerprint that differs.
TEST(DeviceReplica, GivesTheBitsOfTheHostInASite) {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess) GTEST_SKIP() << "no GPU";
  const Cluster cluster(2, 2);
  for (const uint64_t seed : {0U, 1U}) {
    const auto run = [&](bool on_device) {
      return OnRanks(2, [&](int rank) {
        ReplicaOptions options = ReplicaOptionsFor(cluster);
        options.job = absl::StrCat(on_device ? "device" : "host", seed);
        options.rank = rank;
        options.delay = seed == 0 ? 4 : 2;
        return Bits(
            TrainAsSite(options, seed + 2 * static_cast<uint64_t>(rank), on_device && rank == 0));
      });
    };
    EXPECT_TRUE(run(true) == run(false)) << seed;
  }
}

// The newcomer's arrays come from a device and go to one, and the records of the rounds that it has
// missed are committed there.
TEST(DeviceReplica, JoinsAnElasticJob) {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess) GTEST_SKIP() << "no GPU";
  const Cluster cluster(2, 2);
  ReplicaOptions options = ReplicaOptionsFor(cluster);
  options.elastic = true;
  options.world_size = 1;
  options.outer_momentum = 0.5;
  std::promise<void> begun;
  std::atomic<uint64_t> last = UINT64_MAX;
  const auto ends = OnRanks(2, [&](int number) {
    if (number == 1) begun.get_future().wait();
    std::vector<float> weights = Noise(kSize, static_cast<uint64_t>(number));
    DeviceRank device(kSize, 0);
    Replica replica = JoinAs(0, options, device.Write(weights));
    if (number == 1) last = replica.step() + 12;
    EXPECT_EQ(replica.step() >= 8, number == 1);
    for (bool fine = true; fine && replica.step() < last;) {
      std::ranges::copy(device.Read(), weights.begin());
      AddChange(replica, weights);
      device.Write(weights);
      fine = replica.AfterStep().ok();
      if (number == 0 && replica.step() == 9) begun.set_value();
    }
    EXPECT_OK(replica.Finish());
    return Bits(device.Read());
  });
  EXPECT_TRUE(ends[0] == ends[1]);
}

// The second worker's pause outlasts the results that a backlog keeps, so it gets them as a copy.
TEST(DeviceReplica, FollowsTheJobThroughAPauseAtItsOwnPace) {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess) GTEST_SKIP() << "no GPU";
  const Cluster cluster(2, 2);
  ReplicaOptions options = ReplicaOptionsFor(cluster);
  options.pace = Pace::kOwn;
  options.delay.reset();
  std::promise<void> far_ahead;
  std::atomic<uint64_t> last = UINT64_MAX;
  const auto ends = OnRanks(2, [&](int rank) {
    std::vector<float> weights = Noise(kSize, 0);
    DeviceRank device(kSize, 0);
    Replica replica = JoinAs(rank, options, device.Write(weights));
    for (bool fine = true; fine && replica.step() < last;) {
      if (rank == 1 && replica.step() == 3) far_ahead.get_future().wait();
      std::ranges::copy(device.Read(), weights.begin());
      AddChange(replica, weights);
      device.Write(weights);
      fine = replica.AfterStep().ok();
      if (rank == 1 || last != UINT64_MAX ||
          (fine && replica.stats().value_or(StepStats()).step < 40))
        continue;
      last = replica.step() + 30;
      far_ahead.set_value();
    }
    EXPECT_OK(replica.ShowSharedWeights());
    EXPECT_OK(replica.ShowOwnWeights());
    EXPECT_OK(replica.Finish());  // It fails if their shared weights have come to differ.
    return Bits(device.Read());
  });
  EXPECT_TRUE(ends[0] == ends[1]);
}

}  // namespace
}  // namespace thresher::test
