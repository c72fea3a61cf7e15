// The connections between the first rank of a site and each of the others.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <zmq.hpp>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "common/range.h"
#include "thresher/site.h"
#include "worker/site/packet.h"

namespace thresher {

// They are encrypted, and lose nothing. A thread sends heartbeats. Once a rank has gone or a wait
// has failed, the site is broken for good, and all ranks soon know that.
class SiteLinks {
 public:
  // Each is used by one thread at a time.
  enum Lane : uint8_t { kCalls, kPasses, kHeartbeats };

  // A rank that has been silent for `heartbeat_timeout` counts as gone.
  static absl::StatusOr<std::unique_ptr<SiteLinks>> Connect(const SiteOptions& options,
                                                            absl::Duration heartbeat_timeout);
  ~SiteLinks();

  // `rank` is 0, unless this is the first.
  void Send(Lane lane, uint32_t rank, const Packet& packet);
  // Asks keep_waiting() several times a second. An error from that breaks the site.
  absl::StatusOr<Packet> Receive(Lane lane, uint32_t rank,
                                 absl::FunctionRef<absl::Status()> keep_waiting);

  // These are thread-safe.
  absl::Status health();
  // Returns the first error that has broken the site.
  absl::Status Break(const absl::Status& error);
  // What the first rank's heartbeats carry: how many calls it has begun.
  std::atomic<uint64_t>& calls_begun() { return calls_begun_; }

 private:
  struct Peer {
    std::string identity;  // By which the first rank's socket knows it.
    std::deque<Packet> packets;
  };
  struct Socket {
    zmq::socket_t socket;
    std::vector<Peer> peers;  // By rank.
  };

  SiteLinks(const SiteOptions& options, absl::Duration heartbeat_timeout);
  // Returns what the others need to dial.
  absl::StatusOr<Packet> Listen(const std::string& host);
  absl::Status Dial(Packet& directions);
  absl::Status AwaitOthers();
  // Returns false if the first rank knows that the other has gone.
  bool TrySend(Lane lane, uint32_t rank, const Packet& packet);
  void Collect(Lane lane, absl::Duration wait);
  // The ranks that this one is linked to.
  Range peers() const { return rank_ == 0 ? Range{1, size_} : Range{0, 1}; }
  void Beat();

  const uint32_t rank_;
  const uint32_t size_;
  const absl::Duration heartbeat_timeout_;
  zmq::context_t context_;
  std::array<Socket, 3> lanes_;
  Mutex mutex_;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> calls_begun_ = 0;
  std::atomic<bool> closing_ = false;
  std::thread heartbeats_;
};

// The error for a rank of this site, of which `what` is said.
absl::Status RankOfSite(uint32_t rank, absl::string_view what);

}  // namespace thresher
