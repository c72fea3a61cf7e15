#include "common/net/bundle.h"

#include <algorithm>
#include <random>

#include "common/job/limits.h"
#include "common/net/framing.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

Message Numbered(uint64_t number, size_t size_bytes) {
  std::vector<uint8_t> bytes(size_bytes);
  for (size_t i = 0; i < size_bytes; ++i) bytes[i] = static_cast<uint8_t>(number + i / 251);
  Message message;
  message.header.set_round(number);
  message.SetPayload(Payload(std::move(bytes)));
  return message;
}

struct Wire {
  void Send(const Message& message) {
    sender.Send(ToFrames(message), bytes_by_lane.size(), [&](size_t lane, Frames& part) {
      bytes_by_lane[lane] += WireBytes(part);
      parts.push_back(std::move(part));
      return true;
    });
  }
  void Deliver(Frames& part) {
    receiver.TakePart(Envelope::Of(part[0]).value(), std::span(part).subspan(1));
    while (std::optional<Frames> frames = receiver.NextMessage()) {
      received.push_back(FromFrames(*frames).value());
    }
  }

  Bundle sender{7};
  Bundle receiver{7};
  std::vector<uint64_t> bytes_by_lane = std::vector<uint64_t>(4);
  std::vector<Frames> parts;
  std::vector<Message> received;
};

TEST(Bundle, GivesTheMessagesInOrderWhateverTheOrderOfTheirParts) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    Wire wire;
    std::vector<Message> sent;
    for (const size_t size : {size_t{0}, size_t{1}, kMaxFrameBytes, kMaxFrameBytes + 1, size_t{0},
                              random() % (5 * kMaxFrameBytes)}) {
      wire.Send(sent.emplace_back(Numbered(sent.size(), size)));
    }
    std::ranges::shuffle(wire.parts, random);
    for (Frames& part : wire.parts) wire.Deliver(part);
    ASSERT_EQ(wire.received.size(), sent.size()) << "seed " << seed;
    for (size_t i = 0; i < sent.size(); ++i) {
      EXPECT_EQ(wire.received[i].header.round(), i);
      EXPECT_TRUE(std::ranges::equal(wire.received[i].payload.bytes(), sent[i].payload.bytes()));
    }
    EXPECT_EQ(wire.receiver.held_bytes(), 0U);
  }
}

TEST(Bundle, LanesCarryEqualSharesInSpiteOfShortMessagesBetweenLongOnes) {
  Wire wire;
  for (uint64_t number = 0; number < 80; ++number) {
    wire.Send(Numbered(number, number % 2 == 0 ? kChunkBytes : 0));
  }
  const auto [least, most] = std::ranges::minmax(wire.bytes_by_lane);
  EXPECT_LT(most - least, kChunkBytes);
}

TEST(Bundle, APartIsLostOnlyOnceLaterOnesHaveLongWaitedForIt) {
  Wire wire;
  for (uint64_t number = 0; number < 4; ++number) wire.Send(Numbered(number, 0));
  const auto is_lost_at = [&](int seconds) {
    return wire.receiver.HasLostAPart(absl::FromUnixSeconds(seconds));
  };
  EXPECT_FALSE(is_lost_at(0));
  wire.Deliver(wire.parts[3]);
  EXPECT_FALSE(is_lost_at(100));
  EXPECT_FALSE(is_lost_at(109));
  wire.Deliver(wire.parts[0]);
  EXPECT_FALSE(is_lost_at(118));
  EXPECT_TRUE(is_lost_at(129));
  EXPECT_EQ(wire.received.size(), 1U);
}

TEST(Bundle, NoHeaderIsTakenForAnEnvelope) {
  Message message;
  for (std::string job; job.size() < 40; job += 'j') {
    message.header.set_job(job);
    EXPECT_FALSE(Envelope::Of(ToFrames(message)[0]).has_value());
  }
}

}  // namespace
}  // namespace thresher::test
