// A shard's whole protocol logic: routes each message to its lobby or job.
#pragma once

#include <list>
#include <map>
#include <string>

#include "absl/time/time.h"
#include "server/job.h"
#include "server/lobby.h"
#include "server/shard_events.h"

namespace thresher {

// Does no I/O and reads no clock. Nothing that a peer sends can stop it. Not thread-safe.
class Shard {
 public:
  explicit Shard(ShardEvents events) : events_(events) {}

  void Handle(const PeerId& peer, const Message& message, absl::Time now);

  // Judges conflicts that have stood long enough and forgets deserted jobs.
  void Tick(absl::Time now);
  bool idle() const { return names_.empty(); }
  // When Tick is next due.
  absl::Time next_tick() const { return idle() ? absl::InfiniteFuture() : next_tick_; }

 private:
  using Key = std::pair<std::string, std::string>;  // Job name and run id.

  // A new run may form, and start, while the survivors of an old one are still connected.
  struct Runs {
    explicit Runs(ShardEvents events) : lobby(events) {}
    // Drops deserted jobs. Returns whether nothing is left.
    bool Prune(absl::Time now);

    Lobby lobby;
    std::list<Job> jobs;
  };

  void HandleHello(const Key& key, const PeerId& peer, const Message& hello, absl::Time now);
  // Returns false if the peer is a stranger.
  bool Route(Runs& runs, const PeerId& peer, const Message& message, absl::Time now) const;
  // Starts a job that is ready.
  void Settle(const Key& key, Runs& runs, absl::Time now);

  ShardEvents events_;
  std::map<Key, Runs> names_;
  absl::Time next_tick_ = absl::InfinitePast();
  absl::Time next_sweep_ = absl::InfinitePast();
};

}  // namespace thresher
