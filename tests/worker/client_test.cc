// The public interface, over real sockets.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>

#include "absl/time/clock.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

using testing::ElementsAre;

TEST(Client, DenseIsAPlainMean) {
  Cluster cluster(3, 2);
  cluster.options.density = 1;
  cluster.options.wire = WireType::kFloat32;
  constexpr uint64_t kSize = 300'001;  // Several frames for each shard.
  std::vector<Client> clients = cluster.ConnectAll({{"v", kSize}});
  Vectors gradients = NoiseForRanks(2, kSize, 1);
  std::vector<float> mean(kSize);
  for (uint64_t i = 0; i < kSize; ++i) mean[i] = (gradients[0][i] + gradients[1][i]) / 2;
  const StepStats stats = StepAll(clients, gradients)[0].value();
  EXPECT_THAT(gradients, ElementsAre(mean, mean));
  EXPECT_EQ(stats.selected, kSize);
  EXPECT_NEAR(static_cast<double>(stats.sent_bytes), 4 * kSize, 0.01 * kSize);
}

TEST(Client, PushesInAnyOrderAndPackingEqualAllReduce) {
  Cluster cluster(2, 1);
  cluster.options.density = 0.1;
  cluster.options.threads = 2;
  const std::vector<Tensor> tensors = {{"a", 300'000}, {"b", 7}, {"c", 0}, {"d", 500}};
  Client flat = cluster.Connect(0, tensors);
  cluster.options.job = "other";
  Client pieces = cluster.Connect(0, tensors);
  for (uint64_t step = 0; step < 3; ++step) {
    std::vector<float> whole = Noise(300'507, step);
    std::vector<float> b(whole.begin() + 300'000, whole.begin() + 300'007);
    std::vector<float> bucket(whole.begin() + 300'007, whole.end());
    bucket.insert(bucket.end(), whole.begin(), whole.begin() + 300'000);
    ASSERT_OK(pieces.Push("b", Buffer::Of(b)));
    ASSERT_OK(pieces.Push(std::vector<size_t>{3, 0}, Buffer::Of(bucket)));
    ASSERT_OK(pieces.Push(2, Buffer{}));
    ASSERT_OK(pieces.Wait());
    ASSERT_OK(flat.AllReduce(Buffer::Of(whole)));
    std::rotate(bucket.begin(), bucket.begin() + 500, bucket.end());
    bucket.insert(bucket.begin() + 300'000, b.begin(), b.end());
    ASSERT_EQ(bucket, whole);
  }
}

TEST(Client, BadCallsAreRefusedAndChangeNothing) {
  Cluster cluster(1, 1);
  cluster.options.density = 0.25;
  Client client = cluster.Connect(0, {{"w", 3}, {"b", 1}});
  std::vector<float> w = {1, 4, 2};
  std::vector<float> b = {3};
  EXPECT_TRUE(FailsWith(client.Push("x", Buffer::Of(w)), {"no tensor named 'x'"}));
  EXPECT_TRUE(FailsWith(client.Push(2, Buffer::Of(w)), {"tensor is 2", "0 to 1"}));
  EXPECT_TRUE(FailsWith(client.Push("b", Buffer::Of(w)), {"'b' has 3 values; expected 1"}));
  EXPECT_TRUE(FailsWith(client.AllReduce(Buffer::Of(w)), {"has 3 values; expected 4"}));
  EXPECT_TRUE(FailsWith(client.Push("b", {nullptr, 1}), {"'b' is null"}));
  EXPECT_TRUE(FailsWith(client.SetLossScale(NAN), {"loss scale is nan"}));
  ASSERT_OK(client.Push("w", Buffer::Of(w)));
  EXPECT_TRUE(FailsWith(client.Push("w", Buffer::Of(w)), {"'w' has already been pushed"}));
  EXPECT_TRUE(FailsWith(client.Push("b", {&w[2], 1}), {"'b' overlaps that of 'w'"}));
  EXPECT_TRUE(FailsWith(client.Wait(), {"1 of 2 tensors", "'b'"}));
  EXPECT_TRUE(FailsWith(client.SaveState(), {"a step is open"}));
  ASSERT_OK(client.Push("b", Buffer::Of(b)));
  ASSERT_OK(client.Wait());
  EXPECT_THAT(w, ElementsAre(0, 4, 0));
  EXPECT_THAT(client.Residual("w").value(), ElementsAre(1, 0, 2));
  EXPECT_THAT(client.Residual("b").value(), ElementsAre(3));
}

TEST(Client, CancelledStepLeavesNoTrace) {
  Cluster cluster(1, 1);
  Client client = cluster.Connect(0, {{"v", 2}});
  std::vector<float> gradient = {NAN, 9};
  ASSERT_OK(client.Push("v", Buffer::Of(gradient)));
  client.CancelStep();
  gradient = {2, 1};
  ASSERT_OK(client.AllReduce(Buffer::Of(gradient)));
  EXPECT_THAT(gradient, ElementsAre(2, 0));
}

TEST(Client, UnusedTensorKeepsItsResidual) {
  Cluster cluster(1, 1);
  cluster.options.density = 0.25;
  Client client = cluster.Connect(0, {{"a", 2}, {"b", 2}});
  std::vector<float> gradient = {9, 8, 1, 2};
  ASSERT_OK(client.AllReduce(Buffer::Of(gradient)));
  ASSERT_OK(client.MarkUnused(0));
  gradient = {0, 0, 0, 0};
  ASSERT_OK(client.AllReduce(Buffer::Of(gradient)));
  EXPECT_THAT(gradient, ElementsAre(0, 0, 0, 2));
  gradient = {0, 0, 0, 0};
  ASSERT_OK(client.AllReduce(Buffer::Of(gradient)));
  EXPECT_THAT(gradient, ElementsAre(0, 8, 0, 0));
}

TEST(Client, GivenNormReplacesTheClientsOwnForOneStep) {
  Cluster cluster(1, 1);
  cluster.options.density = 1;
  cluster.options.max_grad_norm = 5;
  Client client = cluster.Connect(0, {{"v", 2}});
  EXPECT_TRUE(FailsWith(client.SetGradientNorm(-1), {"norm is -1"}));
  ASSERT_OK(client.SetLossScale(2));
  ASSERT_OK(client.SetGradientNorm(80));
  std::vector<float> gradient = {24, 32};
  EXPECT_EQ(client.AllReduce(Buffer::Of(gradient)).value().gradient_norm, 40);
  EXPECT_THAT(gradient, ElementsAre(3, 4));
  gradient = {24, 32};
  EXPECT_EQ(client.AllReduce(Buffer::Of(gradient)).value().gradient_norm, 20);
  EXPECT_THAT(gradient, ElementsAre(6, 8));
}

// Ranks 0 and 1 of slice 0, and then those of slice 1.
std::vector<Client> ConnectTwoSlices(Cluster& cluster) {
  cluster.options.num_slices = 2;
  std::vector<Client> clients;
  for (const int slice : {0, 1}) {
    cluster.options.slice = slice;
    for (Client& client : cluster.ConnectAll({{"v", 1}})) clients.push_back(std::move(client));
  }
  return clients;
}

TEST(Client, SlicesAverageApartAndSkipTogether) {
  Cluster cluster(2, 2);
  std::vector<Client> clients = ConnectTwoSlices(cluster);
  for (const double norm : {double{INFINITY}, double{NAN}, 1.0}) {
    for (size_t i = 0; i < 4; ++i) ASSERT_OK(clients[i].SetGradientNorm(i % 2 == 0 ? 1 : norm));
    Vectors gradients = {{1}, {3}, {10}, {30}};
    for (const auto& outcome : StepAll(clients, gradients)) {
      ASSERT_EQ(outcome.value().skipped, norm != 1);
    }
    EXPECT_EQ(gradients == (Vectors{{2}, {2}, {20}, {20}}), norm == 1);
  }
}

TEST(Client, SliceNeedsTheNormInEveryStep) {
  Cluster cluster(1, 1);
  Client client = std::move(ConnectTwoSlices(cluster)[1]);
  std::vector<float> gradient = {3};
  for (uint64_t step = 0; step < 2; ++step) {
    EXPECT_TRUE(FailsWith(client.AllReduce(Buffer::Of(gradient)), {"lacks the norm of the whole"}));
    ASSERT_OK(client.SetGradientNorm(5));
    EXPECT_EQ(client.Wait().value().step, step);
    EXPECT_THAT(gradient, ElementsAre(3));
  }
}

TEST(Client, RanksThatDifferInSlicesAreRefused) {
  Cluster cluster(1, 2);
  std::vector<Client> clients;
  for (const int rank : {0, 1}) {
    cluster.options.num_slices = rank + 1;
    ASSERT_OK(clients.emplace_back(cluster.Connect(rank, {{"v", 1}})).SetGradientNorm(1));
  }
  Vectors gradients = {{1}, {1}};
  for (const auto& outcome : StepAll(clients, gradients)) {
    EXPECT_TRUE(FailsWith(outcome, {"ranks disagree on", "num_slices"}));
  }
}

TEST(Client, InterruptEndsABlockedWait) {
  Cluster cluster(1, 2);
  cluster.options.interrupted = [] { return true; };
  std::vector<float> gradient = {1};
  EXPECT_TRUE(
      absl::IsCancelled(cluster.Connect(0, {{"v", 1}}).AllReduce(Buffer::Of(gradient)).status()));
}

TEST(Client, JobsShareShardsWithoutMixing) {
  Cluster cluster(2, 2);
  cluster.options.method = "dense";
  std::vector<Client> clients;
  for (const auto& [job, run] : {std::pair("a", ""), {"b", ""}, {"b", "second"}}) {
    cluster.options.job = job;
    cluster.options.run = run;
    for (Client& client : cluster.ConnectAll({{"v", 1}})) clients.push_back(std::move(client));
  }
  Vectors gradients = {{1}, {3}, {10}, {30}, {100}, {300}};
  for (const auto& outcome : StepAll(clients, gradients)) ASSERT_OK(outcome);
  EXPECT_EQ(gradients, (Vectors{{2}, {2}, {20}, {20}, {200}, {200}}));
}

TEST(Client, BytesForOneWorkerDoNotGrowWithTheWorkers) {
  constexpr uint64_t kSize = 128'000;
  std::vector<double> bytes_per_value;
  for (const int n : {2, 8, 64}) {
    const Cluster cluster(2, n);
    std::vector<Client> clients = cluster.ConnectAll({{"v", kSize}});
    StepStats last;
    for (uint64_t step = 0; step < 3; ++step) {
      // Each rank's large values are at positions of its own.
      Vectors gradients(clients.size(), std::vector<float>(kSize));
      for (uint64_t i = 0; const float value : Noise(kSize, step)) {
        gradients[i % gradients.size()][i] = value;
        ++i;
      }
      last = StepAll(clients, gradients)[0].value();
    }
    ASSERT_EQ(last.selected, kSize / 100);
    EXPECT_LT(last.received_bytes, 3.5 * kSize / 100) << n;
    bytes_per_value.push_back(static_cast<double>(last.sent_bytes) / (0.01 * kSize));
  }
  EXPECT_LE(bytes_per_value[1], bytes_per_value[0]);
  EXPECT_LE(bytes_per_value[2], bytes_per_value[0]);
  EXPECT_LT(bytes_per_value[2], 3.5);
}

// Counts wake-ups, not time: a polling loop would sleep and wake thousands of times.
TEST(Client, IdleThreadsSleep) {
  Cluster cluster(2, 1);
  cluster.options.threads = 4;
  Client client = cluster.Connect(0, {{"v", 1'000'000}});
  std::vector<float> gradient = Noise(1'000'000, 1);
  ASSERT_OK(client.AllReduce(Buffer::Of(gradient)));
  rusage before{};
  rusage after{};
  getrusage(RUSAGE_SELF, &before);
  absl::SleepFor(absl::Seconds(1));
  getrusage(RUSAGE_SELF, &after);
  EXPECT_LT(after.ru_nvcsw - before.ru_nvcsw, 100);
  // A thread that spins never sleeps at all, and shows only in the processor time.
  EXPECT_LT(absl::DurationFromTimeval(after.ru_utime) - absl::DurationFromTimeval(before.ru_utime),
            absl::Milliseconds(250));
}

TEST(Client, ForkedChildGetsAnErrorAndLeavesTheParentAlone) {
  std::optional<Cluster> cluster(std::in_place, 1, 1);
  std::optional<Client> client = cluster->Connect(0, {{"v", 1}});
  std::vector<float> gradient = {1};
  ASSERT_OK(client->AllReduce(Buffer::Of(gradient)));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = FailsWith(client->AllReduce(Buffer::Of(gradient)), {"forked child"});
    client.reset();
    cluster.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_OK(client->AllReduce(Buffer::Of(gradient)));
}

}  // namespace
}  // namespace thresher::test
