#include "worker/io/follower_link.h"

#include "common/job/limits.h"
#include "common/net/clock.h"
#include "common/net/sockets.h"

namespace thresher {
namespace {

constexpr int kMaxSockets = 2 * (kMaxShards + kMaxLanesOfWorker);
constexpr int kMostReadsAtOnce = 64;
constexpr absl::Duration kLongestNap = absl::Milliseconds(20);
// TCP takes many minutes to give up on a host that has vanished.
constexpr absl::Duration kRedialAfter = absl::Seconds(5);

}  // namespace

FollowerLink::FollowerLink(std::vector<Endpoint> servers, bool embedded)
    : context_(IoThreadsFor(servers.size()), kMaxSockets), transport_(context_, servers, embedded) {
  for (Endpoint& server : servers) {
    Shard& shard = shards_.emplace_back(Shard{std::move(server)});
    if (shard.endpoint.address.IsNumeric()) shard.redial_at = MonotonicNow() + kRedialAfter;
  }
}

void FollowerLink::Receive(Handler handle) {
  const auto take = [&](uint32_t shard, const absl::StatusOr<Message>& message) {
    if (message.ok()) handle(shard, *message);
  };
  for (int reads = 0; reads < kMostReadsAtOnce && transport_.Receive(take); ++reads) continue;
}

void FollowerLink::Send(Subscription& subscription) {
  const absl::Time now = MonotonicNow();
  for (uint32_t number = 0; number < shards_.size(); ++number) {
    Shard& shard = shards_[number];
    if (!subscription.IsUp(number) && now >= shard.redial_at)
      shard.lookup.Start(shard.endpoint.address);
    if (subscription.IsUp(number) || now >= shard.redial_at) shard.redial_at = now + kRedialAfter;
    if (const std::optional<Address> found = shard.lookup.Take()) {
      Endpoint resolved = shard.endpoint;
      resolved.address = *found;
      transport_.Reopen(number, resolved);
    }
  }
  for (const Outgoing& out : subscription.outbox()) transport_.Send(out.shard, out.message);
  subscription.outbox().clear();
}

void FollowerLink::Await(absl::Time time) {
  transport_.Await(std::min(time - MonotonicNow(), kLongestNap));
}

}  // namespace thresher
