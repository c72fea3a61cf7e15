// Before a job starts: whether a shard has room for it, and when a wait is known to be in vain.
#include <map>
#include <set>

#include "common/faults.h"
#include "server/shard.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

constexpr absl::Duration kHeartbeatTimeout = absl::Seconds(30);

// Each process is known by the name of its connection.
class LobbyTest : public testing::Test, private Outbox, private ShardObserver {
 protected:
  struct Process {
    uint32_t rank = 0;
    uint32_t world_size = 3;
    std::string job = "job";
    std::string client = {};
    uint64_t values = 1;
    uint64_t incarnation = 0;
  };

  void Limit(ShardLimits limits) {
    shard_.emplace(ShardEvents{this, this}, absl::UnixEpoch(), limits);
  }

  // Takes a tick.
  void Join(const PeerId& peer, Process process) {
    process.incarnation = ++num_processes_;
    alive_[peer] = process;
    wire::JobSpec spec;
    spec.set_heartbeat_timeout_ms(static_cast<uint32_t>(ToInt64Milliseconds(kHeartbeatTimeout)));
    spec.set_world_size(process.world_size);
    spec.add_servers("shard:1");
    spec.add_tensors()->set_name("v");
    spec.mutable_tensors(0)->set_size(process.values);
    spec.set_density(1);
    spec.set_warmup_density(1);
    spec.set_wire(wire::VALUE_TYPE_FP32);
    Message hello;
    hello.header.mutable_hello()->set_incarnation(process.incarnation);
    hello.SetPayload(Serialise(spec));
    Say(peer, hello);
    Wait(kTick);
  }

  void Kill(const PeerId& peer) { alive_.erase(peer); }

  // `error` is OK for an orderly close.
  void Leave(const PeerId& peer, const absl::Status& error) {
    Message bye;
    bye.header.mutable_bye()->set_error(std::string(error.message()));
    *bye.header.mutable_bye()->mutable_fault() = ToWire(CauseOf(error));
    Say(peer, bye);
    Kill(peer);
  }

  wire::Waiting Ask(const PeerId& peer) {
    Message query;
    query.header.mutable_query();
    Say(peer, query);
    return waiting_;
  }
  std::string NoteFor(const PeerId& peer) { return Ask(peer).note(); }

  // With heartbeats from all who are alive.
  void Wait(absl::Duration time) {
    for (const absl::Time end = now_ + time; now_ < end; shard_->Tick(now_)) {
      now_ += kTick;
      for (const auto& [peer, process] : alive_) {
        Message heartbeat;
        heartbeat.header.mutable_heartbeat()->set_incarnation(process.incarnation);
        Say(peer, heartbeat);
      }
    }
  }

  bool idle() const { return shard_->idle(); }

  std::set<PeerId> welcomed_;
  std::map<PeerId, absl::Status> refused_;

 private:
  static constexpr absl::Duration kTick = absl::Milliseconds(250);

  void Say(const PeerId& peer, Message message) {
    const Process& process = alive_.at(peer);
    message.header.set_job(process.job);
    message.header.set_rank(process.rank);
    shard_->Handle(peer, message, now_, process.client);
  }

  bool Send(const PeerId& peer, const Message& message) override {
    if (!alive_.contains(peer)) return false;
    if (message.header.has_welcome()) welcomed_.insert(peer);
    if (message.header.has_refusal()) refused_[peer] = RefusalError(message.header.refusal());
    if (message.header.has_waiting()) waiting_ = message.header.waiting();
    return true;
  }

  std::map<PeerId, Process> alive_;
  uint64_t num_processes_ = 0;
  wire::Waiting waiting_;
  absl::Time now_ = absl::UnixEpoch();
  std::optional<Shard> shard_{std::in_place, ShardEvents{this, this}, absl::UnixEpoch()};
};

TEST_F(LobbyTest, ConnectionsAreCountedOverAllJobsAndForRanksYetToCome) {
  Limit({.max_connections = 10});
  Join("a0", {.world_size = 1, .job = "a"});
  Join("b0", {.world_size = 3, .job = "b"});
  Join("c0", {.world_size = 2, .job = "c"});
  EXPECT_TRUE(FailsWith(refused_["c0"], {"2 workers", "can have 10", "other jobs take 8"}));
  EXPECT_EQ(CauseOf(refused_["c0"]).cause, Cause::kLimit);
  for (const uint32_t rank : {1U, 2U}) Join(absl::StrCat("b", rank), {.rank = rank, .job = "b"});
  Join("d0", {.world_size = 1, .job = "d"});
  EXPECT_THAT(welcomed_, UnorderedElementsAre("a0", "b0", "b1", "b2", "d0"));
}

TEST_F(LobbyTest, WhatHasFailedOrBeenKilledTakesNoRoom) {
  Limit({.max_jobs = 1, .max_connections = 6});
  for (const char* job : {"a", "b", "c"}) {
    Join(job, {.job = job});
    Leave(job, absl::DeadlineExceededError("timed out"));
  }
  Join("killed", {.world_size = 1, .job = "killed"});
  Kill("killed");
  Wait(absl::Milliseconds(250));
  Join("new", {.world_size = 1, .job = "new"});
  EXPECT_THAT(welcomed_, UnorderedElementsAre("killed", "new"));
  EXPECT_THAT(refused_, IsEmpty());
  Join("extra", {.world_size = 1, .job = "extra"});
  EXPECT_TRUE(FailsWith(refused_["extra"], {"already has 1 jobs"}));
}

