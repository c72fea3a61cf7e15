// What only the emulated runtime can count or cause.
#include <unistd.h>

#include <iostream>
#include <numeric>

#include "common/wire/codec.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/device.h"
#include "kernels/reference.h"
#include "kernels/top.h"
#include "tests/cuda/device_rank.h"
#include "tests/cuda/emulator/runtime.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"
#include "tests/support/methods.h"
#include "tests/support/replicas.h"
#include "worker/methods/trim.h"
#include "worker/options/compression.h"

namespace thresher::test {
namespace {

class Emulated : public testing::Test {
 protected:
  ~Emulated() override {
    EXPECT_EQ(runtime_.live_bytes, 0U);
    EXPECT_EQ(runtime_.live_events, 0U);
    runtime_ = {};
  }

  emulator::State& runtime_ = emulator::GetState();
};

TEST(Room, HoldsAllCandidatesOfALargeModelAtAReplicasDefaults) {
  for (const uint64_t num_values : {uint64_t{3'000'000'000}, uint64_t{30'000'000'000}}) {
    for (const uint32_t world_size : {2U, 16U}) {
      const ReplicaOptions defaults;
      const JobShape shape(
          "job", SpecFor(num_values, world_size, 1, defaults.compression / *defaults.every));
      const uint64_t k = shape.TargetCount(0);
      const gpu::Room room(
          {.num_grains = shape.num_grains(), .grain = shape.grain(), .selected = k});
      EXPECT_GE(room.slots, trim::Quota(shape, k).reported) << num_values << " values";
      EXPECT_LT(room.size_bytes, num_values);
    }
  }
}

// What a step on a few tiles gives: the picks, the residual and the gradient.
auto Passes(Backend& backend, Memory& memory, uint64_t size) {
  const Piece piece = {{0, size}, memory.data()};
  const Gradient gradient = {{&piece, 1}, {}};
  const Range all = {0, size};
  const Stripes stripes(size, 2, size);
  EXPECT_OK(ScanRange(backend, gradient, {all, 1, size}));
  EXPECT_OK(backend.KeepLargest(gradient, all, size / 5));
  const CandidateSummary summary = backend.Summarise().value();
  const Selection selection = {stripes, 1, backend.Deal({stripes, all}).value()[1]};
  std::vector<uint8_t> sent(SizeOf(WireType::kInt4, selection.size()));
  EXPECT_OK(backend.Gather(gradient, selection, WireType::kInt4, sent.data()));
  const Update update = {&selection, sent.data(), sent.data()};
  EXPECT_OK(backend.Commit(gradient, {&update, 1}, WireType::kInt4));
  std::vector<float> residual(size);
  EXPECT_OK(backend.ReadResidual(0, residual));
  return std::tuple(summary, selection.list->Indices(), Bits(residual), memory.Read());
}

bool PassesMatchReference(uint64_t seed) {
  constexpr uint64_t kSize = 3 * gpu::kTileSize + 5;
  const std::vector<float> values = Noise(kSize, seed);
  const std::span bytes(reinterpret_cast<const uint8_t*>(values.data()), kSize * sizeof(float));
  HostMemory on_host(bytes);
  DeviceMemory on_device(bytes);
  return Passes(*MakeCudaBackend({.num_grains = kSize, .selected = kSize}).value(), on_device,
                kSize) == Passes(*reference::MakeBackend(kSize, 1), on_host, kSize);
}

TEST_F(Emulated, PassesGiveTheSameBitsInEveryOrderOfThreads) {
  for (uint32_t seed = 1; seed <= 100; ++seed) {
    runtime_.schedule.random.seed(seed);
    ASSERT_TRUE(PassesMatchReference(seed)) << "seed " << seed;
  }
}

TEST_F(Emulated, TheBackgroundOpensNoOtherDeviceAndWorksWhileAGraphIsCaptured) {
  const Cluster cluster(1, 1);
  DeviceRank device(5003, /*device=*/1);
  const Buffer buffer = device.Write(Noise(5003, 0));
  CheckCuda(cudaSetDevice(1));
  runtime_.opened_devices = 0;
  runtime_.capturing = true;
  {
    Replica replica = JoinAs(0, ReplicaOptionsFor(cluster), buffer);
    while (replica.step() < 13) ASSERT_OK(replica.AfterStep());
  }
  EXPECT_EQ(runtime_.opened_devices, 0b10U);
  CheckCuda(cudaSetDevice(0));
}

TEST_F(Emulated, RemovingAnyBarrierOfThePassesIsCaught) {
  ASSERT_TRUE(PassesMatchReference(1));
  const std::set<emulator::Site> barriers = runtime_.schedule.barriers;
  EXPECT_EQ(barriers.size(), 5U);
  for (const emulator::Site barrier : barriers) {
    runtime_.schedule.ignored_barrier = barrier;
    // A wrong count can also crash the host, or make a loop endless.
    EXPECT_DEATH(alarm(3); if (!PassesMatchReference(2)) std::abort(), "")
        << barrier.file << ":" << barrier.line;
  }
}

TEST_F(Emulated, StepsAllocateNothingAndCopyLittleButTheirWireBytes) {
  constexpr uint64_t kSize = 1'000'000;
  std::vector<Tensor> tensors;
  while (tensors.size() < 100) tensors.push_back({std::to_string(tensors.size()), kSize / 100});
  std::vector<size_t> order(tensors.size());
  std::iota(order.rbegin(), order.rend(), size_t{0});
  for (const double compression : {0.0, 150.0}) {
    Cluster cluster(2, 1);
    cluster.options.compression = compression;
    Client client = cluster.Connect(0, tensors);
    DeviceRank rank(kSize, 0);
    // After the fall the threshold misses, and the owner tops up.
    for (uint64_t step = 0; const float scale : {1.0F, 1.0F, 1.0F, 1.0F, 1e3F, 1e3F, 0.0F, 0.0F}) {
      const Buffer buffer =
          rank.Write(scale > 0 ? Noise(kSize, step, scale) : std::vector<float>(kSize));
      CheckCuda(cudaStreamSynchronize(rank.stream()));
      const emulator::State before = runtime_;
      ASSERT_OK(client.Push(order, buffer));
      const StepStats stats = client.Wait().value();
      CheckCuda(cudaStreamSynchronize(rank.stream()));
      EXPECT_EQ(runtime_.device_synchronisations, before.device_synchronisations);
      // The first two send the tables of the pieces, which then stay.
      if (step++ < 2) continue;
      EXPECT_EQ(runtime_.allocations, before.allocations);
      const double ratio = static_cast<double>(runtime_.copied_bytes - before.copied_bytes) /
                           static_cast<double>(stats.sent_bytes + stats.received_bytes);
      std::cout << "copied " << ratio << " times the wire bytes, in "
                << runtime_.launches - before.launches << " launches\n";
      EXPECT_THAT(ratio, testing::AllOf(testing::Gt(0.9), testing::Le(1.2))) << "step " << step;
    }
  }
}

TEST_F(Emulated, LaunchesOfThePerTensorMethodsDoNotGrowWithTheTensors) {
  constexpr uint64_t kSize = 400'000;
  const auto launches = [&](const char* method, uint64_t count) {
    Cluster cluster(1, 1);
    cluster.options.method = method;
    std::vector<Tensor> tensors;
    while (tensors.size() < count)
      tensors.push_back({std::to_string(tensors.size()), kSize / count});
    Client client = cluster.Connect(0, tensors);
    DeviceRank gradient(kSize, 0);
    DeviceRank weights(kSize, 0);
    const uint64_t before = runtime_.launches;
    EXPECT_OK(client.AllReduceWithWeights(gradient.Write(Noise(kSize, 1)),
                                          weights.Write(Noise(kSize, 2))));
    gradient.Read();
    weights.Read();
    return runtime_.launches - before;
  };
  for (const char* method : {"deft", "importance"}) {
    EXPECT_EQ(launches(method, 400), launches(method, 4)) << method;
  }
}

TEST_F(Emulated, NoMethodAllocatesAfterItsFirstStep) {
  constexpr uint64_t kSize = 30'000;
  for (const Variant& variant : AllVariants()) {
    SCOPED_TRACE(testing::PrintToString(variant));
    Cluster cluster(1, 1);
    variant.Configure(cluster.options);
    Client client = cluster.Connect(0, {{"v", kSize}});
    DeviceRank gradient(kSize, 0);
    DeviceRank weights(kSize, 0);
    // The jumps make the threshold miss by far, in both directions.
    for (uint64_t step = 0; const float scale : {1.0F, 1.0F, 1e6F, 1e-6F, 1e12F}) {
      ASSERT_OK(client.AllReduceWithWeights(gradient.Write(Noise(kSize, ++step, scale)),
                                            weights.Write(Noise(kSize, 0))));
      gradient.Read();
      weights.Read();
      runtime_.memory_limit_bytes = 0;
    }
    ASSERT_OK(client.SaveState());
    runtime_.memory_limit_bytes = UINT64_MAX;
  }
}

TEST_F(Emulated, ScratchMemoryIsInProportionToTheSelection) {
  constexpr uint64_t kSize = 1'000'000'000;
  for (const uint64_t selected : {kSize / 1000, kSize / 200}) {
    const auto backend =
        MakeCudaBackend({.num_grains = kSize, .selected = selected, .pieces = 1000}).value();
    // Half of it is on the device, and half is pinned.
    const uint64_t scratch = (runtime_.live_bytes - kSize * sizeof(float)) / 2;
    constexpr uint64_t kTables = kSize * sizeof(float) * 15 / 10'000;
    EXPECT_GE(scratch, 24 * selected);
    EXPECT_LT(scratch, 24 * selected + kTables);
  }
}

TEST_F(Emulated, PhasesCountTheDevicesTime) {
  const Cluster cluster(1, 1);
  Client client = cluster.Connect(0, {{"v", 2}});
  DeviceRank rank(2, 0);
  constexpr float kHour = 3'600'000;
  runtime_.launch_milliseconds = kHour;
  ASSERT_OK(client.Push("v", rank.Write(std::vector<float>{1, 2})));
  const StepStats first = client.Wait().value();
  rank.Read();
  const uint64_t launches = runtime_.launches;
  runtime_.launch_milliseconds = 0;
  const StepStats second = client.AllReduce(rank.Write(std::vector<float>{1, 2})).value();
  EXPECT_GE(first.select_time, absl::Hours(1));
  // A commit outlasts its step, and can count in the next.
  EXPECT_EQ(absl::ToInt64Hours(first.busy_time + second.busy_time), static_cast<int64_t>(launches));
}

TEST_F(Emulated, ErrorLeftByOtherCodeDoesNoHarmAndNoneIsLeftBehind) {
  const Cluster cluster(1, 1);
  Client client = cluster.Connect(0, {{"v", 2}});
  DeviceRank rank(2, 0);
  for (const bool planted : {true, false, true}) {
    if (planted) {
      ASSERT_EQ(cudaSetDevice(99), cudaErrorInvalidDevice);
    }
    ASSERT_OK(client.AllReduce(rank.Write(std::vector<float>{0, 2})));
    EXPECT_THAT(rank.Read(), testing::ElementsAre(0, 2));
    if (!planted) {
      EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
    }
  }
}

class Stalled : public Emulated {
 protected:
  // Of a step on a stalled device. Closing the client must not block either.
  absl::Status Step() {
    Client client = cluster_.Connect(0, {{"v", 2}});
    const Buffer buffer = rank_.Write(std::vector<float>{1, 2});
    runtime_.stalled = true;
    return client.AllReduce(buffer).status();
  }

