#include <csignal>
#include <cstdio>

#include "cli/commands.h"
#include "common/status.h"

namespace thresher::cli {

absl::Status Serve(const ServeSettings& settings) {
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGINT);
  sigaddset(&stop, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
  // A log collector that goes away must not take the shard with it.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));

  ServerOptions options = settings.server;
  options.drain_timeout = absl::Seconds(4);  // Whoever sent the signal will not wait long.
  THRESHER_ASSIGN_OR_RETURN(const Server server, Server::Start(options));
  const std::string& metrics = server.metrics_address();
  if (settings.json) {
    absl::PrintF("{\"address\": \"%s\", \"metrics_address\": %s}\n", server.address(),
                 metrics.empty() ? "null" : absl::StrCat("\"", metrics, "\""));
  } else {
    absl::PrintF("listening on %s\n", server.address());
    if (!metrics.empty()) absl::PrintF("metrics at http://%s/metrics\n", metrics);
  }
  static_cast<void>(std::fflush(stdout));

  int signal = 0;
  sigwait(&stop, &signal);
  return absl::OkStatus();
}

}  // namespace thresher::cli
