#include "server/io/gate.h"

#include <array>
#include <vector>

#include "common/faults.h"
#include "common/net/key_text.h"
#include "common/net/local_shards.h"
#include "common/net/sockets.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr absl::Duration kReloadInterval = absl::Seconds(1);

// The frames of a request, in ZeroMQ's RFC 27.
constexpr size_t kRequestId = 1;
constexpr size_t kAddress = 3;
constexpr size_t kClientKey = 6;

absl::StatusOr<std::set<std::string>> ReadList(const std::string& source) {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<std::string> keys,
                            ReadPublicKeys("allowed_keys", source));
  return std::set(keys.begin(), keys.end());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gate>> Gate::Guard(zmq::context_t& context, zmq::socket_t& router,
                                                  const ServerOptions& options) {
  if (options.key.empty() || options.allowed_keys.empty()) {
    return Invalid("encryption needs both key and allowed_keys, and only one of them is set");
  }
  THRESHER_ASSIGN_OR_RETURN(const std::string secret, ReadSecretKey("key", options.key));
  THRESHER_ASSIGN_OR_RETURN(std::set<std::string> allowed, ReadList(options.allowed_keys));
  router.set(zmq::sockopt::curve_server, true);
  router.set(zmq::sockopt::curve_secretkey, secret);
  router.set(zmq::sockopt::zap_domain, "thresher");
  std::unique_ptr<Gate> gate(new Gate(context, options, PublicKeyOf(secret), std::move(allowed)));
  if (options.follower_keys.empty()) return gate;
  if (!options.keys_share_jobs) return Invalid("follower_keys needs keys_share_jobs");
  THRESHER_ASSIGN_OR_RETURN(const auto keys,
                            ReadPublicKeys("follower_keys", options.follower_keys));
  gate->followers_ = {keys.begin(), keys.end()};
  return gate;
}

Gate::Gate(zmq::context_t& context, const ServerOptions& options, std::string public_key,
           std::set<std::string> allowed)
    : log_(options.logger),
      source_(options.allowed_keys),
      one_client_(options.keys_share_jobs),
      public_key_(std::move(public_key)),
      requests_(context, zmq::socket_type::rep),
      allowed_(std::move(allowed)) {
  requests_.set(zmq::sockopt::linger, 0);
  requests_.bind("inproc://zeromq.zap.01");
}

int Gate::Attend(absl::Time now) {
  if (now >= next_reload_) {
    next_reload_ = now + kReloadInterval;
    Reload();
  }
  int num_denied = 0;
  for (std::vector<zmq::message_t> request; TryReceive(requests_, request);) {
    const std::string key = request.size() > kClientKey ? request[kClientKey].to_string() : "";
    const bool allowed = Admits(key);
    if (!allowed) {
      ++num_denied;
      Warn(absl::StrFormat("turned away %s, whose key %s is not allowed",
                           request[kAddress].to_string(), Fingerprint(key)));
    }
    const std::string id = absl::BytesToHexString(key);
    std::array<zmq::message_t, 6> reply = {zmq::message_t("1.0", 3),
                                           std::move(request[kRequestId]),
                                           zmq::message_t(allowed ? "200" : "400", 3),
                                           zmq::message_t(),
                                           zmq::message_t(id.data(), id.size()),
                                           zmq::message_t()};
    TrySend(requests_, reply);
  }
  return num_denied;
}

absl::StatusOr<Sender> Gate::SenderOf(const std::string& peer, zmq::message_t& frame) const {
  const char* id = zmq_msg_gets(frame.handle(), "User-Id");
  // ZeroMQ marks every frame that has come over the network.
  const std::string key = id == nullptr ? KeyOfLocalPeer(peer) : KeyFromHex(id);
  if (Admits(key)) {
    return Sender{one_client_ ? "" : key,
                  {.train = allowed_.contains(key), .keep = key == public_key_}};
  }
  return Blame(absl::PermissionDeniedError(absl::StrCat("the key ", Fingerprint(key),
                                                        " is no longer allowed at this shard")),
               {Cause::kKeyRefused});
}

bool Gate::Admits(const std::string& key) const {
  return allowed_.contains(key) || followers_.contains(key) || key == public_key_;
}

// A key goes only once two readings in a row lack it: one may have caught the file half written.
void Gate::Reload() {
  const absl::StatusOr<std::set<std::string>> read = ReadList(source_);
  if (!read.ok())
    return Warn(absl::StrCat(read.status().message(), "; keeping the list as it was"));
  std::set<std::string> next = *read;
  next.merge(last_read_);
  last_read_ = *read;
  if (next == allowed_) return;
  allowed_ = std::move(next);
  log_.Info(absl::StrCat("the number of allowed keys is now ", allowed_.size()));
}

void Gate::Warn(const std::string& text) {
  if (std::exchange(last_warning_, text) != text) log_.Warn(text);
}

}  // namespace thresher
