#include "server/elastic/coordinator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace thresher {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using Status = wire::MemberStatus;
using Update = wire::RosterUpdate;

constexpr absl::Duration kSilenceLimit = absl::Seconds(8);

class CoordinatorTest : public ::testing::Test, public ShardObserver {
 protected:
  void SetUp() override { Start(/*uptime=*/absl::Hours(1)); }

  void OnMemberDropped(const JobId& /*job*/, uint32_t member, wire::Drop why) override {
    drops_.emplace_back(member, why);
  }

  // As when the job's first worker has come to the shard.
  void Start(absl::Duration uptime) {
    wire::JobSpec spec;
    spec.mutable_elasticity()->set_min_workers(1);
    spec.mutable_replication()->set_every(1);
    spec.set_heartbeat_timeout_ms(10'000);
    coordinator_.emplace(JobId(), spec, *this, memory_, uptime);
  }

  // The status of a worker that is ready, and has had that many exchanges in the job with that id.
  static Status At(uint64_t job, uint64_t step, Status::Contact contact = Status::CONTACT_CURRENT) {
    Status status;
    status.set_state(Status::STATE_READY);
    *status.mutable_position() = ToWire({step, step, Mix(job + step), job});
    status.set_training_step(2 * step);
    status.set_contact(contact);
    status.set_founded(job != 0);
    return status;
  }

  static Status StandingBy(Status status, uint64_t final_weights = 0) {
    status.set_state(Status::STATE_STANDING_BY);
    status.set_final_weights(final_weights);
    return status;
  }

  // Returns the answer.
  Update Send(uint64_t worker, Status status) {
    status.set_serial(++serial_);
    status.set_epoch(serial_);
    status.set_member(static_cast<uint32_t>(worker));
    coordinator_->TakeStatus(worker, status);
    for (const auto& [to, update] : coordinator_->TakeUpdates()) {
      if (to == worker) return update;
    }
    ADD_FAILURE() << "there is no answer";
    return {};
  }

  void Wait(absl::Duration time, const std::vector<uint32_t>& awaited = {}) {
    for (; time > absl::ZeroDuration(); time -= absl::Seconds(1)) {
      coordinator_->Age(absl::Seconds(1), 0, awaited);
    }
  }

  // Workers 7 and 8 run the job with the id 1.
  void RunJob() {
    Send(7, At(1, 5, Status::CONTACT_NONE));
    Send(8, At(1, 5, Status::CONTACT_NONE));
    Wait(absl::Seconds(1));
    ASSERT_EQ(roster().members_size(), 2);
  }

  enum class Awaits : uint8_t { kExchange, kSync, kEnd };

  // Worker 7 is about to time out, as it waits for worker 8 in their roster.
  void LosePatience(Awaits awaits, uint64_t step) {
    Status status = At(1, 5);
    status.set_state(Status::STATE_IN_ROSTER);
    status.set_serial(++serial_);
    status.set_epoch(roster().members(0).epoch());
    status.set_impatient(true);
    status.set_syncing(awaits != Awaits::kExchange);
    status.set_finishing(awaits == Awaits::kEnd);
    status.set_training_step(step);
    coordinator_->TakeStatus(7, status);
    Wait(absl::Seconds(3), /*awaited=*/{1});
  }

  wire::Roster roster() const { return coordinator_->running().value_or(wire::Roster()); }

  JobMemory memory_;
  std::optional<Coordinator> coordinator_;
  uint64_t serial_ = 0;
  std::vector<std::pair<uint32_t, wire::Drop>> drops_;
};

TEST_F(CoordinatorTest, MemberThatSitsOutIsCountedOnceWhenItLeaves) {
  RunJob();
  Send(7, StandingBy(At(1, 5)));
  Send(8, At(1, 5));
  ASSERT_EQ(roster().members_size(), 1);
  EXPECT_THAT(drops_, IsEmpty());
  coordinator_->Remove(7, wire::DROP_LEFT);
  coordinator_->Remove(7, wire::DROP_DISCONNECTED);
  EXPECT_THAT(drops_, ElementsAre(Pair(6, wire::DROP_LEFT)));
  EXPECT_EQ(coordinator_->Describe().drops(wire::DROP_LEFT), 1U);
}

TEST_F(CoordinatorTest, MemberThatSitsOutIsNoNewMemberWhenItReturns) {
  RunJob();
  Send(7, StandingBy(At(1, 5)));
  Send(8, At(1, 5));
  Send(7, At(1, 5));
  Send(8, At(1, 5));
  ASSERT_EQ(roster().members_size(), 2);
  EXPECT_EQ(coordinator_->Describe().joins(), 2U);
  coordinator_->Remove(7, wire::DROP_FAILED);
  EXPECT_THAT(drops_, ElementsAre(Pair(6, wire::DROP_FAILED)));
}

TEST_F(CoordinatorTest, FirstFounderGivesItsWeightsAgainstAnyMajority) {
  Status first = At(0, 0);
  first.mutable_position()->set_history(77);
  Status later = At(0, 0);
  later.set_precedence(1);
  Send(7, later);
  Send(8, later);
  EXPECT_EQ(Send(9, first).head().history(), 77U);
}

TEST_F(CoordinatorTest, StuckMemberIsDroppedJustBeforeAnotherTimesOut) {
  RunJob();
  Wait(absl::Hours(1), /*awaited=*/{1});
  EXPECT_THAT(drops_, IsEmpty());
  LosePatience(Awaits::kExchange, /*step=*/0);
  EXPECT_THAT(drops_, ElementsAre(Pair(7, wire::DROP_LATE)));
}

TEST_F(CoordinatorTest, MemberThatHasFinishedDropsNobodyWhoIsFurther) {
  RunJob();
  LosePatience(Awaits::kEnd, /*step=*/9);
  EXPECT_THAT(drops_, IsEmpty());
  LosePatience(Awaits::kEnd, /*step=*/10);
  EXPECT_THAT(drops_, ElementsAre(Pair(7, wire::DROP_LATE)));
}

TEST_F(CoordinatorTest, MemberThatWillTrainOnAfterItsSyncDropsAnyoneWhoIsStuck) {
  RunJob();
  LosePatience(Awaits::kSync, /*step=*/9);
  EXPECT_THAT(drops_, ElementsAre(Pair(7, wire::DROP_LATE)));
}

TEST_F(CoordinatorTest, LiveJobNeverYieldsToAnother) {
  RunJob();
  EXPECT_EQ(Send(9, StandingBy(At(2, 1000))).rejection(), Update::REJECTION_OTHER_JOB);
  EXPECT_EQ(Send(10, StandingBy(At(0, 1000))).rejection(), Update::REJECTION_AHEAD);
  const Update behind = Send(11, StandingBy(At(0, 3)));
  EXPECT_EQ(behind.rejection(), Update::REJECTION_NONE);
  EXPECT_EQ(behind.head().job(), 1U);
  EXPECT_EQ(Send(12, StandingBy(At(1, 1000))).head().step(), 1000U);
}

TEST_F(CoordinatorTest, MembersGetTheirNameBackAfterARestart) {
  Start(/*uptime=*/absl::ZeroDuration());
  RunJob();
  coordinator_->Remove(8, wire::DROP_LEFT);
  // One that would have been dropped without the restart has no such claim.
  EXPECT_EQ(Send(10, StandingBy(At(3, 2, Status::CONTACT_LAPSED))).rejection(),
            Update::REJECTION_OTHER_JOB);
  Send(9, At(2, 2));
  EXPECT_EQ(Send(7, At(1, 500)).rejection(), Update::REJECTION_OTHER_JOB);
  EXPECT_EQ(roster().job(), 2U);
}

TEST_F(CoordinatorTest, JobKeepsItsIdThroughARestartInItsFirstRound) {
  Start(/*uptime=*/absl::ZeroDuration());
  Status founder = At(0, 0);
  founder.set_job_of_roster(7);
  founder.add_last_members(8);
  Send(3, At(0, 0, Status::CONTACT_NONE));
  Send(8, founder);
  Wait(absl::Seconds(3));
  ASSERT_EQ(roster().members_size(), 2);
  EXPECT_EQ(roster().job(), 7U);
}

TEST_F(CoordinatorTest, JobEndsOnceAllMembersHoldTheFinalWeights) {
  RunJob();
  EXPECT_FALSE(Send(7, StandingBy(At(1, 6), /*final_weights=*/33)).ended());
  EXPECT_TRUE(Send(8, StandingBy(At(1, 6), /*final_weights=*/33)).ended());
  Start(absl::Hours(2));
  EXPECT_EQ(Send(9, At(0, 0)).rejection(), Update::REJECTION_FINISHED);
  EXPECT_EQ(Send(10, StandingBy(At(1, 6), /*final_weights=*/35)).rejection(),
            Update::REJECTION_FINISHED);
  Wait(absl::Seconds(2));
  EXPECT_EQ(roster().members_size(), 0);
}

TEST_F(CoordinatorTest, WorkerThatWasAwayDoesNotGoOnAloneAtARestartedShard) {
  Status woken = At(1, 5, Status::CONTACT_LAPSED);
  woken.add_last_members(7);
  woken.add_last_members(8);
  Send(7, woken);
  Wait(2 * kSilenceLimit);
  EXPECT_EQ(Send(7, woken).rejection(), Update::REJECTION_MAYBE_FINISHED);
  EXPECT_EQ(roster().members_size(), 0);
  // If all have been away, nobody can have finished.
  Send(8, woken);
  EXPECT_EQ(roster().members_size(), 2);
}

}  // namespace
}  // namespace thresher
