// Peers that ask too much or do not follow the protocol, over real sockets.
#include <future>

#include "absl/time/clock.h"
#include "common/net/framing.h"
#include "common/net/sockets.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"
#include "worker/config.h"

namespace thresher::test {
namespace {

Cluster LimitedCluster(ServerOptions limits) {
  limits.listen = kAnyPort;
  limits.logger = MemoryLogger();
  Cluster cluster(0, 1);
  cluster.options.servers = {cluster.shards.emplace_back(Server::Start(limits).value()).address()};
  cluster.options.method = "dense";
  cluster.options.wire = WireType::kFloat32;
  return cluster;
}

absl::Status Step(Client& client) {
  std::vector<float> gradient(client.tensors()[0].size, 1);
  return client.AllReduce(Buffer::Of(gradient)).status();
}

TEST(Limits, OneJobTooManyIsRefusedAndTheOthersGoOn) {
  Cluster cluster = LimitedCluster({.max_jobs = 1});
  Client first = cluster.Connect(0, {{"v", 1}});
  ASSERT_OK(Step(first));
  cluster.options.job = "second";
  Client second = cluster.Connect(0, {{"v", 1}});
  EXPECT_TRUE(FailsWith(Step(second), {"already has 1 jobs", "max_jobs"}));
  EXPECT_OK(Step(first));
}

TEST(Limits, JobThatNeedsTooMuchMemoryIsRefusedAndTheOthersGoOn) {
  Cluster cluster = LimitedCluster({.max_buffered_bytes = 2'000'000});
  Client modest = cluster.Connect(0, {{"v", 1000}});
  cluster.options.job = "long message";
  Client greedy = cluster.Connect(0, {{"v", 300'000}});
  EXPECT_TRUE(FailsWith(Step(greedy), {"has 1200000 bytes, and the limit is 1000000"}));
  cluster.options.job = "long sparse message";
  cluster.options.method = "spardl";
  cluster.options.density = 0.9;
  Client sparse = cluster.Connect(0, {{"v", 300'000}});
  EXPECT_TRUE(FailsWith(Step(sparse), {"a message has", "the limit is 1000000"}));
  cluster.options.method = "dense";
  cluster.options.job = "many messages";
  cluster.options.world_size = 3;
  std::vector<Client> crowd = cluster.ConnectAll({{"v", 100'000}});
  Vectors gradients = NoiseForRanks(3, 100'000, 1);
  for (const auto& outcome : StepAll(crowd, gradients)) {
    EXPECT_TRUE(FailsWith(outcome, {"would hold", "max_buffered_bytes allows 1000000"}));
  }
  EXPECT_OK(Step(modest));
}

TEST(Limits, WorkerThatStopsReadingCannotFillTheShard) {
  constexpr uint64_t kSize = 1'000'000;
  constexpr uint64_t kLimit = 16 * kSize * sizeof(float);
  Cluster cluster = LimitedCluster({.metrics_listen = kAnyPort, .max_buffered_bytes = kLimit});
  const auto await = [&](const std::string& metric, uint64_t bound, auto condition) {
    const absl::Time deadline = absl::Now() + absl::Seconds(60);
    std::map<std::string, double> samples;
    do {
      samples = Scrape(cluster.shards[0].metrics_address());
      ASSERT_LE(samples["thresher_buffered_bytes"], bound);
      ASSERT_LT(absl::Now(), deadline) << metric;
    } while (!condition(samples[metric]));
  };
  const Config config = Config::Create(cluster.options, {{"v", kSize}}).value();
  zmq::context_t context;
  zmq::socket_t deaf(context, zmq::socket_type::dealer);
  deaf.set(zmq::sockopt::linger, 0);
  deaf.set(zmq::sockopt::rcvhwm, 1);
  deaf.connect("tcp://" + cluster.options.servers[0]);
  const auto send = [&](Message message, const Payload& payload) {
    message.header.set_job("deaf");
    message.SetPayload(payload);
    std::vector<zmq::message_t> frames = ToFrames(message);
    ASSERT_TRUE(TrySend(deaf, frames));
  };
  Message message;
  message.header.mutable_hello();
  send(message, Serialise(config.spec));
  message.header.mutable_values();
  const Payload zeros{std::vector<uint8_t>(kSize * sizeof(float))};
  for (uint64_t round = 0; round < 30; ++round) {
    message.header.set_round(round);
    send(message, zeros);
  }
  // The gauge also has the job's description, which is charged at 32 times its bytes.
  const uint64_t most_bytes = kLimit / 2 + 32 * config.spec.ByteSizeLong();
  await("thresher_refusals_total", most_bytes, [](double refusals) { return refusals > 0; });
  {
    Client other = cluster.Connect(0, {{"v", kSize}});
    EXPECT_OK(Step(other));
  }
  deaf.close();
  // The other job's values and means may not have gone yet.
  await("thresher_buffered_bytes", most_bytes + 2 * zeros.size(),
        [](double bytes) { return bytes == 0; });
}

// Runs one dense step of one value against a shard that echoes the values, after `spoil`.
absl::Status StepAgainst(const std::function<void(Message&)>& spoil) {
  zmq::context_t context;
  zmq::socket_t mock(context, zmq::socket_type::router);
  mock.set(zmq::sockopt::linger, 0);
  mock.bind("tcp://127.0.0.1:0");
  Cluster cluster(0, 1);
  cluster.options.servers = {mock.get(zmq::sockopt::last_endpoint)};
  cluster.options.method = "dense";
  Client client = cluster.Connect(0, {{"v", 1}});
  std::future<absl::Status> step = std::async(std::launch::async, Step, std::ref(client));
  while (step.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    std::vector<zmq::message_t> frames;
    if (!TryReceive(mock, frames)) continue;
    const Message request = FromFrames(std::span(frames).subspan(1)).value();
    Message reply;
    if (request.header.has_hello()) {
      reply.header.mutable_welcome()->set_roster_id(1);
    } else if (request.header.has_values()) {
      reply.header.mutable_result();
      reply.SetPayload(request.payload);
      spoil(reply);
    } else {
      continue;
    }
    frames.resize(1);
    for (zmq::message_t& frame : ToFrames(reply)) frames.push_back(std::move(frame));
    TrySend(mock, frames);
  }
  return step.get();
}

TEST(Replies, AreCheckedAsStrictlyAsRequests) {
  EXPECT_OK(StepAgainst([](Message&) {}));
  const std::vector<std::pair<std::function<void(Message&)>, std::string>> cases = {
      {[](Message& m) {
         m.SetPayload(Payload({0, 0, 0}));
       },
       "the result has 3 bytes"},
      {[](Message& m) {
         m.SetPayload(Payload({0x80, 0x7f}));
       },
       "holds Inf or NaN"},
      {[](Message& m) { m.header.set_payload_bytes(1U << 30); }, "announces 1073741824 bytes"},
      {[](Message& m) { m.header.set_version(9); }, "protocol version 9"},
      {[](Message& m) { m.header.mutable_hello(); }, "does not take messages of kind 10"},
      {[](Message& m) { m.header.mutable_chunk(); }, "chunk 0 of the result is not due"},
      {[](Message& m) { m.header.mutable_relay()->set_stage(99); }, "a relay of stage 99"},
      {[](Message& m) { m.header.mutable_refusal()->set_reason("\x1b[2J"); }, "?[2J"},
  };
  for (const auto& [spoil, cause] : cases) EXPECT_TRUE(FailsWith(StepAgainst(spoil), {cause}));
}

}  // namespace
}  // namespace thresher::test
