// A shard's logic, fed by hand with what a correct worker would never send.
#include "server/shard.h"

#include <cmath>
#include <set>

#include "absl/strings/str_join.h"
#include "common/job/limits.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class ShardTest : public testing::Test, private Outbox, private ShardObserver {
 protected:
  static Message From(uint32_t rank, uint64_t round = 0) {
    Message message;
    message.header.set_job("job");
    message.header.set_rank(rank);
    message.header.set_round(round);
    message.header.set_step(round);
    return message;
  }

  // For a dense job of two ranks and one value.
  static wire::JobSpec Spec() {
    wire::JobSpec spec;
    spec.set_heartbeat_timeout_ms(30'000);
    spec.set_world_size(2);
    spec.add_servers("shard:1");
    spec.add_tensors()->set_name("v");
    spec.mutable_tensors(0)->set_size(1);
    spec.set_density(1);
    spec.set_warmup_density(1);
    spec.set_wire(wire::VALUE_TYPE_FP32);
    return spec;
  }

  static Message Hello(uint32_t rank, uint64_t incarnation, uint64_t roster_id = 0,
                       const wire::JobSpec& spec = Spec()) {
    Message message = From(rank);
    message.header.mutable_hello()->set_incarnation(incarnation);
    message.header.mutable_hello()->set_roster_id(roster_id);
    message.SetPayload(Serialise(spec));
    return message;
  }

  static Message Values(uint32_t rank, uint64_t round, const std::vector<float>& values) {
    Message message = From(rank, round);
    message.header.mutable_values();
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    message.SetPayload(Payload({bytes, bytes + values.size() * sizeof(float)}));
    return message;
  }

  static Message Chunk(uint32_t rank, uint32_t number, const std::vector<float>& values) {
    Message message = Values(rank, 0, values);
    message.header.mutable_chunk()->set_number(number);
    return message;
  }

  // What the shard sends in answer, one line for each message.
  std::vector<std::string> Deliver(const PeerId& peer, const Message& message) {
    shard_.Handle(peer, message, now_);
    return std::exchange(sent_, {});
  }

  std::vector<std::string> Wait(absl::Duration time) {
    shard_.Tick(now_ += time);
    return std::exchange(sent_, {});
  }

  void StartJob(uint64_t size = 1) {
    wire::JobSpec spec = Spec();
    spec.mutable_tensors(0)->set_size(size);
    Deliver("a", Hello(0, 10, 0, spec));
    ASSERT_THAT(Deliver("b", Hello(1, 11, 0, spec)), ElementsAre("a: welcome", "b: welcome"));
  }

  std::set<PeerId> dead_;
  int num_jobs_ = 0;
  Fault fault_;  // Of the last refusal.

 private:
  bool Send(const PeerId& peer, const Message& message) override {
    if (dead_.contains(peer)) return false;
    const wire::Header& header = message.header;
    const auto note = [&](const std::string& text) { sent_.push_back(peer + ": " + text); };
    if (header.has_welcome()) note("welcome");
    if (header.has_rejoin()) note("rejoin");
    if (header.has_refusal()) {
      note(header.refusal().reason());
      fault_ = CauseOf(RefusalError(header.refusal()));
    }
    if (header.has_selection()) {
      note(absl::StrJoin(ReadSelection(message, kMaxVectorSize).value().Indices().value(), " "));
    }
    const auto* means = reinterpret_cast<const float*>(message.payload.bytes().data());
    if (header.has_chunk()) note(absl::StrCat("chunk ", header.chunk().number(), " = ", *means));
    if (header.has_result()) note(absl::StrCat("round ", header.round(), " = ", *means));
    return true;
  }
  void OnJobStarted(const JobId& /*job*/, const JobShape& /*shape*/, bool /*leads*/,
                    bool /*rebuilt*/) override {
    ++num_jobs_;
  }
  void OnJobEnded(const JobId& /*job*/) override { --num_jobs_; }

  std::vector<std::string> sent_;
  absl::Time now_ = absl::UnixEpoch();
  Shard shard_{{this, this}, absl::UnixEpoch()};
};

TEST_F(ShardTest, RepeatedValuesCountOnceAndNeverInALaterRound) {
  StartJob();
  EXPECT_THAT(Deliver("a", Values(0, 0, {1})), IsEmpty());
  EXPECT_THAT(Deliver("a", Values(0, 0, {100})), IsEmpty());
  EXPECT_THAT(Deliver("b", Values(1, 0, {3})), ElementsAre("a: round 0 = 2", "b: round 0 = 2"));
  EXPECT_THAT(Deliver("b", Values(1, 1, {10})), IsEmpty());
  EXPECT_THAT(Deliver("a", Values(0, 0, {1})), IsEmpty());
  EXPECT_THAT(Deliver("a", Values(0, 1, {20})), ElementsAre("a: round 1 = 15", "b: round 1 = 15"));
}

