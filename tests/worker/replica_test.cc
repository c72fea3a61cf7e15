// Replicas through real shards. tests/python/test_replica.py has the arithmetic.
#include "thresher/replica.h"

#include <fstream>
#include <numeric>

#include "tests/support/matchers.h"
#include "tests/support/replicas.h"

namespace thresher::test {
namespace {

constexpr uint64_t kSize = 5003;

class Replicas : public testing::Test {
 protected:
  Replicas() { options_.outer_momentum = 0.5; }

  Replica Join(int rank, std::vector<float>& weights) const {
    return JoinAs(rank, options_, Buffer::Of(weights));
  }

  static void Train(Replica& replica, std::vector<float>& weights, uint64_t until) {
    while (replica.step() < until) {
      AddChange(replica, weights);
      ASSERT_OK(replica.AfterStep());
    }
  }

  Cluster cluster_{2, 2};
  ReplicaOptions options_ = ReplicaOptionsFor(cluster_);
};

TEST_F(Replicas, FileSavedWithAnExchangeUnderWayResumesBitForBit) {
  const TemporaryDirectory directory;
  const auto run = [&](bool resumed) {
    options_.job = resumed ? "resumed" : "unbroken";
    return OnRanks(2, [&](int rank) {
      const std::string path = directory.path() / std::to_string(rank);
      std::vector<float> weights = Noise(kSize, resumed ? 7 : 0);
      Replica replica = Join(rank, weights);
      if (resumed) {
        EXPECT_OK(replica.LoadState(ReplicaState::ReadFile(path).value()));
      } else {
        Train(replica, weights, 9);
        const ReplicaState state = replica.SaveState().value();
        EXPECT_EQ(state.due, 10U);
        EXPECT_OK(state.WriteFile(path));
        EXPECT_EQ(ReplicaState::ReadFile(path).value(), state);
      }
      Train(replica, weights, 19);
      EXPECT_OK(replica.Finish());
      return Bits(weights);
    });
  };
  const auto unbroken = run(false);
  EXPECT_EQ(unbroken[0], unbroken[1]);
  EXPECT_EQ(run(true), unbroken);
}

TEST_F(Replicas, ShardsThatRestartChangeNoBit) {
  const auto run = [&](bool restarts) {
    options_.job = restarts ? "restarts" : "calm";
    return OnRanks(2, [&](int rank) {
      std::vector<float> weights = Noise(kSize, static_cast<uint64_t>(rank));
      Replica replica = Join(rank, weights);
      for (const uint64_t step : {0U, 4U, 11U}) {
        Train(replica, weights, step);
        if (!restarts || rank != 0) continue;
        Server& shard = cluster_.shards[step % 2];
        const std::string address = shard.address();
        shard = StartShard();
        shard = StartShard(address);
      }
      EXPECT_OK(replica.Finish());
      return Bits(weights);
    });
  };
  const auto calm = run(false);
  EXPECT_EQ(run(true), calm);
}

// The calls between steps meet the thread that answers the rounds, which ThreadSanitizer checks.
TEST_F(Replicas, AtTheirOwnPaceTheyEndAlikeAfterAPause) {
  options_.pace = Pace::kOwn;
  options_.delay = std::nullopt;
  for (const bool elastic : {false, true}) {
    options_.elastic = elastic;
    options_.job = elastic ? "elastic" : "fixed";
    const auto ends = OnRanks(2, [&](int rank) {
      std::vector<float> weights = Noise(kSize, 0);
      Replica replica = Join(rank, weights);
      for (int taken = 0; replica.step() < 150; ++taken) {
        absl::SleepFor(absl::Milliseconds(rank == 1 && taken == 5 ? 200 : 1 + 3 * rank));
        std::array<float, 1> rates = {1};
        replica.LimitRates(rates);
        EXPECT_OK(replica.SetSamples(1 + rank));
        EXPECT_OK(replica.DrawRows(4, 16));
        if (taken % 10 == 9) {
          EXPECT_OK(replica.SaveState());
        }
        AddChange(replica, weights);
        EXPECT_OK(replica.AfterStep());
      }
      EXPECT_OK(replica.Finish());
      return Bits(weights);
    });
    EXPECT_EQ(ends[0], ends[1]);
    EXPECT_NE(ends[0], Bits(Noise(kSize, 0)));
  }
}

TEST_F(Replicas, BroadcastAndAverageServeTheRestOfAModelOnlyAtRest) {
  OnRanks(2, [&](int rank) {
    std::vector<float> weights(kSize);
    Replica replica = Join(rank, weights);
    std::vector<uint8_t> bytes(3, static_cast<uint8_t>(5 + rank));
    EXPECT_OK(replica.Broadcast(std::as_writable_bytes(std::span(bytes))));
    EXPECT_THAT(bytes, testing::Each(5));
    Train(replica, weights, 1);
    // More than one round takes.
    std::vector<float> values(1'200'001);
    std::iota(values.begin(), values.end(), static_cast<float>(2 * rank));
    EXPECT_TRUE(
        FailsWith(replica.Average(values), {"before the first step, within a sync, or after"}));
    EXPECT_TRUE(FailsWith(replica.Restart(), {"before its first step"}));
    EXPECT_OK(replica.Finish());
    EXPECT_OK(replica.Average(values));
    std::vector<float> means(values.size());
    std::iota(means.begin(), means.end(), 1.0F);
    EXPECT_EQ(values, means);
    const absl::Status uneven = replica.Average(std::span(values).first(rank == 0 ? 2 : 4));
    EXPECT_TRUE(FailsWith(uneven, {"averaging 4 bytes of type 0 while rank 1 is averaging 8"}));
    return 0;
  });
}

TEST_F(Replicas, SyncAndFinishGiveTheExactMeanOfTheOwnWeights) {
  const auto seen = OnRanks(2, [&](int rank) {
    std::vector<float> weights(kSize);
    Replica replica = Join(rank, weights);
    std::vector<std::vector<float>> stages;
    for (const uint64_t until : {9U, 18U}) {  // An exchange is under way at the first.
      Train(replica, weights, until);
      stages.push_back(weights);
      EXPECT_OK(until == 9 ? replica.Sync() : replica.Finish());
      stages.push_back(weights);
    }
    return stages;
  });
  for (const size_t stage : {0U, 2U}) {
    std::vector<float> mean(kSize);
    std::ranges::transform(seen[0][stage], seen[1][stage], mean.begin(),
                           [](double a, double b) { return static_cast<float>((a + b) / 2); });
    EXPECT_NE(seen[0][stage], seen[1][stage]);
    EXPECT_EQ(seen[0][stage + 1], mean);
    EXPECT_EQ(seen[1][stage + 1], mean);
  }
}

TEST_F(Replicas, RankThatStartsAfreshBesideOneThatTrainsIsNamed) {
  OnRanks(2, [&](int rank) {
    std::vector<float> weights(kSize);
    Replica replica = Join(rank, weights);
    const absl::Status status = rank == 1 ? replica.Restart() : replica.Finish();
    EXPECT_TRUE(FailsWith(status, {"rank 1 is starting, resuming or ending"}));
    EXPECT_EQ(CauseOf(status), (Fault{Cause::kMismatch, 1}));
    return 0;
  });
}

TEST_F(Replicas, CallsAtTheWrongTimeAreRefusedAndChangeNothing) {
  options_.world_size = 1;
  std::vector<float> weights = Noise(kSize, 0);
  Replica replica = Join(0, weights);
  Train(replica, weights, 5);
  const ReplicaState before = replica.SaveState().value();
  const Buffer buffer = Buffer::Of(weights);
  EXPECT_TRUE(FailsWith(replica.BeforeStep({&buffer, 1}), {"sends updates"}));
  EXPECT_TRUE(FailsWith(replica.Rebind({&buffer, 1}), {"one for each of the 2 tensors"}));
  EXPECT_TRUE(FailsWith(replica.ShowOwnWeights(), {"not being shown"}));
  ASSERT_OK(replica.ShowSharedWeights());
  EXPECT_EQ(weights, Noise(kSize, 0));
  EXPECT_TRUE(FailsWith(replica.AfterStep(), {"are being shown"}));
  EXPECT_TRUE(FailsWith(replica.Finish(), {"are being shown"}));
  EXPECT_EQ(replica.SaveState().value(), before);
  ASSERT_OK(replica.ShowOwnWeights());
  replica.Close();
  EXPECT_TRUE(FailsWith(replica.AfterStep(), {"closed"}));
  EXPECT_EQ(replica.SaveState().value(), before);
}

TEST(ReplicaFile, SamplesOpenWholeAndDamageIsNamed) {
  ReplicaState expected = {Send::kUpdates, 5, 6, {}, {}};
  expected.exchange = {.rank = 1,
                       .world_size = 2,
                       .method = "trim",
                       .step = 1,
                       .threshold = 0.5,
                       .partition_begin = 1,
                       .partition_end = 2,
                       .residuals = {}};
  expected.tensors = {{"w", {1, 2}, {3, 4}, {5, 6}, {7, 8}, {9, 10}}, {"empty"}};
  const std::string sample = DataPath("replica_v1.bin");
  EXPECT_EQ(ReplicaState::ReadFile(sample).value(), expected);
  EXPECT_TRUE(FailsWith(ClientState::ReadFile(sample), {"not a thresher state file"}));

  const TemporaryDirectory directory;
  const std::string path = directory.path() / "state";
  expected.job = "demo";
  expected.job_id = 0xfedcba9876543210;
  EXPECT_EQ(ReplicaState::ReadFile(DataPath("replica_job_v1.bin")).value(), expected);
  expected.tensors[0].advance = {11, 12};
  expected.advance_rate = 1.5;
  expected.selection = "coded";
  EXPECT_EQ(ReplicaState::ReadFile(DataPath("replica_v2.bin")).value(), expected);
  ASSERT_OK(expected.WriteFile(path));
  EXPECT_EQ(ReplicaState::ReadFile(path).value(), expected);

  const std::string bytes = ReadAll(sample);
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string flipped = bytes;
    flipped[i] ^= 4;
    for (const std::string& damaged : {flipped, bytes.substr(0, i)}) {
      std::ofstream(path, std::ios::binary) << damaged;
      ASSERT_EQ(FaultOf(ReplicaState::ReadFile(path)).cause, Cause::kBadState) << i;
    }
  }
  expected.tensors[0].base.pop_back();
  EXPECT_TRUE(FailsWith(expected.WriteFile(path), {"has 2 values, but 1 in base"}));
}

}  // namespace
}  // namespace thresher::test
