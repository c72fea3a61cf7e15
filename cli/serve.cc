#include <csignal>
#include <cstdio>

#include "cli/commands.h"
#include "common/status.h"

namespace thresher::cli {
namespace {

sigset_t StopSignals() {
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGINT);
  sigaddset(&stop, SIGTERM);
  return stop;
}

}  // namespace

void HoldStopSignals() {
  const sigset_t stop = StopSignals();
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
  // Neither a log collector that goes away nor a limit on a file's size may end the shard.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
}

void RunUntilStopped(Hub& hub) {
  static_cast<void>(std::fflush(stdout));
  const sigset_t stop = StopSignals();
  const timespec interval = {.tv_sec = 5, .tv_nsec = 0};
  while (sigtimedwait(&stop, nullptr, &interval) < 0) hub.SaveHistory();
}

absl::Status Serve(const ServeSettings& settings) {
  HoldStopSignals();
  ServerOptions options = settings.server;
  options.drain_timeout = kDrainTimeout;
  THRESHER_ASSIGN_OR_RETURN(const std::unique_ptr<Hub> hub,
                            Hub::Open(settings.keep, /*has_page=*/false));
  THRESHER_RETURN_IF_ERROR(hub->Start(options));
  const Server& server = hub->server();
  const std::string& metrics = server.metrics_address();
  if (settings.json) {
    absl::PrintF("{\"address\": \"%s\", \"metrics_address\": %s}\n", server.address(),
                 metrics.empty() ? "null" : absl::StrCat("\"", metrics, "\""));
  } else {
    absl::PrintF("listening on %s\n", server.address());
    if (!metrics.empty()) absl::PrintF("metrics at http://%s/metrics\n", metrics);
  }
  RunUntilStopped(*hub);
  return absl::OkStatus();
}

}  // namespace thresher::cli