TEST_F(ShardTest, ChunkGoesBackBeforeTheNextHasCome) {
  StartJob(3);
  EXPECT_THAT(Deliver("a", Chunk(0, 0, {1})), IsEmpty());
  EXPECT_THAT(Deliver("a", Chunk(0, 1, {10})), IsEmpty());
  EXPECT_THAT(Deliver("a", Chunk(0, 0, {1000})), IsEmpty());
  EXPECT_THAT(Deliver("b", Chunk(1, 0, {3})), ElementsAre("a: chunk 0 = 2", "b: chunk 0 = 2"));
  EXPECT_THAT(Deliver("b", Chunk(1, 1, {20})), ElementsAre("a: chunk 1 = 15", "b: chunk 1 = 15"));
  EXPECT_THAT(Deliver("b", Values(1, 0, {5})), IsEmpty());
  EXPECT_THAT(Deliver("a", Values(0, 0, {7})), ElementsAre("a: round 0 = 6", "b: round 0 = 6"));
}

TEST_F(ShardTest, ChunksThatDoNotAddUpEndTheJob) {
  const std::vector<std::pair<std::vector<Message>, std::string>> cases = {
      {{Chunk(0, 1, {1})}, "rank 0 sent chunk 1 after 0 others"},
      {{Chunk(0, 0, {1}), Chunk(1, 0, {1, 2})}, "rank 1 sent 8 bytes"},
      {{Chunk(0, 0, {1}), Chunk(1, 0, {NAN})}, "Inf or NaN without saying so"},
      {{Chunk(0, 0, {1}), Values(0, 0, {1}), Values(1, 0, {1})}, "only some ranks sent chunk 0"},
      {{Chunk(0, 0, {1, 2}), Chunk(1, 0, {1, 2}), Values(0, 0, {}), Values(1, 0, {})},
       "the chunks hold 2 values, where 1 are selected"},
  };
  for (const auto& [messages, cause] : cases) {
    StartJob();
    std::vector<std::string> sent;
    for (const Message& each : messages) sent = Deliver(each.header.rank() == 0 ? "a" : "b", each);
    EXPECT_THAT(sent, ElementsAre(HasSubstr(cause), HasSubstr(cause)));
  }
}

TEST_F(ShardTest, WorkerThatReconnectsGetsTheResultItMissed) {
  StartJob();
  Deliver("a", Values(0, 0, {1}));
  dead_ = {"a"};
  EXPECT_THAT(Deliver("b", Values(1, 0, {3})), ElementsAre("b: round 0 = 2"));
  EXPECT_THAT(Deliver("a2", Values(0, 0, {1})), ElementsAre("a2: rejoin"));
  EXPECT_THAT(Deliver("a2", Hello(0, 10)), ElementsAre("a2: welcome"));
  EXPECT_THAT(Deliver("a2", Values(0, 0, {1})), ElementsAre("a2: round 0 = 2"));
}

TEST_F(ShardTest, RelaunchStartsCleanBesideWhatAKilledRunLeft) {
  StartJob();
  Deliver("a", Values(0, 0, {1000}));
  dead_ = {"a", "b"};
  Deliver("d", Hello(1, 21));
  EXPECT_THAT(Deliver("c", Hello(0, 20)), ElementsAre("c: welcome", "d: welcome"));
  EXPECT_THAT(Deliver("d", Values(1, 0, {4})), IsEmpty());
  EXPECT_THAT(Deliver("c", Values(0, 0, {2})), ElementsAre("c: round 0 = 3", "d: round 0 = 3"));
  EXPECT_EQ(num_jobs_, 1);
}

TEST_F(ShardTest, RelaunchIsNoDuplicateOfDeadProcessesWhoseConnectionsStayOpen) {
  StartJob();
  Deliver("stuck", Hello(0, 15));
  Deliver("c", Hello(0, 20));
  Deliver("d", Hello(1, 21));
  std::vector<std::string> sent;
  for (int tick = 0; tick < 12 && sent.empty(); ++tick) sent = Wait(absl::Milliseconds(250));
  EXPECT_THAT(sent, ElementsAre("c: welcome", "d: welcome"));
}

TEST_F(ShardTest, DeadApplicantDoesNotEnterARoster) {
  Deliver("old", Hello(0, 1));
  dead_ = {"old"};
  EXPECT_THAT(Deliver("b", Hello(1, 11)), IsEmpty());
  EXPECT_THAT(Deliver("a", Hello(0, 10)), ElementsAre("a: welcome", "b: welcome"));
}

