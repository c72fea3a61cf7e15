#include "worker/io/heartbeat_sender.h"

#include <algorithm>

#include "common/net/clock.h"
#include "common/net/framing.h"
#include "common/net/sockets.h"

namespace thresher {

HeartbeatSender::HeartbeatSender(zmq::context_t& context, const Config& config, Message heartbeat)
    : context_(context),
      config_(config),
      interval_(HeartbeatInterval(config)),
      heartbeat_(std::move(heartbeat)) {
  for (uint32_t shard = 0; const Endpoint& server : config.servers) {
    monitors_.emplace_back(config, shard++);
    lines_.emplace_back().link = std::make_unique<WatchedLink>(context, server);
    if (!server.address.IsNumeric()) lines_.back().lookup.Start(server.address);
  }
  // Most answers come at once. The others are picked up with a later heartbeat.
  const absl::Time deadline = MonotonicNow() + absl::Milliseconds(50);
  for (size_t shard = 0; shard < lines_.size(); ++shard) {
    const auto left = absl::ToChronoMilliseconds(deadline - MonotonicNow());
    if (const std::optional<Address> found = lines_[shard].lookup.Take(left)) Redial(shard, *found);
  }
}

void HeartbeatSender::Beat(absl::Time now) {
  const MutexLock lock(mutex_);
  has_news_ = true;
  for (size_t shard = 0; shard < lines_.size(); ++shard) Listen(shard);
  if (now < next_beat()) return;
  const absl::Duration elapsed = now - std::exchange(last_beat_, now);
  heartbeat_.header.mutable_heartbeat()->set_sent_at(
      static_cast<uint64_t>(absl::ToUnixMicros(now)));
  for (size_t shard = 0; shard < lines_.size(); ++shard) {
    monitors_[shard].Age(elapsed);
    Mend(shard);
    auto& logged = *heartbeat_.header.mutable_heartbeat()->mutable_logged();
    if (shard == config_.shape.lead_shard()) UpdateLogged(logged_.Take(), logged);
    std::vector<zmq::message_t> frames = ToFrames(heartbeat_);
    logged.Clear();
    TrySend(lines_[shard].link->socket(), frames);
  }
}

std::vector<zmq::pollitem_t> HeartbeatSender::Items() const {
  std::vector<zmq::pollitem_t> items;
  for (const Line& line : lines_) items.push_back({line.link->socket().handle(), 0, ZMQ_POLLIN, 0});
  return items;
}

void HeartbeatSender::Tell(uint64_t round, const wire::PhaseTotals& phase_totals) {
  const MutexLock lock(mutex_);
  heartbeat_.header.set_round(round);
  *heartbeat_.header.mutable_heartbeat()->mutable_phase_totals() = phase_totals;
}

bool HeartbeatSender::AddLogged(const std::string& name, double value) {
  const MutexLock lock(mutex_);
  logged_.Add(name, value);
  return logged_.HasRoomFor(name);
}

std::vector<wire::Logged> HeartbeatSender::TakeLogged() {
  const MutexLock lock(mutex_);
  return logged_.Take();
}

std::vector<LinkNews> HeartbeatSender::TakeNews() {
  if (!has_news_.exchange(false)) return {};
  const MutexLock lock(mutex_);
  std::vector<LinkNews> taken(monitors_.size());
  std::ranges::transform(monitors_, taken.begin(), &LinkMonitor::TakeNews);
  return taken;
}

void HeartbeatSender::Listen(size_t shard) {
  WatchedLink& link = *lines_[shard].link;
  monitors_[shard].NoteStage(link.stage());
  for (std::vector<zmq::message_t> frames; TryReceive(link.socket(), frames);) {
    const absl::StatusOr<Message> reply = FromFrames(frames, /*max_bytes=*/0);
    if (!reply.ok()) continue;
    const wire::Echo& echo = reply->header.echo();
    monitors_[shard].NoteEcho(echo);
    const absl::Time sent = absl::FromUnixMicros(static_cast<int64_t>(echo.sent_at()));
    if (echo.sent_at() != 0) monitors_[shard].NoteRoundTrip(MonotonicNow() - sent);
  }
}

void HeartbeatSender::Mend(size_t shard) {
  const LinkMonitor& monitor = monitors_[shard];
  Lookup& lookup = lines_[shard].lookup;
  const Address& dialled = monitor.news().reconnect_to.address;
  const Address address = lookup.Take().value_or(dialled);
  if (monitor.ShouldRedial() || address.host != dialled.host) Redial(shard, address);
  const Address& name = config_.servers[shard].address;
  if (!name.IsNumeric() && monitor.ShouldLookUp()) lookup.Start(name);
}

void HeartbeatSender::Redial(size_t shard, const Address& address) {
  const LinkStage stage = monitors_[shard].news().stage;
  Endpoint endpoint = monitors_[shard].news().reconnect_to;
  endpoint.address = address;
  // The shard may have come back with another key.
  if (stage == LinkStage::kHandshakeFailed && endpoint.encrypted()) {
    const auto keys = ReadServerKeys(config_.server_keys, lines_.size());
    if (keys.ok()) endpoint.server_key = (*keys)[shard];
  }
  lines_[shard].link = std::make_unique<WatchedLink>(context_, endpoint, stage);
  monitors_[shard].NoteRedial(endpoint);
  has_news_ = true;
}

}  // namespace thresher
