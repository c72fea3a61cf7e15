#include "worker/session/link_monitor.h"

#include <algorithm>

namespace thresher {

// Often enough that a busy worker soon finds a restarted shard, unless that would send a shard more
// than a thousand heartbeats a second.
absl::Duration HeartbeatInterval(const Config& config) {
  const absl::Duration wanted = absl::Milliseconds(std::max(250U, config.shape.world_size()));
  return std::min(wanted, SilenceLimit(config.spec) / 6);
}

LinkMonitor::LinkMonitor(const Config& config, uint32_t shard)
    : interval_(HeartbeatInterval(config)),
      redial_after_(std::max(SilenceLimit(config.spec) / 3, absl::Seconds(2))),
      news_{.reconnect_to = config.servers[shard]},
      patience_(
          std::min(std::max(SilenceLimit(config.spec), absl::Seconds(10)), config.timeout / 3)) {}

void LinkMonitor::NoteEcho(const wire::Echo& echo) {
  answered_ = true;
  unheard_ = news_.since_last_echo = absl::ZeroDuration();
  news_.unknown_to_shard = echo.stranger();
  watches_messages_ = echo.stranger() || echo.messages() != 0;
  if (std::exchange(messages_, echo.messages()) != echo.messages() || !watches_messages_) {
    quiet_ = absl::ZeroDuration();
    unanswered_.reset();
  }
  news_.must_ping = !unanswered_ && quiet_ > redial_after_;
}

// Queues only ever add to a round trip, so a longer one is believed by degrees.
void LinkMonitor::NoteRoundTrip(absl::Duration time) {
  const bool first = news_.round_trip == absl::ZeroDuration();
  news_.round_trip = first ? time : std::min(time, 1.01 * news_.round_trip);
}

void LinkMonitor::NoteRedial(const Endpoint& endpoint) {
  news_.reconnect_to = endpoint;
  news_.must_reconnect = true;
  unanswered_.reset();
  unheard_ = quiet_ = absl::ZeroDuration();
}

void LinkMonitor::Age(absl::Duration elapsed) {
  // While this process was frozen it could hear nobody, so that time counts for little.
  elapsed = std::min(elapsed, 2 * interval_);
  unheard_ += elapsed;
  quiet_ += elapsed;
  if (unanswered_ && unheard_ < 3 * interval_) *unanswered_ += elapsed;
  if (answered_) news_.since_last_echo += elapsed;
  if (unanswered_ <= patience_) return;
  // Only the connection for messages is made again. One long message on a slow link looks the same,
  // and must get through in the end, so the next wait is longer.
  news_.must_reconnect = true;
  patience_ *= 2;
  unanswered_.reset();
  quiet_ = absl::ZeroDuration();
}

// TCP takes many minutes to give up on a host that has vanished, and ZeroMQ never tries again after
// some failures of the handshake.
bool LinkMonitor::ShouldRedial() const {
  const bool rebuffed =
      news_.stage == LinkStage::kHandshakeFailed || news_.stage == LinkStage::kKeyRefused;
  return unheard_ > (rebuffed ? redial_after_ / 4 : redial_after_);
}

bool LinkMonitor::ShouldLookUp() const {
  return news_.stage != LinkStage::kUp || unheard_ > 3 * interval_;
}

LinkNews LinkMonitor::TakeNews() {
  LinkNews taken = news_;
  if (taken.must_ping) unanswered_ = absl::ZeroDuration();
  news_.unknown_to_shard = news_.must_ping = news_.must_reconnect = false;
  return taken;
}

}  // namespace thresher
