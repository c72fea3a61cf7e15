// The shard's ends of its workers' bundles. See common/net/bundle.h.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/net/bundle.h"
#include "server/shard_events.h"

namespace thresher {

// The rest of the shard knows a bundle as the connection that has opened it. Not thread-safe.
class Bundles {
 public:
  using Handler = absl::FunctionRef<void(const PeerId&, Frames&)>;

  // `router` outlives this. A bundle is closed if all would hold more than `limit_bytes`.
  Bundles(zmq::socket_t& router, uint64_t limit_bytes)
      : router_(router), limit_bytes_(limit_bytes) {}

  // Sends a message, in the peer's bundle if it has one. Returns whether it is still connected.
  bool Send(const PeerId& peer, Frames message);
  // Takes what has come from `peer` in an envelope, and hands over the messages that it completes.
  // `client` is as in JobId.
  void Take(const std::string& client, const PeerId& peer, const Envelope& envelope,
            std::span<zmq::message_t> frames, Handler handle);
  // Closes those that have lost a part, or whose worker has gone. Call it regularly.
  void Tick(absl::Time now);

  uint64_t held_bytes() const { return held_bytes_; }

 private:
  using Key = std::pair<std::string, uint64_t>;  // The client, and the bundle's id.
  struct Entry {
    Bundle bundle;
    std::vector<PeerId> lanes;  // The first has opened it.
  };

  bool SendOn(const PeerId& lane, Frames frames);
  void Tell(const PeerId& lane, Envelope::Kind kind, const Key& key);
  void TakePart(const Key& key, const Envelope& envelope, std::span<zmq::message_t> frames,
                Handler handle);
  void Close(const Key& key);

  zmq::socket_t& router_;
  const uint64_t limit_bytes_;
  std::map<Key, Entry> entries_;
  std::map<PeerId, Key> opened_by_;
  uint64_t held_bytes_ = 0;
  absl::Time next_probe_ = absl::InfinitePast();
};

}  // namespace thresher
