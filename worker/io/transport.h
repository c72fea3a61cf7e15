// A worker's Connection to each shard.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zmq.hpp>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "worker/io/connection.h"

namespace thresher {

// Connects, and reconnects, in the background. Destruction gives what is still queued a moment to
// leave. Not thread-safe.
class Transport {
 public:
  // `context` outlives this. With `embedded`, a shard in this process is reached in memory. Such a
  // link cannot outlast a restart, but an embedded shard ends only with its rank. Throws
  // zmq::error_t, as Reopen and Receive do.
  Transport(zmq::context_t& context, std::span<const Endpoint> servers, bool embedded);
  ~Transport();

  // Gives up the connection and all that is queued on it, and makes a new one.
  void Reopen(uint32_t shard, const Endpoint& endpoint);

  // Closes every connection, as destruction does. Nothing is sent or received after this.
  void HangUp();

  // Queues the message, also while the shard cannot be reached.
  void Send(uint32_t shard, const Message& message);

  // Calls Connection::Receive for each shard, and replaces a connection that is broken.
  bool Receive(absl::FunctionRef<void(uint32_t, const absl::StatusOr<Message>&)> handle);
  // Sleeps until there is a message, `also` is ready, `timeout` has passed or a signal arrives.
  void Await(absl::Duration timeout, std::optional<zmq::pollitem_t> also = std::nullopt);
  // After Receive has found nothing: appends items that another thread may poll without a lock, and
  // that become ready when there may be a message.
  void AppendDoorbells(std::vector<zmq::pollitem_t>& items);

  // All the bytes sent and received so far.
  Traffic traffic() const { return traffic_; }

 private:
  zmq::context_t& context_;
  const bool embedded_;
  std::vector<std::shared_ptr<zmq::context_t>> local_contexts_;  // Outlive their sockets.
  std::vector<std::unique_ptr<Connection>> connections_;
  std::vector<zmq::pollitem_t> items_;
  Traffic traffic_;
};

}  // namespace thresher
