// The sockets around a Subscription.
#pragma once

#include <cstdint>
#include <vector>

#include <zmq.hpp>

#include "worker/follow/subscription.h"
#include "worker/io/lookup.h"
#include "worker/io/transport.h"

namespace thresher {

// One thread makes all calls. Each throws zmq::error_t.
class FollowerLink {
 public:
  using Handler = absl::FunctionRef<void(uint32_t shard, const Message&)>;

  // With `embedded`, a shard in this process is reached in memory.
  FollowerLink(std::vector<Endpoint> servers, bool embedded);

  // Hands over the messages that have come, but not so many that nothing else gets done.
  void Receive(Handler handle);
  // Sends the subscription's outbox, and connects anew to shards that have gone silent.
  void Send(Subscription& subscription);
  // Until there is a message, or that time has come. It is never long.
  void Await(absl::Time time);

 private:
  struct Shard {
    Endpoint endpoint;
    Lookup lookup = {};
    absl::Time redial_at = absl::InfinitePast();
  };

  zmq::context_t context_;
  Transport transport_;
  std::vector<Shard> shards_;
};

}  // namespace thresher
