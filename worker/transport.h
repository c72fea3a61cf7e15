// A worker's connections, one to each shard.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <zmq.hpp>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "common/message.h"

namespace thresher {

// Connects, and reconnects, in the background. Destruction gives what is still queued a moment to
// leave. Not thread-safe.
class Transport {
 public:
  static absl::StatusOr<std::unique_ptr<Transport>> Connect(std::span<const Address> servers);

  // Queues the message, also while the shard cannot be reached.
  void Send(uint32_t shard, const Message& message);

  // Hands over at most one message from each shard. Returns whether there was any.
  bool Receive(absl::FunctionRef<void(uint32_t, const absl::StatusOr<Message>&)> handle);
  // Sleeps until there is a message, `timeout` has passed or a signal arrives.
  void Await(absl::Duration timeout);

  struct Traffic {
    uint64_t sent_bytes = 0;
    uint64_t received_bytes = 0;
  };
  // Since the last call.
  Traffic TakeTraffic() { return std::exchange(traffic_, {}); }

 private:
  Transport() = default;

  zmq::context_t context_;
  std::vector<zmq::socket_t> sockets_;
  std::vector<zmq::pollitem_t> items_;
  std::vector<zmq::message_t> frames_;
  Traffic traffic_;
};

}  // namespace thresher