  // The client has left behind what the device might still use.
  ~Stalled() override {
    runtime_.stalled = false;
    runtime_.live_bytes = own_bytes_;
    runtime_.live_events = 0;
  }

  Cluster cluster_{1, 1};
  DeviceRank rank_{2, 0};
  const uint64_t own_bytes_ = runtime_.live_bytes;
};

TEST_F(Stalled, WaitTimesOut) {
  cluster_.options.timeout = absl::Milliseconds(300);
  const absl::Status status = Step();
  EXPECT_TRUE(FailsWith(status, {"timed out after 300ms waiting for the CUDA device"}));
  EXPECT_TRUE(absl::IsDeadlineExceeded(status));
}

TEST_F(Stalled, WaitIsInterrupted) {
  cluster_.options.timeout = absl::Hours(1);
  cluster_.options.interrupted = [this] { return runtime_.stalled; };
  EXPECT_TRUE(absl::IsCancelled(Step()));
}

TEST_F(Stalled, WaitForTheBackgroundIsInterrupted) {
  cluster_.options.timeout = absl::Hours(1);
  cluster_.options.interrupted = [this] { return runtime_.stalled; };
  Client client = cluster_.Connect(0, {{"v", 2}});
  const Buffer buffer = rank_.Write(std::vector<float>{1, 2});
  ASSERT_OK(client.AllReduce(buffer));  // The first step waits for its memory.
  runtime_.stalled = true;
  ASSERT_OK(client.Start(buffer));
  EXPECT_TRUE(absl::IsCancelled(client.Wait().status()));
}

TEST_F(Emulated, CancelledStepsDoNotPileUp) {
  const Cluster cluster(1, 1);
  Client client = cluster.Connect(0, {{"v", 2}});
  DeviceRank rank(2, 0);
  uint64_t events = 0;
  for (int attempt = 0; attempt < 500; ++attempt) {
    ASSERT_OK(client.Push("v", rank.Write(std::vector<float>{9, 1})));
    client.CancelStep();
    rank.Read();
    if (attempt == 0) events = runtime_.live_events;
  }
  EXPECT_EQ(runtime_.live_events, events);
  ASSERT_OK(client.AllReduce(rank.Write(std::vector<float>{1, 2})));
  EXPECT_THAT(rank.Read(), testing::ElementsAre(0, 2));
}

TEST_F(Emulated, NoRoomForTheResidualLeavesTheClientAsItWas) {
  const Cluster cluster(1, 1);
  Client client = cluster.Connect(0, {{"v", 1000}});
  DeviceRank rank(1000, 0);
  const Buffer buffer = rank.Write(Noise(1000, 1));
  runtime_.memory_limit_bytes = runtime_.live_bytes + 3999;
  const absl::Status status = client.AllReduce(buffer).status();
  EXPECT_TRUE(FailsWith(status, {"allocating 4000 bytes of device memory", "out of memory"}));
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  runtime_.memory_limit_bytes = UINT64_MAX;
  EXPECT_OK(client.AllReduce(buffer));
}

TEST_F(Emulated, BufferOnAnotherDeviceIsRefused) {
  const Cluster cluster(1, 1);
  DeviceRank rank(1, 1);
  Buffer buffer = rank.Write(std::vector<float>{1});
  buffer.cuda_device = 0;
  EXPECT_TRUE(FailsWith(cluster.Connect(0, {{"v", 1}}).AllReduce(buffer), {"is on device 1"}));
}

TEST_F(Emulated, FailedLaunchEndsTheClientAndTellsTheOtherRanks) {
  const Cluster cluster(1, 2);
  std::vector<Client> clients = cluster.ConnectAll({{"v", 10}});
  Vectors gradients = NoiseForRanks(2, 10, 1);
  for (const auto& outcome : StepAll(clients, gradients)) ASSERT_OK(outcome);
  DeviceRank rank(10, 0);
  runtime_.launch_error = cudaErrorLaunchFailure;
  const std::string cause = "CUDA failed while launching the scan";
  EXPECT_TRUE(FailsWith(clients[0].AllReduce(rank.Write(gradients[0])), {"step 1", cause}));
  EXPECT_TRUE(FailsWith(clients[1].AllReduce(Buffer::Of(gradients[1])), {"rank 0", cause}));
}

TEST_F(Emulated, ReplicaTakesAtMostEightBytesAValueAndNoneOfTheDeviceWithOffload) {
  constexpr uint64_t kSize = 50'000;
  const Cluster cluster(1, 1);
  DeviceRank rank(kSize, 0);
  const Buffer weights = rank.Write(Noise(kSize, 0));
  const auto device_bytes = [&](int delay, std::optional<double> momentum, bool offload) {
    ReplicaOptions options = ReplicaOptionsFor(cluster);
    options.grain = 1;
    options.delay = delay;
    if (momentum) options.outer_momentum = *momentum;
    options.offload = offload;
    const Replica replica = JoinAs(0, options, weights);
    return runtime_.live_bytes - runtime_.pinned_bytes;
  };
  const uint64_t scratch = device_bytes(0, 0, true);
  EXPECT_EQ(device_bytes(2, 0.9, true), scratch);
  EXPECT_EQ(device_bytes(0, 0, false), scratch + 6 * kSize);
  EXPECT_EQ(device_bytes(2, 0, false), scratch + 6 * kSize);
  EXPECT_EQ(device_bytes(2, {}, true), scratch);
  EXPECT_EQ(device_bytes(2, {}, false), scratch + 8 * kSize);
  EXPECT_EQ(device_bytes(2, 0.9, false), scratch + 8 * kSize);
}

}  // namespace
}  // namespace thresher::test
