#include "worker/heartbeat.h"

#include <algorithm>

#include "common/framing.h"
#include "common/sockets.h"

namespace thresher {
namespace {

// Often enough that a busy worker soon finds a restarted shard, unless that would send a shard more
// than a thousand pulses a second.
absl::Duration IntervalOf(const Config& config) {
  const absl::Duration wanted = absl::Milliseconds(std::max(250U, config.shape.world_size()));
  return std::min(wanted, PatienceOf(config.spec) / 6);
}

}  // namespace

Heartbeat::Heartbeat(zmq::context_t& context, const Config& config, Message pulse)
    : context_(context),
      config_(config),
      interval_(IntervalOf(config)),
      pulse_(std::move(pulse)),
      news_(config.servers.size()) {
  for (const Endpoint& server : config.servers) {
    news_[lines_.size()].endpoint = server;
    lines_.emplace_back().link = std::make_unique<WatchedLink>(context, server);
    if (!server.address.IsNumeric()) lines_.back().lookup.Start(server.address);
  }
  // Most answers come at once. The others are picked up with a later pulse.
  const absl::Time deadline = MonotonicNow() + absl::Milliseconds(50);
  for (size_t shard = 0; shard < lines_.size(); ++shard) {
    const auto left = absl::ToChronoMilliseconds(deadline - MonotonicNow());
    if (const std::optional<Address> found = lines_[shard].lookup.Take(left)) Redial(shard, *found);
  }
}

void Heartbeat::Beat(absl::Time now) {
  const std::lock_guard lock(mutex_);
  has_news_ = true;
  for (size_t shard = 0; shard < lines_.size(); ++shard) Listen(lines_[shard], news_[shard]);
  if (now < next_beat()) return;
  // While this process was frozen it could hear nobody, so that time counts for little.
  const absl::Duration elapsed = std::min(now - std::exchange(last_beat_, now), 2 * interval_);
  for (size_t shard = 0; shard < lines_.size(); ++shard) {
    Line& line = lines_[shard];
    LinkNews& news = news_[shard];
    if (line.answered) news.silence += elapsed;
    // TCP takes many minutes to give up on a host that has vanished, and ZeroMQ never tries again
    // after some failures of the handshake.
    const bool rebuffed =
        news.stage == LinkStage::kHandshakeFailed || news.stage == LinkStage::kKeyRefused;
    const absl::Duration limit = std::max(PatienceOf(config_.spec) / 3, absl::Seconds(2));
    const Address address = line.lookup.Take().value_or(news.endpoint.address);
    if ((line.unheard += elapsed) > (rebuffed ? limit / 4 : limit) ||
        address.host != news.endpoint.address.host) {
      if (news.stage == LinkStage::kHandshakeFailed) ReadKeyAgain(shard);
      Redial(shard, address);
    }
    const Address& name = config_.servers[shard].address;
    if (!name.IsNumeric() && (news.stage != LinkStage::kUp || line.unheard > 3 * interval_)) {
      line.lookup.Start(name);
    }
    std::vector<zmq::message_t> frames = ToFrames(pulse_);
    TrySend(line.link->socket(), frames);
  }
}

std::vector<zmq::pollitem_t> Heartbeat::Items() const {
  std::vector<zmq::pollitem_t> items;
  for (const Line& line : lines_) items.push_back({line.link->socket().handle(), 0, ZMQ_POLLIN, 0});
  return items;
}

void Heartbeat::Tell(const wire::Effort& effort) {
  const std::lock_guard lock(mutex_);
  pulse_.header.set_round(effort.rounds());
  *pulse_.header.mutable_pulse()->mutable_effort() = effort;
}

std::vector<LinkNews> Heartbeat::TakeNews() {
  if (!has_news_.exchange(false)) return {};
  const std::lock_guard lock(mutex_);
  std::vector<LinkNews> taken = news_;
  for (LinkNews& news : news_) news.stranger = news.stale = false;
  return taken;
}

void Heartbeat::Redial(size_t shard, const Address& address) {
  LinkNews& news = news_[shard];
  news.endpoint.address = address;
  lines_[shard].link = std::make_unique<WatchedLink>(context_, news.endpoint, news.stage);
  lines_[shard].unheard = absl::ZeroDuration();
  news.stale = true;
  has_news_ = true;
}

void Heartbeat::ReadKeyAgain(size_t shard) {
  if (!news_[shard].endpoint.encrypted()) return;
  const auto keys = ReadServerKeys(config_.server_keys, lines_.size());
  if (keys.ok()) news_[shard].endpoint.server_key = (*keys)[shard];
}

void Heartbeat::Listen(Line& line, LinkNews& news) {
  news.stage = line.link->stage();
  for (std::vector<zmq::message_t> frames; TryReceive(line.link->socket(), frames);) {
    const absl::StatusOr<Message> reply = FromFrames(frames, /*max_bytes=*/0);
    if (!reply.ok()) continue;
    line.answered = true;
    line.unheard = news.silence = absl::ZeroDuration();
    news.stranger = reply->header.echo().stranger();
  }
}

}  // namespace thresher
