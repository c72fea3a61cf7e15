#include "cli/inquiry.h"

#include <array>

#include "common/framing.h"
#include "common/sockets.h"
#include "common/status.h"
#include "thresher/options.h"

namespace thresher::cli {

absl::StatusOr<std::vector<Endpoint>> EndpointsOf(const Access& access) {
  const std::vector<std::string> servers = SplitServers(access.servers);
  if (servers.empty()) return Invalid("servers is empty; expected host:port for each shard");
  return Endpoint::FromOptions(servers, access.key, access.server_keys);
}

LinkStage Inquirer::Connect() {
  const absl::Time deadline = MonotonicNow() + timeout_;
  std::array<zmq::pollitem_t, 1> writable = {{{link_.socket().handle(), 0, ZMQ_POLLOUT, 0}}};
  while (link_.stage() <= LinkStage::kGreeting && MonotonicNow() < deadline) {
    Poll(writable, absl::Milliseconds(20));
  }
  return link_.stage();
}

absl::StatusOr<wire::ShardStatus> Inquirer::Ask() {
  const absl::Time deadline = MonotonicNow() + timeout_;
  Message inquiry;
  inquiry.header.mutable_inquiry();
  std::vector<zmq::message_t> frames = ToFrames(inquiry);
  std::array<zmq::pollitem_t, 1> item = {{{link_.socket().handle(), 0, ZMQ_POLLOUT, 0}}};
  Poll(item, timeout_);
  TrySend(link_.socket(), frames);
  item[0].events = ZMQ_POLLIN;
  while (!TryReceive(link_.socket(), frames)) {
    if (MonotonicNow() >= deadline)
      return absl::UnavailableError(endpoint_.Diagnose(link_.stage()));
    Poll(item, deadline - MonotonicNow());
  }
  const absl::StatusOr<Message> reply = FromFrames(frames);
  if (reply.ok() && reply->header.has_refusal()) return RefusalError(reply->header.refusal());
  wire::ShardStatus status;
  if (!reply.ok() || !reply->header.has_report() || !Parse(reply->payload, status)) {
    return absl::UnavailableError("it speaks ZeroMQ, but is not a thresher shard of this version");
  }
  return status;
}

}  // namespace thresher::cli
