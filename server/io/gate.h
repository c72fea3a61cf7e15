// Decides which keys may connect: ZeroMQ's authentication handler, and the list behind it.
#pragma once

#include <memory>
#include <set>
#include <string>

#include <zmq.hpp>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/log.h"
#include "server/shard_events.h"
#include "thresher/server.h"

namespace thresher {

struct Sender {
  std::string client;  // As in JobId.
  Rights rights;
};

// Beside those on the lists it admits the shard's own key, which its keeper has. Not thread-safe.
class Gate {
 public:
  // Makes `router`, which is not yet bound, take only encrypted connections from allowed keys.
  static absl::StatusOr<std::unique_ptr<Gate>> Guard(zmq::context_t& context, zmq::socket_t& router,
                                                     const ServerOptions& options);

  // Readable while a handshake waits for Attend.
  zmq::socket_t& requests() { return requests_; }

  // Reads the list again if that is due, and answers handshakes. Returns how many it turned away.
  int Attend(absl::Time now);
  absl::Time next_reload() const { return next_reload_; }

  // Fails if the key that sent the frame has since been taken off the list.
  absl::StatusOr<Sender> SenderOf(const std::string& peer, zmq::message_t& frame) const;

  // The shard's own public key, as raw bytes.
  const std::string& public_key() const { return public_key_; }

 private:
  Gate(zmq::context_t& context, const ServerOptions& options, std::string public_key,
       std::set<std::string> allowed);

  bool Admits(const std::string& key) const;
  void Reload();
  // Logs `text` unless it was the last one.
  void Warn(const std::string& text);

  const Log log_;
  const std::string source_;
  const bool one_client_;
  const std::string public_key_;
  zmq::socket_t requests_;
  std::set<std::string> allowed_;
  std::set<std::string> followers_;
  std::set<std::string> last_read_;
  absl::Time next_reload_ = absl::InfinitePast();
  std::string last_warning_;
};

}  // namespace thresher
