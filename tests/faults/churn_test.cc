#include "tests/support/churn.h"

#include "tests/support/matchers.h"
#include "tests/support/replica_churn.h"

namespace thresher::test {
namespace {

// `simulate SEED 1 elastic` shows what happens in one.
TEST(Churn, KeepsEveryInvariant) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    EXPECT_EQ(RunChurn(seed), absl::OkStatus()) << "seed " << seed;
  }
}

// `simulate SEED 1 replicas` shows what happens in one.
TEST(Churn, WholeReplicasKeepEveryInvariant) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    EXPECT_EQ(RunReplicaChurn(seed), absl::OkStatus()) << "seed " << seed;
  }
}

// `simulate SEED 1 paces` shows what happens in one.
TEST(Churn, ReplicasAtTheirOwnPaceKeepEveryInvariant) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    EXPECT_EQ(RunReplicaChurn(seed, Pace::kOwn), absl::OkStatus()) << "seed " << seed;
  }
}

// `simulate SEED 1 kept` shows what happens in one.
TEST(Churn, KeptJobsKeepEveryInvariant) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    EXPECT_EQ(RunKeptChurn(seed), absl::OkStatus()) << "seed " << seed;
  }
}

TEST(Churn, SitesThatAreEachAheadInOneSliceAgreeOnOneState) {
  EXPECT_EQ(RunReplicaChurn(42861), absl::OkStatus());
}

TEST(Churn, WorkerFetchesNothingFromARivalJobAtARestartedShard) {
  EXPECT_EQ(RunReplicaChurn(29680), absl::OkStatus());
}

TEST(Churn, NewcomersDoNotPutOffTheDropOfAStuckWorker) {
  EXPECT_EQ(RunReplicaChurn(52043), absl::OkStatus());
}

TEST(Churn, RestartedShardWaitsForAllMembersBeforeItEndsTheJob) {
  EXPECT_EQ(RunReplicaChurn(58646), absl::OkStatus());
  EXPECT_EQ(RunReplicaChurn(59487), absl::OkStatus());
}

TEST(Churn, JobThatIsEndingStillYieldsToTheMembersFromBeforeARestart) {
  EXPECT_EQ(RunReplicaChurn(102878), absl::OkStatus());
}

TEST(Churn, TwoSidesThatHaveBothMergedEndWithTheSameWeights) {
  EXPECT_EQ(RunReplicaChurn(186834), absl::OkStatus());
}

TEST(Churn, FounderThatLacksTheFirstRoundKeepsTheJobsId) {
  EXPECT_EQ(RunReplicaChurn(240560), absl::OkStatus());
}

TEST(Churn, MemberThatHasFetchedASyncCanCarryTheJobThroughARestart) {
  EXPECT_EQ(RunReplicaChurn(246660), absl::OkStatus());
}

TEST(Churn, RoundsOfASyncDoNotOutweighTheOthersTraining) {
  EXPECT_EQ(RunReplicaChurn(483739), absl::OkStatus());
}

TEST(Churn, StrangerDoesNotInheritTheIdOfFoundersThatHaveVanished) {
  EXPECT_EQ(RunReplicaChurn(567795), absl::OkStatus());
}

TEST(Churn, SiteThatHasMissedASyncInOneSliceDoesNotHoldItUpInAnother) {
  EXPECT_EQ(RunReplicaChurn(676340), absl::OkStatus());
}

TEST(Churn, WorkerThatSleptThroughAStepWithTheSameWeightsHasMissedTheEnd) {
  EXPECT_EQ(RunReplicaChurn(918998), absl::OkStatus());
}

TEST(Churn, WorkerInASyncDropsAStuckMajority) {
  EXPECT_EQ(RunReplicaChurn(885651), absl::OkStatus());
}

TEST(Churn, AnEditDoesNotHideABrokenWorker) { EXPECT_EQ(RunReplicaChurn(16415), absl::OkStatus()); }

TEST(Churn, MemberReportsAtARestartedShardBeforeANewcomerCanFoundTheJob) {
  EXPECT_EQ(RunChurn(88429), absl::OkStatus());
  EXPECT_EQ(RunChurn(122062), absl::OkStatus());
}

TEST(Churn, NewcomerKeepsAGradientThatNoRosterHasSeen) {
  EXPECT_EQ(RunChurn(330827), absl::OkStatus());
}

TEST(Churn, RosterThatFormsTwiceIsTakenOnce) { EXPECT_EQ(RunChurn(335893), absl::OkStatus()); }

}  // namespace
}  // namespace thresher::test
