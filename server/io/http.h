// A few pages over HTTP.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/net/address.h"

namespace thresher {

class HttpServer {
 public:
  struct Page {
    // Called on the server's threads. An error is answered with status 503.
    std::function<absl::StatusOr<std::string>()> make;
    std::string type = "text/plain; version=0.0.4; charset=utf-8";
    // On loopback, it is then given only to requests that name the host as loopback too. Otherwise
    // any web site could read it, by having its own name resolve to this machine.
    bool checks_host = false;
  };

  // Serves `pages`, by their paths, at a numeric address until destruction. `what` names them in
  // errors.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const char* what, const Address& address,
                                                           std::map<std::string, Page> pages);
  ~HttpServer();

  uint16_t port() const;

 private:
  class Impl;
  explicit HttpServer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace thresher
