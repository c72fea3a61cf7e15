// Sites of several ranks, each of which is a thread here.
#include <future>

#include "absl/time/clock.h"
#include "tests/support/sites.h"

namespace thresher::test {
namespace {

// The last weights of a job with sites of those sizes.
std::vector<uint32_t> RunJob(ReplicaOptions options, const std::vector<int>& sizes, uint64_t seed) {
  options.job = absl::StrCat("job", sizes[0], "-", seed);
  const auto ends = OnRanks(static_cast<int>(sizes.size()), [&](int site) {
    ReplicaOptions own = options;
    own.rank = site;
    const auto train = [](const ReplicaOptions& mine, Parts& parts) {
      absl::StatusOr<Replica> replica = Replica::Create(mine, parts.Describe(parts.values));
      ASSERT_OK(replica);
      parts.Train(*replica, mine.send, 14);
      ASSERT_OK(replica->Finish());
    };
    return Bits(OnSite(own, sizes[static_cast<size_t>(site)], seed, train));
  });
  EXPECT_THAT(ends, testing::Each(ends[0]));
  return ends[0];
}

struct Format {
  const char* name;
  void (*set)(ReplicaOptions&);
};

void SendGradients(ReplicaOptions& options) {
  options.send = Send::kGradients;
  options.every = 1;
  options.delay = 0;
  options.trend = 0;
}

constexpr std::array<Format, 8> kFormats = {{
    {"Int4", [](ReplicaOptions&) {}},
    {"OneTrip", [](ReplicaOptions& o) { o.delay = 4, o.wire = WireType::kInt2, o.grain = 16; }},
    {"Dense", [](ReplicaOptions& o) { o.density = 1, o.wire = WireType::kInt8; }},
    {"Bf16", [](ReplicaOptions& o) { o.grain = 1, o.wire = WireType::kBFloat16; }},
    {"TopK",
     [](ReplicaOptions& o) { o.method = "topk", o.grain = 1, o.wire = WireType::kFloat32; }},
    {"Mesh", [](ReplicaOptions& o) { o.topology = Topology::kMesh, o.wire = WireType::kFloat32; }},
    {"Gradients", SendGradients},
    {"Refunds",
     [](ReplicaOptions& o) {
       SendGradients(o);
       o.method = "spardl", o.grain = 1, o.wire = WireType::kBFloat16;
     }},
}};

class SiteFormats : public testing::TestWithParam<Format> {};

TEST_P(SiteFormats, SitesOfAnyLayoutGiveTheBitsOfSingleProcesses) {
  const Cluster cluster(/*num_shards=*/2, /*world_size=*/3);
  ReplicaOptions options = ReplicaOptionsFor(cluster);
  options.trend = 0.5;  // The automatic step measures a sample, which depends on the layout.
  GetParam().set(options);
  const std::vector<uint32_t> expected = RunJob(options, {1, 1, 1}, 0);
  for (uint64_t seed = 0; seed < 4; ++seed) EXPECT_EQ(RunJob(options, {2, 1, 3}, seed), expected);
}

INSTANTIATE_TEST_SUITE_P(Site, SiteFormats, testing::ValuesIn(kFormats),
                         [](const auto& each) { return each.param.name; });

TEST(Site, KeepsItsOwnPaceInAnElasticJobThatItJoinsLate) {
  const Cluster cluster(/*num_shards=*/1, /*world_size=*/1);
  ReplicaOptions options;
  options.servers = cluster.options.servers;
  options.job = "elastic";
  options.elastic = true;
  std::promise<void> has_trained;
  const std::shared_future<void> trained = has_trained.get_future();
  const auto ends = OnRanks(2, [&](int site) {
    return OnSite(options, 2 + site, 1, [&](const ReplicaOptions& own, Parts& parts) {
      if (site == 1) trained.wait();
      absl::StatusOr<Replica> replica = Replica::Create(own, parts.Describe(parts.values));
      ASSERT_OK(replica);
      EXPECT_EQ(replica->pace(), Pace::kOwn);
      EXPECT_EQ(replica->step() > 0, site == 1);
      parts.Train(*replica, own.send, 20);
      if (site == 0 && own.site.rank == 0) has_trained.set_value();
      for (uint64_t step = 21; step <= 150; ++step) {
        absl::SleepFor(absl::Milliseconds(10));
        parts.Train(*replica, own.send, step);
      }
      ASSERT_OK(replica->Finish());
    });
  });
  EXPECT_EQ(Bits(ends[0]), Bits(ends[1]));
}

class LoneSite : public testing::Test {
 protected:
  template <typename Work>
  std::vector<float> Run(Work work) {
    options_.job = absl::StrCat("job", ++num_jobs_);
    return OnSite(options_, 3, 1, [&](const ReplicaOptions& own, Parts& parts) {
      absl::StatusOr<Replica> replica = Replica::Create(own, parts.Describe(parts.values));
      ASSERT_OK(replica);
      work(static_cast<size_t>(own.site.rank), *replica, parts);
    });
  }

