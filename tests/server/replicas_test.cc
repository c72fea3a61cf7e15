// What a shard makes of replicas' standings and collectives.
#include "server/round/replicas.h"

#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

using testing::ElementsAre;

wire::ReplicaStatus& StatusIn(Message& message) {
  return *message.header.mutable_values()->mutable_replica_status();
}

wire::ReplicaStatus Joined(std::span<const Message> parts) {
  return JoinStatuses(parts).value_or(wire::ReplicaStatus());
}

TEST(ReplicaStatus, StraysAreThoseOutsideTheLargestCampAndAreListedInPart) {
  std::vector<Message> parts(50);
  for (uint64_t rank = 0; rank < parts.size(); ++rank) {
    wire::ReplicaStatus& own = StatusIn(parts[rank]);
    if (rank != 3) own.set_fingerprint(rank < 20 ? rank + 1 : 0);
  }
  const wire::ReplicaStatus all = Joined(parts);
  EXPECT_EQ(all.typical(), 20U);
  EXPECT_EQ(all.num_strays(), 19U);
  EXPECT_THAT(all.strays(), ElementsAre(0, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16));
  EXPECT_THAT(Joined(std::span(parts).first(2)).strays(), ElementsAre(1));
}

TEST(ReplicaStatus, OnlyUnfinishedRanksGiveSettingsAndUnusedTensors) {
  std::vector<Message> parts(3);
  StatusIn(parts[0]).set_waiting(true);
  StatusIn(parts[1]).set_settings("first");
  StatusIn(parts[1]).set_unused("\x07\x01");
  StatusIn(parts[2]).set_unused("\x0d");
  for (const size_t rank : {1U, 2U}) StatusIn(parts[rank]).set_steps(9);
  const wire::ReplicaStatus all = Joined(parts);
  EXPECT_FALSE(all.waiting());
  EXPECT_EQ(all.settings(), "first");
  EXPECT_EQ(all.unused(), "\x05");
  EXPECT_EQ(all.steps(), 9U);
  EXPECT_TRUE(Joined(std::span(parts).first(1)).waiting());
}

TEST(Collectives, ThoseThatMakeNoSenseAreRefused) {
  const auto answer = [](int purpose, uint32_t source, uint64_t size, size_t sent) {
    Message message;
    wire::Collective& collective = *message.header.mutable_collective();
    collective.set_purpose(static_cast<wire::Collective::Purpose>(purpose));
    collective.set_source(source);
    collective.set_size_bytes(size);
    message.SetPayload(Payload(std::vector<uint8_t>(sent, 0xff)));
    return AnswerCollectives({&message, 1});
  };
  EXPECT_EQ(answer(wire::Collective::PURPOSE_COPY, 0, 3, 3).value().payload.size(), 3U);
  EXPECT_TRUE(FailsWith(answer(7, 0, 0, 0), {"makes no sense"}));
  EXPECT_TRUE(FailsWith(answer(wire::Collective::PURPOSE_COPY, 1, 0, 0), {"makes no sense"}));
  EXPECT_TRUE(FailsWith(answer(wire::Collective::PURPOSE_MEAN, 0, 3, 3), {"makes no sense"}));
  EXPECT_TRUE(
      FailsWith(answer(wire::Collective::PURPOSE_MEAN, 0, 8, 4), {"4 bytes, where 8 are due"}));
}

TEST(Collectives, AMeanKeepsEqualValuesAndLeavesOutThoseWhoAbstain) {
  const auto giving = [](std::vector<float> values) {
    Message message;
    wire::Collective& collective = *message.header.mutable_collective();
    collective.set_purpose(wire::Collective::PURPOSE_MEAN);
    collective.set_size_bytes(12);
    collective.set_abstains(values.empty());
    const auto* const bytes = reinterpret_cast<const uint8_t*>(values.data());
    message.SetPayload(Payload(std::vector(bytes, bytes + sizeof(float) * values.size())));
    return message;
  };
  std::vector<Message> collectives = {giving({})};
  EXPECT_TRUE(FailsWith(AnswerCollectives(collectives), {"no rank sent values"}));
  for (const float own : {1.0F, 2.0F, 6.0F}) collectives.push_back(giving({own, 1e-4F, 3e38F}));
  const Payload mean = AnswerCollectives(collectives).value().payload;
  EXPECT_THAT(std::span(reinterpret_cast<const float*>(mean.bytes().data()), 3),
              ElementsAre(3, 1e-4F, 3e38F));
}

TEST(ReplicaStatus, ANoteIsTheFirstWithTheMeanOfThoseOnItsTopic) {
  std::vector<Message> parts(4);
  StatusIn(parts[0]);
  for (const uint32_t rank : {1U, 2U, 3U}) {
    wire::Note& note = *StatusIn(parts[rank]).mutable_note();
    note.set_topic(rank % 2);
    note.add_values(static_cast<float>(rank * rank));
    note.set_data(std::to_string(rank));
  }
  const wire::Note note = Joined(parts).note();
  EXPECT_EQ(note.topic(), 1U);
  EXPECT_THAT(note.values(), ElementsAre(5));
  EXPECT_EQ(note.data(), "1");
}

TEST(ReplicaStatus, TwoRanksWithTheSameHashAreNamed) {
  std::vector<Message> parts(4);
  for (Message& part : parts) StatusIn(part);
  StatusIn(parts[1]).set_batch_hash(7);
  EXPECT_THAT(Joined(parts).twins(), ElementsAre());
  StatusIn(parts[3]).set_batch_hash(7);
  EXPECT_THAT(Joined(parts).twins(), ElementsAre(1, 3));
}

}  // namespace
}  // namespace thresher::test
