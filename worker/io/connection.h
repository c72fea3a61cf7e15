// A worker's way to one shard, for its messages: one connection, or on a long link a bundle.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <zmq.hpp>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/net/bundle.h"
#include "common/net/congestion.h"
#include "common/net/endpoint.h"
#include "common/wire/message.h"

namespace thresher {

struct Traffic {
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
};

// Connects, and reconnects, in the background. Not thread-safe.
class Connection {
 public:
  using Handler = absl::FunctionRef<void(const absl::StatusOr<Message>&)>;

  // `socket` leads to `endpoint`. Further lanes are made in `context`, up to `most_lanes` in all.
  // `context` and `traffic` outlive this.
  Connection(zmq::context_t& context, zmq::socket_t socket, Endpoint endpoint, uint32_t most_lanes,
             Traffic& traffic);

  const Endpoint& endpoint() const { return endpoint_; }
  std::vector<zmq::socket_t>& sockets() { return sockets_; }
  // Whether its bundle has lost a part, so that only a new Connection helps.
  bool broken() const { return broken_; }

  // Queues the message, also while the shard cannot be reached.
  void Send(const Message& message);
  // Reads each socket once, and hands over the messages that this completes. Returns whether there
  // was anything to read.
  bool Receive(Handler handle);
  // Opens the other lanes. Receive calls it once the first is busy enough.
  void Widen();

 private:
  bool SendOn(size_t socket, Frames& frames);
  void TakePlain(Handler handle);
  void TakeEnvelope(size_t socket, const Envelope& envelope, Handler handle);

  zmq::context_t& context_;
  const Endpoint endpoint_;
  const uint32_t most_lanes_;
  Traffic& traffic_;
  std::vector<zmq::socket_t> sockets_;
  std::vector<size_t> lanes_ = {0};  // The sockets that the shard knows to be in the bundle.
  WindowGauge gauge_;
  std::optional<Bundle> bundle_;
  bool opened_ = false;  // The shard has answered, and now sends in the bundle too.
  bool broken_ = false;
  Frames frames_;
};

}  // namespace thresher
