#include "server/io/http.h"

#include <fcntl.h>

#include <atomic>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <chrono>
#include <thread>
#include <vector>

#include "common/net/sockets.h"
#include "common/status.h"
#include "server/io/closed_in_children.h"

namespace thresher {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Pages = std::map<std::string, HttpServer::Page>;

constexpr auto kPatience = std::chrono::seconds(5);
// Within the descriptors that a shard sets aside for itself.
constexpr int kMaxConnections = 32;
// So that a long scrape does not fail a probe.
constexpr int kThreads = 2;

void CloseOnExec(int descriptor) { fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

bool NamesLoopback(const std::string& host) {
  absl::StatusOr<Address> address = Address::Parse(host);
  if (!address.ok()) address = Address::Parse(host + ":80");
  return address.ok() &&
         (address->IsNumeric() ? address->IsLoopback() : address->host == "localhost");
}

http::response<http::string_body> Answer(const http::request<http::empty_body>& request,
                                         const Pages& pages) {
  http::response<http::string_body> response(http::status::ok, request.version());
  response.set(http::field::content_type, "text/plain; charset=utf-8");
  const std::string target(request.target());
  const auto page = pages.find(target.substr(0, target.find('?')));
  if (page == pages.end()) {
    response.result(http::status::not_found);
  } else if (request.method() != http::verb::get && request.method() != http::verb::head) {
    response.result(http::status::method_not_allowed);
  } else if (page->second.checks_host && !NamesLoopback(std::string(request[http::field::host]))) {
    response.result(http::status::forbidden);
    response.body() = "This page is for this machine alone. Open it as localhost.\n";
  } else if (absl::StatusOr<std::string> text = page->second.make(); text.ok()) {
    response.set(http::field::content_type, page->second.type);
    response.body() = *std::move(text);
  } else {
    response.result(http::status::service_unavailable);
    response.body() = std::string(text.status().message());
  }
  response.set("Content-Security-Policy", "default-src 'self'");
  response.set("X-Content-Type-Options", "nosniff");
  response.set(http::field::cache_control, "no-store");
  response.keep_alive(false);
  response.prepare_payload();
  if (request.method() == http::verb::head) response.body().clear();
  return response;
}

// Answers one request. Its pending operation keeps it alive.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, std::atomic<int>& open) : stream_(std::move(socket)), open_(open) {
    ++open_;
  }
  ~Connection() { --open_; }

  void Serve(const Pages& pages) {
    stream_.expires_after(kPatience);
    http::async_read(stream_, buffer_, request_,
                     [self = shared_from_this(), &pages](error_code error, size_t /*bytes*/) {
                       if (!error) self->Send(Answer(self->request_, pages));
                     });
  }

 private:
  void Send(http::response<http::string_body> response) {
    response_ = std::move(response);
    stream_.expires_after(kPatience);
    http::async_write(stream_, response_, [self = shared_from_this()](error_code, size_t) {});
  }

  boost::beast::tcp_stream stream_;
  std::atomic<int>& open_;
  boost::beast::flat_buffer buffer_;
  http::request<http::empty_body> request_;
  http::response<http::string_body> response_;
};

}  // namespace

class HttpServer::Impl {
 public:
  // Throws if it cannot listen.
  Impl(const Address& address, Pages pages)
      : pages_(std::move(pages)),
        acceptor_(context_, {asio::ip::make_address(address.host), address.port}),
        port_(acceptor_.local_endpoint().port()) {
    CloseOnExec(acceptor_.native_handle());
    Accept();
    for (int i = 0; i < kThreads; ++i) {
      threads_.emplace_back([this] {
        BlockSignals();
        context_.run();
      });
    }
  }

  ~Impl() {
    context_.stop();
    for (std::thread& thread : threads_) thread.join();
  }

  uint16_t port() const { return port_; }

 private:
  void Accept() {
    acceptor_.async_accept(asio::make_strand(context_), [this](error_code error, tcp::socket peer) {
      if (error) {  // Descriptors may have run out, which another try at once would not mend.
        pause_.expires_after(std::chrono::milliseconds(100));
        pause_.async_wait([this](error_code) { Accept(); });
        return;
      }
      CloseOnExec(peer.native_handle());
      if (open_ < kMaxConnections) {
        std::make_shared<Connection>(std::move(peer), open_)->Serve(pages_);
      }
      Accept();
    });
  }

  const Pages pages_;
  std::atomic<int> open_ = 0;
  asio::io_context context_;
  tcp::acceptor acceptor_;
  const ClosedInChildren listener_{acceptor_.native_handle()};
  asio::steady_timer pause_{context_};
  const uint16_t port_;
  std::vector<std::thread> threads_;
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const char* what,
                                                              const Address& address,
                                                              std::map<std::string, Page> pages) {
  for (auto& [path, page] : pages) page.checks_host &= address.IsLoopback();
  try {
    return std::unique_ptr<HttpServer>(
        new HttpServer(std::make_unique<Impl>(address, std::move(pages))));
  } catch (const boost::system::system_error& error) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot serve %s on %s: the port is in use, or the address is not this host's (%s)", what,
        address.ToString(), error.code().message()));
  }
}

HttpServer::HttpServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

HttpServer::~HttpServer() = default;

uint16_t HttpServer::port() const { return impl_->port(); }

}  // namespace thresher