TEST_F(ShardTest, RankThatSendsItsPartIntoTheLobbyMustJoinAgain) {
  Deliver("a", Hello(0, 10));
  EXPECT_THAT(Deliver("a", Values(0, 0, {1})), ElementsAre("a: rejoin"));
  EXPECT_THAT(Deliver("b", Hello(1, 11)), IsEmpty());
  EXPECT_THAT(Deliver("a", Hello(0, 10)), ElementsAre("a: welcome", "b: welcome"));
}

TEST_F(ShardTest, SurvivorOfAnOldRunDoesNotMixWithANewRank) {
  Deliver("survivor", Hello(0, 10, /*roster_id=*/12345));
  EXPECT_THAT(Deliver("new", Hello(1, 21)),
              ElementsAre(HasSubstr("survivor: another rank has been restarted")));
  EXPECT_EQ(fault_, (Fault{Cause::kRankRestarted, 1}));
  EXPECT_EQ(num_jobs_, 0);
}

TEST_F(ShardTest, KilledJobIsForgotten) {
  StartJob();
  Wait(absl::Minutes(1));
  EXPECT_EQ(num_jobs_, 1);
  dead_ = {"a", "b"};
  Wait(absl::Minutes(1));
  EXPECT_EQ(num_jobs_, 0);
}

TEST_F(ShardTest, FrozenJobIsForgottenAndNobodyIsBlamed) {
  StartJob();
  Deliver("a", Values(0, 0, {1}));
  for (int tick = 0; tick < 120; ++tick) ASSERT_THAT(Wait(absl::Milliseconds(250)), IsEmpty());
  EXPECT_EQ(num_jobs_, 0);
}

TEST_F(ShardTest, ShardThatWasFrozenItselfBlamesNobody) {
  StartJob();
  Wait(absl::Seconds(1));
  Wait(absl::Hours(1));
  Deliver("a", Values(0, 0, {1}));
  EXPECT_THAT(Wait(absl::Milliseconds(250)), IsEmpty());
  EXPECT_THAT(Deliver("b", Values(1, 0, {3})), ElementsAre("a: round 0 = 2", "b: round 0 = 2"));
}

TEST_F(ShardTest, ReplacementForOneDeadRankIsToldWhyItCannotJoin) {
  StartJob();
  dead_ = {"b"};
  Deliver("new", Hello(1, 21));
  std::vector<std::string> sent;
  Message query = From(0);
  query.header.mutable_query();
  for (int tick = 0; tick < 24 && sent.empty(); ++tick) {
    Deliver("a", query);
    sent = Wait(absl::Milliseconds(250));
  }
  EXPECT_THAT(sent, ElementsAre(HasSubstr("new: rank 1 cannot join a run that has begun")));
  EXPECT_EQ(fault_, (Fault{Cause::kRankRestarted, 1}));
}

TEST_F(ShardTest, TakesAJobAtTheStatedLimitsAndIndicesBeyond32Bits) {
  for (const wire::ValueType wire : {wire::VALUE_TYPE_BF16, wire::VALUE_TYPE_FP32}) {
    wire::JobSpec spec = Spec();
    spec.set_world_size(1);
    spec.set_wire(wire);
    spec.set_density(1e-9);
    spec.mutable_scheme()->set_picking(wire::Scheme::PICKING_ANYWHERE);
    spec.mutable_tensors(0)->set_size(uint64_t{1} << 36);
    while (spec.tensors_size() < 100'000) {
      const std::string name = absl::StrCat("tensor", spec.tensors_size());
      spec.add_tensors()->set_name(name);
    }
    dead_ = {absl::StrCat(wire - 1)};
    const PeerId peer = absl::StrCat(wire);
    ASSERT_THAT(Deliver(peer, Hello(0, wire, 0, spec)), ElementsAre(peer + ": welcome"));
    Message picks = From(0);
    const std::vector<uint64_t> indices = {1U << 15, 1U << 16, 1U << 31, uint64_t{1} << 32};
    WritePicks(CodedList::Of(indices, {0, uint64_t{1} << 36}), picks);
    ToWire({0, {0, uint64_t{1} << 36}},
           *picks.header.mutable_picks()->mutable_report()->mutable_assignment());
    EXPECT_THAT(Deliver(peer, picks), ElementsAre(peer + ": 32768 65536 2147483648 4294967296"));
  }
}