  const Cluster cluster_{/*num_shards=*/1, /*world_size=*/1};
  ReplicaOptions options_ = ReplicaOptionsFor(cluster_);
  int num_jobs_ = 0;
};

TEST_F(LoneSite, ResumesBitForBitFromEachRanksOwnState) {
  std::array<ReplicaState, 3> states;
  const std::vector<float> expected = Run([&](size_t rank, Replica& replica, Parts& parts) {
    parts.Train(replica, Send::kUpdates, 9);
    const std::vector<float> own = parts.values;
    ASSERT_OK(replica.ShowSharedWeights());
    EXPECT_NE(parts.values, own);
    states[rank] = replica.SaveState().value();
    ASSERT_OK(replica.ShowOwnWeights());
    EXPECT_EQ(parts.values, own);
    parts.Train(replica, Send::kUpdates, 20);
  });
  const std::vector<float> resumed = Run([&](size_t rank, Replica& replica, Parts& parts) {
    EXPECT_TRUE(FailsWith(replica.LoadState(states[rank == 2 ? 1 : rank]),
                          {"it is of rank 1 in a site of 3, and this is rank 2 of 3"}));
    ReplicaState older = states[rank];
    older.step -= rank;
    EXPECT_TRUE(
        FailsWith(replica.LoadState(older), {"rank 1 of this site has one of updates at step 8"}));
    ReplicaState foreign = states[rank];
    foreign.exchange.rank = rank == 2 ? 1 : 0;
    EXPECT_TRUE(FailsWith(replica.LoadState(foreign), {"rank 2 of this site", "of worker 1"}));
    ASSERT_OK(replica.LoadState(states[rank]));
    parts.Train(replica, Send::kUpdates, 20);
  });
  EXPECT_EQ(Bits(resumed), Bits(expected));
}

TEST_F(LoneSite, RefusesUnlikeCallsAndGoesOn) {
  Run([](size_t rank, Replica& replica, Parts& parts) {
    EXPECT_TRUE(
        FailsWith(rank == 1 ? replica.Restart() : replica.AfterStep().status(),
                  {"rank 1 of this site has called Restart, and the first rank AfterStep"}));
    parts.Train(replica, Send::kUpdates, 5);
    EXPECT_OK(replica.Finish());
  });
}

TEST_F(LoneSite, FailsOnEveryRankWithTheReasonOfOneAndCanStillSave) {
  for (const size_t culprit : {0U, 2U}) {
    Run([culprit](size_t rank, Replica& replica, Parts& parts) {
      parts.Train(replica, Send::kUpdates, 5);
      const ReplicaState before = replica.SaveState().value();
      if (rank == culprit) return replica.NoteFailure("no more memory");
      const absl::Status error = replica.AfterStep().status();
      EXPECT_TRUE(FailsWith(
          error, {absl::StrCat("rank ", culprit, " of this site has failed"), "no more memory"}));
      EXPECT_EQ(CauseOf(error).cause, Cause::kRankFailed);
      EXPECT_TRUE(replica.SaveState().value() == before);
    });
  }
}

TEST_F(LoneSite, SavesStatesThatFitTogetherWhenOneRankIsInterrupted) {
  std::array<ReplicaState, 3> states;
  OnSite(options_, 3, 1, [&](ReplicaOptions own, Parts& parts) {
    bool interrupted = false;
    own.interrupted = [&] { return interrupted; };
    Replica replica = Replica::Create(own, parts.Describe(parts.values)).value();
    parts.Train(replica, Send::kUpdates, 5);
    interrupted = own.site.rank == 1;
    // The first is late, so that the other is interrupted while it waits.
    if (own.site.rank == 0) absl::SleepFor(absl::Milliseconds(100));
    while (replica.AfterStep().ok()) absl::SleepFor(absl::Milliseconds(30));
    states.at(static_cast<size_t>(own.site.rank)) = replica.SaveState().value();
  });
  Run([&](size_t rank, Replica& replica, Parts& parts) {
    ASSERT_OK(replica.LoadState(states[rank]));
    parts.Train(replica, Send::kUpdates, states[0].step + 9);
  });
}

TEST_F(LoneSite, RefusesPartsThatDoNotMakeUpTheTensors) {
  const auto refuses = [&](auto spoil, const char* message) {
    OnSite(options_, 3, 0, [&](const ReplicaOptions& own, Parts& parts) {
      std::vector<Weights> weights = parts.Describe(parts.values);
      if (own.site.rank == 1) spoil(weights[0]);
      EXPECT_TRUE(FailsWith(Replica::Create(own, weights), {message}));
    });
  };
  refuses([](Weights& w) { --w.part->runs[0].size, --w.buffer.size; }, "is held by no rank");
  refuses([](Weights& w) { --w.buffer.size; }, "and its buffer has");
  refuses([](Weights& w) { ++w.part->whole_size; }, "has another size or type at rank 1");
  refuses([](Weights& w) { w.part->runs = {{0, w.buffer.size}}; }, "held by several ranks");
}

}  // namespace
}  // namespace thresher::test