TEST_F(LobbyTest, OnlyTheLatestFailuresAreRememberedAndNotForLong) {
  Limit({.max_jobs = 2});
  for (const char* job : {"a", "b", "c"}) {
    Join(job, {.job = job});
    Leave(job, absl::AbortedError("no data"));
  }
  for (const char* job : {"c", "a"}) Join(job, {.rank = 1, .job = job});
  EXPECT_EQ(NoteFor("a"), "");
  EXPECT_EQ(NoteFor("c"), "rank 0 gave up earlier (no data)");
  for (const char* job : {"c", "a"}) Kill(job);
  Wait(absl::Seconds(61));
  EXPECT_TRUE(idle());
}

TEST_F(LobbyTest, RankThatDiesIsNamedToThoseBeforeAndAfterIt) {
  Join("early", {.rank = 0});
  Join("doomed", {.rank = 1});
  Kill("doomed");
  Join("late", {.rank = 2});
  Wait(kHeartbeatTimeout);
  for (const char* peer : {"early", "late"}) {
    EXPECT_EQ(CauseOf(refused_[peer]), (Fault{Cause::kRankLost, 1})) << peer;
  }
}

TEST_F(LobbyTest, RankThatFailsOrClosesIsNamed) {
  for (const auto& [error, cause] : {std::pair(absl::AbortedError("no data"), Cause::kRankFailed),
                                     {absl::OkStatus(), Cause::kRankClosed}}) {
    const std::string job = NameOf(cause);
    Join(job, {.rank = 0, .job = job});
    Join("leaver", {.rank = 1, .job = job});
    Leave("leaver", error);
    Wait(kHeartbeatTimeout);
    EXPECT_EQ(CauseOf(refused_[job]), (Fault{cause, 1}));
  }
}

TEST_F(LobbyTest, RankThatGivesUpOnAnAbsentOneIsNotAtFault) {
  Join("impatient", {.rank = 0});
  Join("patient", {.rank = 1});
  Leave("impatient", BlameRank(absl::DeadlineExceededError("timed out"), Cause::kRankAbsent, 2));
  EXPECT_THAT(Ask("patient").absent(), UnorderedElementsAre(0, 2));
  EXPECT_EQ(FromWire(Ask("patient").fault()), (Fault{Cause::kRankAbsent, 2}));
}

TEST_F(LobbyTest, LatecomerToAJobThatWasRefusedIsToldWhy) {
  Join("a", {.rank = 0});
  Join("b", {.rank = 1, .values = 2});
  Wait(absl::Seconds(1));
  Join("late", {.rank = 2});
  Wait(kHeartbeatTimeout);
  EXPECT_TRUE(FailsWith(refused_["late"], {"refused earlier", "disagree on tensors[0]"}));
  EXPECT_EQ(CauseOf(refused_["late"]), (Fault{Cause::kMismatch, 1}));
}

TEST_F(LobbyTest, LatecomerToAJobThatHadNoRoomIsToldWhy) {
  Limit({.max_jobs = 1});
  Join("other", {.world_size = 1, .job = "other"});
  Join("first", {.rank = 0});
  Leave("other", absl::OkStatus());
  Join("late", {.rank = 1});
  Wait(kHeartbeatTimeout);
  EXPECT_TRUE(FailsWith(refused_["late"], {"refused earlier", "max_jobs"}));
}

TEST_F(LobbyTest, RankThatIsReplacedInTimeCostsNothing) {
  Join("a", {.rank = 0});
  Join("doomed", {.rank = 1});
  Kill("doomed");
  Wait(kHeartbeatTimeout / 2);
  Join("b", {.rank = 1});
  Wait(3 * kHeartbeatTimeout);
  Join("c", {.rank = 2});
  EXPECT_THAT(welcomed_, UnorderedElementsAre("a", "b", "c"));
}

TEST_F(LobbyTest, SlowRelaunchDoesNotPayForTheLaunchBefore) {
  for (const uint32_t rank : {0U, 1U}) Join(absl::StrCat("old", rank), {.rank = rank});
  for (const char* peer : {"old0", "old1"}) Kill(peer);
  Wait(absl::Seconds(1));
  for (const uint32_t rank : {0U, 1U, 2U}) {
    Join(absl::StrCat("new", rank), {.rank = rank});
    Wait(3 * kHeartbeatTimeout);
  }
  EXPECT_THAT(welcomed_, UnorderedElementsAre("new0", "new1", "new2"));
}

TEST_F(LobbyTest, SlowLaunchDoesNotPayForAnIntruderThatAnotherShardRefused) {
  Join("intruder", {.rank = 1});
  Leave("intruder", BlameRank(absl::AlreadyExistsError("taken"), Cause::kRankTaken, 1));
  Join("a", {.rank = 0});
  Wait(3 * kHeartbeatTimeout);
  EXPECT_THAT(refused_, IsEmpty());
}

TEST_F(LobbyTest, SitesWithDifferentKeysAreToldSoAndOthersLearnNothing) {
  Join("a", {.rank = 0, .client = "first"});
  Join("twin", {.rank = 0, .client = "twin"});
  Join("other model", {.rank = 1, .client = "other", .values = 2});
  Join("other name", {.rank = 1, .job = "other", .client = "other"});
  EXPECT_EQ(NoteFor("a"), "");
  Join("b", {.rank = 1, .client = "second"});
  for (const char* peer : {"a", "b"}) EXPECT_THAT(NoteFor(peer), HasSubstr("with another key"));
  EXPECT_EQ(NoteFor("other model"), "");
}

}  // namespace
}  // namespace thresher::test
