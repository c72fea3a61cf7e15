#include "worker/transport.h"

#include "common/framing.h"
#include "common/sockets.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr int kLingerMilliseconds = 500;
// Attempts are short and frequent, and each looks the name up again.
constexpr int kConnectTimeoutMilliseconds = 5000;
constexpr int kReconnectMilliseconds = 100;

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> Transport::Connect(std::span<const Address> servers) {
  std::unique_ptr<Transport> transport(new Transport());
  for (const Address& server : servers) {
    try {
      zmq::socket_t socket = MakeSocket(transport->context_, zmq::socket_type::dealer, server);
      socket.set(zmq::sockopt::immediate, false);
      // The protocol bounds the queue: two rounds' messages, and queries until the deadline.
      socket.set(zmq::sockopt::sndhwm, 0);
      socket.set(zmq::sockopt::linger, kLingerMilliseconds);
      socket.set(zmq::sockopt::connect_timeout, kConnectTimeoutMilliseconds);
      socket.set(zmq::sockopt::reconnect_ivl, kReconnectMilliseconds);
      socket.connect("tcp://" + server.ToString());
      transport->items_.push_back({socket.handle(), 0, ZMQ_POLLIN, 0});
      transport->sockets_.push_back(std::move(socket));
    } catch (const zmq::error_t& error) {
      return absl::UnavailableError(
          absl::StrFormat("cannot open a socket to %s: %s", server.ToString(), error.what()));
    }
  }
  return transport;
}

void Transport::Send(uint32_t shard, const Message& message) {
  std::vector<zmq::message_t> frames = ToFrames(message);
  const uint64_t size_bytes = WireBytes(frames);
  if (TrySend(sockets_[shard], frames)) traffic_.sent_bytes += size_bytes;
}

bool Transport::Receive(absl::FunctionRef<void(uint32_t, const absl::StatusOr<Message>&)> handle) {
  bool any = false;
  for (uint32_t shard = 0; shard < sockets_.size(); ++shard) {
    if (!TryReceive(sockets_[shard], frames_)) continue;
    any = true;
    traffic_.received_bytes += WireBytes(frames_);
    const absl::StatusOr<Message> message = FromFrames(frames_);
    frames_.clear();
    handle(shard, message);
  }
  return any;
}

void Transport::Await(absl::Duration timeout) { Poll(items_, timeout); }

}  // namespace thresher
