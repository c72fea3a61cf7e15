// What a worker makes of a shard's echoes and of its welcome.
#include "tests/support/matchers.h"
#include "tests/support/simulation.h"
#include "worker/session/link_monitor.h"

namespace thresher::test {
namespace {

constexpr absl::Duration kHeartbeat = absl::Milliseconds(250);

Config OneShardConfig() {
  ClientOptions options;
  options.servers = {"shard:1"};
  return Config::Create(options, {{"v", 1}}).value();
}

absl::Duration TimeUntilRedial(LinkMonitor& monitor) {
  absl::Duration time;
  for (; !monitor.ShouldRedial() && time < absl::Hours(1); time += kHeartbeat)
    monitor.Age(kHeartbeat);
  return time;
}

TEST(LinkMonitor, RedialsASilentShardAndSoonerOneThatRebuffs) {
  LinkMonitor monitor(OneShardConfig(), 0);
  monitor.NoteStage(LinkStage::kUp);
  EXPECT_EQ(TimeUntilRedial(monitor), absl::Seconds(8) + kHeartbeat);
  monitor.NoteRedial(monitor.news().reconnect_to);
  EXPECT_TRUE(monitor.TakeNews().must_reconnect);
  EXPECT_FALSE(monitor.TakeNews().must_reconnect);
  monitor.NoteStage(LinkStage::kHandshakeFailed);
  EXPECT_EQ(TimeUntilRedial(monitor), absl::Seconds(2) + kHeartbeat);
}

TEST(LinkMonitor, CountsSilenceFromTheFirstEchoAndWhileItRuns) {
  LinkMonitor monitor(OneShardConfig(), 0);
  monitor.NoteStage(LinkStage::kUp);
  monitor.Age(kHeartbeat);
  EXPECT_EQ(monitor.news().since_last_echo, absl::ZeroDuration());
  monitor.NoteEcho({});
  monitor.Age(absl::Hours(1));
  EXPECT_EQ(monitor.news().since_last_echo, 2 * kHeartbeat);
  EXPECT_FALSE(monitor.ShouldLookUp());
  monitor.Age(2 * kHeartbeat);
  EXPECT_TRUE(monitor.ShouldLookUp());
  monitor.NoteRedial(monitor.news().reconnect_to);
  EXPECT_EQ(monitor.news().since_last_echo, 4 * kHeartbeat);
}

// A NAT can drop one of a worker's two connections, and tell neither end.
TEST(LinkMonitor, DialsAgainIfOnlyHeartbeatsGetThrough) {
  for (const bool elastic : {false, true}) {
    ClientOptions options;
    options.job = "nat";
    options.world_size = 2;
    options.elastic = elastic;
    Simulation job(options, 2, {{"w", 100}}, /*seed=*/1);
    for (uint32_t shard = 0; shard < 2; ++shard) {
      Vectors gradients = {Noise(100, 1), Noise(100, 2)};
      job.Step(gradients);
      job.SeverMessages(shard, /*rank=*/1);
      const absl::Time start = job.now();
      EXPECT_EQ(job.Step(gradients)[0].workers, 2);
      EXPECT_LT(job.now() - start, absl::Seconds(elastic ? 15 : 35));
    }
  }
}

}  // namespace
}  // namespace thresher::test
