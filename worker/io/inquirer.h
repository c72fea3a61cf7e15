// Asking a shard about itself.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <zmq.hpp>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/net/link.h"
#include "common/net/url.h"
#include "proto/wire.pb.h"

namespace thresher {

absl::StatusOr<std::vector<Endpoint>> EndpointsOf(const Access& access);

class Inquirer {
 public:
  // `timeout` is for each call.
  Inquirer(const Endpoint& endpoint, absl::Duration timeout)
      : endpoint_(Resolved(endpoint)), timeout_(timeout), link_(context_, endpoint_) {}

  // Waits until the connection is up, or its handshake has failed. Returns how far it has got.
  LinkStage Connect();

  // What its ZeroMQ greeting names, "NULL" or "CURVE" for a shard. Nothing if it gives none.
  std::optional<std::string> AskMechanism();

  // Once it is up.
  absl::StatusOr<wire::ShardStatus> Ask(const wire::Inquiry& question = {});
  // Connect and Ask, with an error that says what to fix.
  absl::StatusOr<wire::ShardStatus> ConnectAndAsk(const wire::Inquiry& question = {});

 private:
  static Endpoint Resolved(Endpoint endpoint) {
    endpoint.address = endpoint.address.Resolve().value_or(endpoint.address);
    return endpoint;
  }

  const Endpoint endpoint_;
  const absl::Duration timeout_;
  zmq::context_t context_;
  WatchedLink link_;
};

}  // namespace thresher
