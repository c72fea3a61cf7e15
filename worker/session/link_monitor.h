// What a worker concludes from one shard's echoes, and from their absence.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "worker/config.h"
#include "worker/session/session.h"

namespace thresher {

absl::Duration HeartbeatInterval(const Config& config);

// Does no I/O and reads no clock.
class LinkMonitor {
 public:
  LinkMonitor(const Config& config, uint32_t shard);

  void NoteStage(LinkStage stage) { news_.stage = stage; }
  void NoteEcho(const wire::Echo& echo);
  // From a heartbeat to its echo.
  void NoteRoundTrip(absl::Duration time);
  // Both connections are being made again, to `endpoint`.
  void NoteRedial(const Endpoint& endpoint);
  // Counts silence. Call it at each heartbeat, with the time since the one before.
  void Age(absl::Duration elapsed);

  // Whether the connections are to be given up and made again.
  bool ShouldRedial() const;
  // Whether the shard may have moved to another address.
  bool ShouldLookUp() const;

  const LinkNews& news() const { return news_; }
  // Returns news(), and clears what asks for an action, so that each is taken once.
  LinkNews TakeNews();

 private:
  absl::Duration interval_;
  absl::Duration redial_after_;
  LinkNews news_;
  bool answered_ = false;
  absl::Duration unheard_;  // Since the last echo, or since the connections were made.

  // A NAT can drop the connection for messages, and keep the one for heartbeats. That shows as a
  // count in the echoes that stands still, although the worker has sent something.
  uint64_t messages_ = 0;
  bool watches_messages_ = false;
  absl::Duration quiet_;                      // Since the count has changed.
  std::optional<absl::Duration> unanswered_;  // Since a ping that the count has yet to show.
  absl::Duration patience_;
};

}  // namespace thresher
