#include "worker/io/transport.h"

#include "common/job/limits.h"
#include "common/net/link.h"
#include "common/net/local_shards.h"
#include "common/net/sockets.h"

namespace thresher {
namespace {

constexpr int kLingerMilliseconds = 500;

}  // namespace

Transport::Transport(zmq::context_t& context, std::span<const Endpoint> servers, bool embedded)
    : context_(context), embedded_(embedded), connections_(servers.size()) {
  for (uint32_t shard = 0; shard < servers.size(); ++shard) Reopen(shard, servers[shard]);
}

Transport::~Transport() { HangUp(); }

void Transport::HangUp() {
  for (const std::unique_ptr<Connection>& connection : connections_) {
    for (zmq::socket_t& socket : connection->sockets()) {
      zmq_setsockopt(socket.handle(), ZMQ_LINGER, &kLingerMilliseconds,
                     sizeof(kLingerMilliseconds));
    }
  }
  connections_.clear();
}

void Transport::Reopen(uint32_t shard, const Endpoint& endpoint) {
  std::optional<LocalLink> local = embedded_ ? DialLocally(endpoint) : std::nullopt;
  if (local) local_contexts_.push_back(local->context);
  zmq::socket_t socket = local ? std::move(local->socket) : Dial(context_, endpoint, shard);
  connections_[shard] =
      std::make_unique<Connection>(context_, std::move(socket), endpoint,
                                   MostLanes(static_cast<uint32_t>(connections_.size())), traffic_);
}

void Transport::Send(uint32_t shard, const Message& message) {
  if (!connections_.empty()) connections_[shard]->Send(message);
}

bool Transport::Receive(absl::FunctionRef<void(uint32_t, const absl::StatusOr<Message>&)> handle) {
  bool any = false;
  for (uint32_t shard = 0; shard < connections_.size(); ++shard) {
    Connection& connection = *connections_[shard];
    any |= connection.Receive([&](const auto& message) { handle(shard, message); });
    if (connection.broken()) Reopen(shard, connection.endpoint());
  }
  return any;
}

void Transport::Await(absl::Duration timeout, std::optional<zmq::pollitem_t> also) {
  items_.clear();
  for (const std::unique_ptr<Connection>& connection : connections_) {
    for (zmq::socket_t& socket : connection->sockets()) {
      items_.push_back({socket.handle(), 0, ZMQ_POLLIN, 0});
    }
  }
  if (also) items_.push_back(*also);
  Poll(items_, timeout);
}

void Transport::AppendDoorbells(std::vector<zmq::pollitem_t>& items) {
  for (const std::unique_ptr<Connection>& connection : connections_) {
    for (const zmq::socket_t& socket : connection->sockets()) {
      items.push_back({nullptr, socket.get(zmq::sockopt::fd), ZMQ_POLLIN, 0});
    }
  }
}

}  // namespace thresher
