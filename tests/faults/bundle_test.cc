// Bundles between a real shard and a worker's Connection, or a peer that misuses them.
#include "absl/time/clock.h"
#include "common/job/limits.h"
#include "common/net/framing.h"
#include "common/net/link.h"
#include "common/net/sockets.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"
#include "worker/io/connection.h"

namespace thresher::test {
namespace {

using enum Envelope::Kind;

template <typename Condition>
bool Eventually(Condition condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(60);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

class BundleTest : public testing::Test {
 protected:
  void Start(uint64_t max_buffered_bytes = 0) {
    shard_.reset();
    shard_ = Server::Start({.listen = port_.address(),
                            .max_buffered_bytes = max_buffered_bytes,
                            .logger = MemoryLogger()})
                 .value();
  }

  // A shard answers each of these with a Rejoin that repeats `attempt`.
  static Message Question(uint32_t attempt, size_t size_bytes) {
    Message message;
    message.header.mutable_query();
    message.header.set_attempt(attempt);
    message.SetPayload(Payload(std::vector<uint8_t>(size_bytes)));
    return message;
  }

  static void Send(zmq::socket_t& socket, const Envelope& envelope, size_t size_bytes = 0) {
    Frames frames = envelope.ToFrames();
    if (size_bytes > 0) frames.emplace_back(std::string(size_bytes, 'x'));
    ASSERT_TRUE(TrySend(socket, frames));
  }

  static Envelope::Kind Answer(zmq::socket_t& socket) {
    Frames frames;
    const auto is_here = [&] {
      const bool received = TryReceive(socket, frames);
      // The shard's probes come as parts.
      return received && Envelope::Of(frames[0]).value().kind != kLastPart;
    };
    if (!Eventually(is_here)) throw std::runtime_error("the shard does not answer");
    return Envelope::Of(frames[0]).value().kind;
  }

  ReservedPort port_;
  std::optional<Server> shard_;
  zmq::context_t context_;
  const Endpoint endpoint_ = Endpoint::FromOptions({port_.address()}, "", "").value()[0];
};

TEST_F(BundleTest, KeepsTheOrderWhileItWidensAndBreaksWhenTheShardRestarts) {
  Start();
  Traffic traffic;
  Connection connection(context_, Dial(context_, endpoint_), endpoint_, kMaxLanes, traffic);
  uint32_t num_answered = 0;
  const auto take = [&](const absl::StatusOr<Message>& answer) {
    if (answer.value().header.has_rejoin()) {
      EXPECT_EQ(answer->header.attempt(), num_answered++);
    }
  };
  for (uint32_t number = 0; number < 200; ++number) {
    if (number == 20) connection.Widen();
    connection.Send(Question(number, number % 3 * kMaxFrameBytes));
    if (number % 10 != 9 || number < 25) continue;
    ASSERT_TRUE(Eventually([&] { return !connection.Receive(take) && num_answered > number; }));
  }
  EXPECT_EQ(connection.sockets().size(), kMaxLanes);
  EXPECT_FALSE(connection.broken());
  Start();
  EXPECT_TRUE(Eventually([&] {
    connection.Send(Question(0, 0));
    connection.Receive(take);
    return connection.broken();
  }));
  EXPECT_EQ(num_answered, 200U);
}

TEST_F(BundleTest, OneThatWouldFillTheShardIsClosed) {
  Start(/*max_buffered_bytes=*/4 * kMaxFrameBytes);
  zmq::socket_t greedy = Dial(context_, endpoint_);
  Send(greedy, {.kind = kOpen, .bundle = 1});
  ASSERT_EQ(Answer(greedy), kOpen);
  for (uint64_t number = 1; number <= 3; ++number) {
    Send(greedy, {.kind = kPart, .bundle = 1, .number = number}, kMaxFrameBytes);
  }
  EXPECT_EQ(Answer(greedy), kClosed);
  Send(greedy, {.kind = kOpen, .bundle = 2});
  EXPECT_EQ(Answer(greedy), kOpen);
}

TEST_F(BundleTest, AConnectionOpensOnlyOneAndJoinsOnlyOneThatIsOpen) {
  Start();
  zmq::socket_t first = Dial(context_, endpoint_);
  zmq::socket_t second = Dial(context_, endpoint_);
  Send(second, {.kind = kJoin, .bundle = 1});
  EXPECT_EQ(Answer(second), kClosed);
  Send(first, {.kind = kOpen, .bundle = 1});
  EXPECT_EQ(Answer(first), kOpen);
  Send(first, {.kind = kOpen, .bundle = 2});
  EXPECT_EQ(Answer(first), kClosed);
  Send(second, {.kind = kJoin, .bundle = 1});
  EXPECT_EQ(Answer(second), kJoin);
}

}  // namespace
}  // namespace thresher::test
