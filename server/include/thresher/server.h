// A shard, embedded in the calling process.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace spdlog {
class logger;
}

namespace thresher {

struct ServerOptions {
  // host:port. Port 0 picks a free one.
  std::string listen = "127.0.0.1:7470";
  // Where /metrics and /healthz are served. Empty for nowhere.
  std::string metrics_listen = {};

  // This shard's secret key, and the public keys of the clients that may connect. Each is keys as
  // text, or the path of a file. A file of allowed keys is read again every second.
  std::string key = {};
  std::string allowed_keys = {};
  // Whether all allowed keys count as one client, as where each rank has a key of its own.
  // Otherwise a key can see and join only its own jobs.
  bool keys_share_jobs = false;
  // With no keys, traffic is neither encrypted nor authenticated. Listening beyond loopback then
  // needs this consent.
  bool insecure = false;

  int max_jobs = 1024;
  // For the messages of all jobs; one job, and one message, may take half. 0 is half of the memory
  // of the machine or container.
  uint64_t max_buffered_bytes = 0;

  // How long a stopping shard goes on while workers are still collecting their last results.
  absl::Duration drain_timeout = absl::Seconds(300);
  // Null logs to standard error.
  std::shared_ptr<spdlog::logger> logger = {};

  // Public keys, as for `allowed_keys`, that can only follow and pull. They need `keys_share_jobs`.
  std::string follower_keys = {};
};

struct ServerHooks;

// Serves any number of jobs on a thread of its own, until it is destroyed.
class Server {
 public:
  // When this returns, workers can connect. Raises the process's soft limit on open files.
  static absl::StatusOr<Server> Start(const ServerOptions& options);
  // For thresher's own program, which runs a keeper and a page beside the shard.
  static absl::StatusOr<Server> Start(const ServerOptions& options, const ServerHooks& hooks);

  Server(Server&& other) noexcept;
  Server& operator=(Server&& other) noexcept;
  ~Server();

  // host:port as bound. The metrics address is empty if there is none.
  const std::string& address() const;
  const std::string& metrics_address() const;

 private:
  class Impl;
  // Leaves alone, in a forked child, what belongs to the parent.
  struct Deleter {
    void operator()(Impl* impl) const;
  };
  explicit Server(std::unique_ptr<Impl, Deleter> impl);

  std::unique_ptr<Impl, Deleter> impl_;
};

}  // namespace thresher
