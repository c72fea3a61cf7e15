#include "thresher/server.h"

#include <unistd.h>

#include <fstream>
#include <thread>

#include "common/net/sockets.h"
#include "common/process.h"
#include "common/status.h"
#include "server/io/http.h"
#include "server/io/shard_loop.h"

namespace thresher {
namespace {

absl::StatusOr<Address> BindAddress(absl::string_view field, const std::string& text) {
  absl::StatusOr<Address> address = Address::Parse(text);
  if (address.ok()) address = address->Resolve();
  if (!address.ok()) return WithContext(address.status(), field);
  return address;
}

// Of the machine or, if that is less, of the container.
uint64_t MemoryBytes() {
  auto bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (uint64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

ShardLimits LimitsOf(const ServerOptions& options) {
  constexpr uint64_t kOtherFiles = 64;
  const uint64_t wanted =
      options.max_buffered_bytes == 0 ? MemoryBytes() / 2 : options.max_buffered_bytes;
  return {.max_jobs = static_cast<size_t>(options.max_jobs),
          .max_connections = std::max(RaiseOpenFileLimit(), kOtherFiles) - kOtherFiles,
          .max_buffered_bytes = std::min(wanted, ShardLimits().max_buffered_bytes)};
}

}  // namespace

class Server::Impl {
 public:
  Impl(const ServerOptions& options, const ServerHooks& hooks)
      : loop_(Log(options.logger), LimitsOf(options), hooks) {}
  ~Impl() {
    loop_.Stop();
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Start(const ServerOptions& options) {
    THRESHER_ASSIGN_OR_RETURN(Address listen, BindAddress("listen", options.listen));
    if (!listen.IsLoopback() && options.key.empty() && !options.insecure) {
      return Invalid(
          "listen is %s, which other hosts can reach, and traffic is not encrypted; set key and "
          "allowed_keys, or set insecure to accept that on a network that you trust",
          listen.ToString());
    }
    THRESHER_ASSIGN_OR_RETURN(listen.port, loop_.Listen(listen, options));
    address = listen.ToString();
    if (!options.metrics_listen.empty()) {
      THRESHER_ASSIGN_OR_RETURN(Address http,
                                BindAddress("metrics_listen", options.metrics_listen));
      THRESHER_ASSIGN_OR_RETURN(
          http_, HttpServer::Start("metrics", http,
                                   {{"/metrics", {[this] { return loop_.RenderMetrics(); }}},
                                    {"/healthz", {[this] { return loop_.Health(); }}}}));
      http.port = http_->port();
      metrics_address = http.ToString();
    }
    thread_ = std::thread([this, drain = options.drain_timeout] {
      BlockSignals();
      loop_.Run(drain);
    });
    return absl::OkStatus();
  }

  const OwningProcess owner;
  std::string address;
  std::string metrics_address;

 private:
  ShardLoop loop_;
  std::unique_ptr<HttpServer> http_;
  std::thread thread_;
};

void Server::Deleter::operator()(Impl* impl) const {
  if (impl->owner.IsThisOne()) delete impl;
}

absl::StatusOr<Server> Server::Start(const ServerOptions& options) { return Start(options, {}); }

absl::StatusOr<Server> Server::Start(const ServerOptions& options, const ServerHooks& hooks) {
  if (options.max_jobs < 1) return Invalid("max_jobs is %d; expected 1 or more", options.max_jobs);
  std::unique_ptr<Impl, Deleter> impl(new Impl(options, hooks));
  THRESHER_RETURN_IF_ERROR(impl->Start(options));
  return Server(std::move(impl));
}

Server::Server(std::unique_ptr<Impl, Deleter> impl) : impl_(std::move(impl)) {}
Server::Server(Server&& other) noexcept = default;
Server& Server::operator=(Server&& other) noexcept = default;
Server::~Server() = default;

const std::string& Server::address() const { return impl_->address; }
const std::string& Server::metrics_address() const { return impl_->metrics_address; }

}  // namespace thresher
