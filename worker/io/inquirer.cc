#include "worker/io/inquirer.h"

#include <array>

#include "common/faults.h"
#include "common/net/clock.h"
#include "common/net/framing.h"
#include "common/net/sockets.h"
#include "common/status.h"
#include "thresher/options.h"

namespace thresher {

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

// A socket's events do not tell a wrong key from another protocol, so this reads the bytes.
// ZeroMQ's RFC 23 gives them: a signature of 10, a version of 2, and the mechanism's name in 20.
std::optional<std::string> Inquirer::AskMechanism() {
  constexpr std::string_view kOpening("\xff\0\0\0\0\0\0\0\1\x7f\3", 11);
  constexpr size_t kNameAt = 12;
  constexpr size_t kNameBytes = 20;
  const absl::Time deadline = MonotonicNow() + timeout_;
  zmq::socket_t raw = MakeSocket(context_, zmq::socket_type::stream, endpoint_.address);
  raw.connect("tcp://" + endpoint_.address.ToString());
  std::array<zmq::pollitem_t, 1> readable = {{{raw.handle(), 0, ZMQ_POLLIN, 0}}};
  std::string greeting;
  bool connected = false;
  for (std::vector<zmq::message_t> frames; greeting.size() < kNameAt + kNameBytes;) {
    if (!TryReceive(raw, frames)) {
      if (MonotonicNow() >= deadline) return std::nullopt;
      Poll(readable, deadline - MonotonicNow());
    } else if (!frames[1].empty()) {
      greeting += frames[1].to_string();
      if (greeting[0] != kOpening[0]) return std::nullopt;
    } else {  // The connection has begun, or ended.
      if (std::exchange(connected, true)) return std::nullopt;
      frames[1].rebuild(kOpening.data(), kOpening.size());
      TrySend(raw, frames);
    }
  }
  const std::string name = greeting.substr(kNameAt, kNameBytes);
  return name.substr(0, name.find('\0'));
}

absl::StatusOr<wire::ShardStatus> Inquirer::Ask(const wire::Inquiry& question) {
  const absl::Time deadline = MonotonicNow() + timeout_;
  Message inquiry;
  *inquiry.header.mutable_inquiry() = question;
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

absl::StatusOr<wire::ShardStatus> Inquirer::ConnectAndAsk(const wire::Inquiry& question) {
  const LinkStage stage = Connect();
  if (stage == LinkStage::kUp) return Ask(question);
  return Blame(absl::UnavailableError(endpoint_.Diagnose(stage)),
               {stage == LinkStage::kKeyRefused ? Cause::kKeyRefused : Cause::kShardUnreachable});
}

}  // namespace thresher
