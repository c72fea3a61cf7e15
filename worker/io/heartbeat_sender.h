// A worker's heartbeats. They have connections of their own, so that no long message holds them up.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "common/job/logged.h"
#include "common/mutex.h"
#include "common/net/link.h"
#include "worker/config.h"
#include "worker/io/lookup.h"
#include "worker/session/link_monitor.h"

namespace thresher {

// The sockets and lookups around each shard's LinkMonitor.
// Any thread may call TakeNews, Tell, AddLogged and TakeLogged. Other calls come from one thread.
class HeartbeatSender {
 public:
  // `context` and `config` outlive this. Throws zmq::error_t, as Beat does.
  HeartbeatSender(zmq::context_t& context, const Config& config, Message heartbeat);

  // Reads the echoes, and sends a heartbeat to each shard if it is time.
  void Beat(absl::Time now);
  absl::Time next_beat() const { return last_beat_ + interval_; }
  // Items that become ready with an echo.
  std::vector<zmq::pollitem_t> Items() const;

  // Closes the connections. Beat may not be called again.
  void HangUp() {
    for (Line& line : lines_) line.link.reset();
  }

  // Sets what later heartbeats carry.
  void Tell(uint64_t round, const wire::PhaseTotals& phase_totals);
  // For the next heartbeat to the lead shard. Returns false if there are too many names.
  bool AddLogged(const std::string& name, double value);
  // What no heartbeat has carried yet.
  std::vector<wire::Logged> TakeLogged();

  // Each shard's news, or an empty list if nothing has happened since the last call.
  std::vector<LinkNews> TakeNews();

 private:
  struct Line {
    std::unique_ptr<WatchedLink> link;
    Lookup lookup;
  };

  void Listen(size_t shard) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Looks the shard's name up and redials, as far as its monitor asks for that.
  void Mend(size_t shard) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Has both connections to the shard made again.
  void Redial(size_t shard, const Address& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  zmq::context_t& context_;
  const Config& config_;
  const absl::Duration interval_;
  std::vector<Line> lines_;
  absl::Time last_beat_ = absl::InfinitePast();

  std::atomic<bool> has_news_ = false;
  Mutex mutex_;
  Message heartbeat_ ABSL_GUARDED_BY(mutex_);
  LoggedMeans logged_ ABSL_GUARDED_BY(mutex_);
  std::vector<LinkMonitor> monitors_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace thresher
