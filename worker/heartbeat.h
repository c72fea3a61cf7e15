// A worker's pulses. They have connections of their own, so that no long message holds them up.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "common/link.h"
#include "worker/config.h"
#include "worker/lookup.h"
#include "worker/session.h"

namespace thresher {

// TakeNews is for any thread, and the rest for one.
class Heartbeat {
 public:
  // `context` and `config` outlive this. Throws zmq::error_t, as Beat does.
  Heartbeat(zmq::context_t& context, const Config& config, Message pulse);

  // Reads the echoes, and sends a pulse to each shard if it is time.
  void Beat(absl::Time now, uint64_t round);
  absl::Time next_beat() const { return last_beat_ + interval_; }
  // Items that become ready with an echo.
  std::vector<zmq::pollitem_t> Items() const;

  // By shard, or empty if there is none.
  std::vector<LinkNews> TakeNews();

 private:
  struct Line {
    std::unique_ptr<WatchedLink> link;
    Lookup lookup;
    bool answered = false;
    absl::Duration unheard;  // Since the last echo, or since the link was made.
  };

  // Has both connections to the shard made again.
  void Redial(size_t shard, const Address& address);
  static void Listen(Line& line, LinkNews& news);

  zmq::context_t& context_;
  const Config& config_;
  const absl::Duration interval_;
  Message pulse_;
  std::vector<Line> lines_;
  absl::Time last_beat_ = absl::InfinitePast();

  std::atomic<bool> has_news_ = false;
  std::mutex mutex_;  // Guards news_.
  std::vector<LinkNews> news_;
};

}  // namespace thresher