TEST_F(ShardTest, SumsForAThousandWorkers) {
  wire::JobSpec spec = Spec();
  spec.set_world_size(1024);
  for (uint32_t rank = 0; rank < 1024; ++rank)
    Deliver(absl::StrCat(rank), Hello(rank, rank, 0, spec));
  std::vector<std::string> sent;
  for (uint32_t rank = 0; rank < 1024; ++rank) {
    sent = Deliver(absl::StrCat(rank), Values(rank, 0, {static_cast<float>(rank)}));
  }
  EXPECT_THAT(sent, testing::AllOf(testing::SizeIs(1024), testing::Each(HasSubstr("= 511.5"))));
}

TEST(Budget, RefusesTheNewcomerAndNotAJobBetweenItsRounds) {
  const Budget running(1000);
  ASSERT_OK(running.Take(200));
  const absl::StatusOr<Charge> second = running.ForAnotherJob().Take(500);
  ASSERT_OK(second);
  EXPECT_TRUE(FailsWith(running.ForAnotherJob().Take(200), {"would hold 200", "allows 100"}));
  EXPECT_OK(running.Take(300));
  EXPECT_EQ(running.total_bytes(), 500U);
}

TEST(Waiting, ListsOnlyAFewRanks) {
  wire::Waiting waiting;
  for (uint32_t rank = 0; rank < kMaxWorkers; ++rank) waiting.add_absent(rank);
  Abridge(waiting);
  EXPECT_THAT(DescribeAwaited(waiting), testing::EndsWith("14, 15 (not joined), and 16368 more"));
}

TEST_F(ShardTest, OtherProtocolVersionIsRefusedWithBoth) {
  Message hello = Hello(1, 10);
  hello.header.set_version(7);
  EXPECT_THAT(Deliver("a", hello),
              ElementsAre(HasSubstr("rank 1 has protocol version 7 and this shard has version 2")));
  EXPECT_EQ(fault_, Fault{Cause::kProtocol});
}

TEST_F(ShardTest, BadHellosAreRefused) {
  EXPECT_THAT(Deliver("a", Hello(2, 10)), ElementsAre(HasSubstr("rank is 2, but world_size is 2")));
  Message hello = Hello(0, 10);
  hello.SetPayload(Payload({0xff, 0xff}));
  EXPECT_THAT(Deliver("a", hello), ElementsAre(HasSubstr("not a job description")));
  EXPECT_THAT(Deliver("a", From(0)), ElementsAre(HasSubstr("does not take messages of kind 0")));
}

TEST_F(ShardTest, ValuesOfTheWrongSizeEndTheJobWithoutASum) {
  StartJob();
  Deliver("a", Values(0, 0, {1}));
  const auto reason = HasSubstr("rank 1 sent 8 bytes of values, where the selection takes 4");
  EXPECT_THAT(Deliver("b", Values(1, 0, {1, 2})), ElementsAre(reason, reason));
  EXPECT_EQ(fault_, (Fault{Cause::kProtocol, 1}));
  EXPECT_EQ(num_jobs_, 0);
}

TEST_F(ShardTest, UndeclaredNanIsNotPassedOn) {
  StartJob();
  Deliver("a", Values(0, 0, {1}));
  EXPECT_THAT(Deliver("b", Values(1, 0, {NAN})), testing::Each(HasSubstr("Inf or NaN")));
  EXPECT_EQ(num_jobs_, 0);
}

TEST_F(ShardTest, RankThatIsRefusedStrandsAnEarlierRoundThatNeedsIt) {
  // As after a restart: rank 0 lacks the result of round 0, and the others are past it.
  for (const uint32_t rank : {0U, 1U, 2U}) {
    Message hello = Hello(rank, 10 + rank);
    wire::JobSpec spec;
    ASSERT_TRUE(Parse(hello.payload, spec));
    spec.set_world_size(3);
    hello.SetPayload(Serialise(spec));
    hello.header.set_round(rank == 0 ? 0 : 1);
    Deliver(absl::StrCat("w", rank), hello);
  }
  Deliver("w0", Values(0, 0, {1}));
  Deliver("w1", Values(1, 0, {1}));
  Message bye = Values(1, 1, {});
  bye.header.mutable_ready();
  Deliver("w1", bye);
  bye.header.mutable_bye();
  EXPECT_THAT(Deliver("w1", bye),
              ElementsAre(HasSubstr("w2: rank 1 has closed"), HasSubstr("w0: rank 1 has closed")));
}

TEST_F(ShardTest, RoundsCannotPileUp) {
  StartJob();
  const auto reason = HasSubstr("rank 0 is in round 2 while another rank is still in round 0");
  EXPECT_THAT(Deliver("a", Values(0, 2, {1})), ElementsAre(reason, reason));
  EXPECT_EQ(fault_, (Fault{Cause::kProtocol, 0}));
}

}  // namespace
}  // namespace thresher::test
