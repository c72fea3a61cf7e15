// What only the emulated runtime can count or cause.
#include <numeric>

#include "kernels/cuda/passes.h"
#include "tests/cuda/device_rank.h"
#include "tests/cuda/emulated_runtime.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"

namespace thresher::test {

std::vector<Subject> Subjects() { return {CudaSubject("HostBuild")}; }

namespace {

class Emulated : public testing::Test {
 protected:
  ~Emulated() override {
    EXPECT_EQ(runtime_.live_bytes, 0U);
    runtime_ = {};
  }

  RuntimeState& runtime_ = EmulatedRuntime();
};

TEST_F(Emulated, HostCannotTouchDeviceMemory) {
  DeviceMemory memory(std::vector<uint8_t>{1});
  EXPECT_DEATH(*static_cast<volatile uint8_t*>(memory.data()) = 2, "");
}

TEST_F(Emulated, SteadyStepAllocatesNothingAndCopiesAndLaunchesLittle) {
  constexpr uint64_t kSize = 1'000'000;
  const Cluster cluster(2, 1);
  std::vector<Tensor> tensors;
  while (tensors.size() < 1000) tensors.push_back({std::to_string(tensors.size()), kSize / 1000});
  std::vector<size_t> order(tensors.size());
  std::iota(order.rbegin(), order.rend(), size_t{0});
  Client client = cluster.Connect(0, tensors);
  DeviceRank rank(kSize, 0);
  RuntimeState before;
  StepStats stats;
  // The scan, the sort and the absorb, and for each shard a gather and a settle.
  constexpr uint64_t kLaunches = 3 + 2 * 2;
  // The clock decides which steps also measure the residual's norm.
  const auto took_norm = [&] { return runtime_.launches - before.launches == kLaunches + 1; };
  for (uint64_t step = 0; step < 12 || (step == 12 && took_norm()); ++step) {
    rank.Read();
    const Buffer buffer = rank.Write(Noise(kSize, step));
    before = runtime_;
    ASSERT_OK(client.Push(order, buffer));
    stats = client.Wait().value();
    EXPECT_EQ(runtime_.device_synchronisations, 0U);
    EXPECT_TRUE(step < 3 || runtime_.allocations == before.allocations) << "step " << step;
    // Also in a step that has to scan again, nothing like the gradient's 4 MB.
    EXPECT_LT(runtime_.copied_bytes - before.copied_bytes, 2 * kSize);
  }
  // 12 bytes for a candidate, 6 twice for a selected value, four tables of pieces, and counters.
  EXPECT_EQ(runtime_.copied_bytes - before.copied_bytes,
            12 * stats.load + 12 * stats.selected + 4 * tensors.size() * sizeof(gpu::DevicePiece) +
                sizeof(gpu::ScanCounters));
  EXPECT_EQ(runtime_.launches - before.launches, kLaunches);
}

TEST_F(Emulated, LaunchesOfThePerTensorMethodsDoNotGrowWithTheTensors) {
  constexpr uint64_t kSize = 400'000;
  for (const char* method : {"deft", "importance"}) {
    Cluster cluster(1, 1);
    cluster.options.method = method;
    std::vector<Tensor> tensors;
    while (tensors.size() < 400) tensors.push_back({std::to_string(tensors.size()), kSize / 400});
    Client client = cluster.Connect(0, tensors);
    DeviceRank gradient(kSize, 0);
    DeviceRank weights(kSize, 0);
    const uint64_t before = runtime_.launches;
    ASSERT_OK(client.AllReduceWithWeights(gradient.Write(Noise(kSize, 1)),
                                          weights.Write(Noise(kSize, 2))));
    gradient.Read();
    weights.Read();
    // A first step also measures the residual's norm.
    EXPECT_EQ(runtime_.launches - before, 10U + 1) << method;
  }
}

TEST_F(Emulated, CancelledStepsDoNotPileUp) {
  const Cluster cluster(1, 1);
  Client client = cluster.Connect(0, {{"v", 2}});
  DeviceRank rank(2, 0);
  uint64_t allocations = 0;
  for (int attempt = 0; attempt < 5000; ++attempt) {
    ASSERT_OK(client.Push("v", rank.Write(std::vector<float>{9, 1})));
    client.CancelStep();
    rank.Read();
    if (attempt == 0) allocations = runtime_.allocations;
  }
  EXPECT_EQ(runtime_.allocations, allocations);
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

}  // namespace
}  // namespace thresher::test
