// A shard, embedded in the calling process.
#pragma once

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
  // Where Prometheus can scrape /metrics. Empty for nowhere.
  std::string metrics_listen;
  // Traffic is neither encrypted nor authenticated. Listening beyond loopback needs this consent.
  bool insecure = false;
  // How long a stopping shard goes on while workers are still collecting their last results.
  absl::Duration drain_timeout = absl::Seconds(300);
  // Null logs to standard error.
  std::shared_ptr<spdlog::logger> logger;
};

// Serves any number of jobs on a thread of its own, until it is destroyed.
class Server {
 public:
  // When this returns, workers can connect.
  static absl::StatusOr<Server> Start(const ServerOptions& options);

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
