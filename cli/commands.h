// The subcommands of the `thresher` program. flags.cc fills in their settings.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/net/url.h"
#include "hub/hub.h"

namespace thresher::cli {

struct ServeSettings {
  ServerOptions server;
  KeepOptions keep;
  bool json = false;
};

// Runs a shard until SIGINT or SIGTERM.
absl::Status Serve(const ServeSettings& settings);

struct UpSettings {
  KeepOptions keep;
  // These two are as they were last time, if they are empty.
  std::string listen;
  std::string advertise;
  std::string page_listen;
  std::string metrics_listen;
  bool json = false;
};

// Runs a hub until SIGINT or SIGTERM, with the keys that its directory has or is given now.
absl::Status Up(const UpSettings& settings);

// For those two. Call the first before any thread starts.
void HoldStopSignals();
void RunUntilStopped(Hub& hub);
// Whoever has sent the signal will not wait long.
inline constexpr absl::Duration kDrainTimeout = absl::Seconds(4);

struct UrlSettings {
  Access access;
};

absl::Status PrintUrl(const UrlSettings& settings);

struct CheckSettings {
  Access access = {"127.0.0.1:7470", "", ""};
  double timeout_seconds = 5;
  bool json = false;
};

// Tries each shard stage by stage, and says what to fix. Fails if any stage does.
absl::Status Doctor(const CheckSettings& settings);

struct StatusSettings {
  CheckSettings check;
  bool watch = false;
  double interval_seconds = 1;
};

// Lists the jobs that the key may see. Fails if a shard does not answer. With `watch`, goes on
// until the process is ended.
absl::Status ShowStatus(const StatusSettings& settings);

struct ForgetSettings {
  std::string job;
  bool unfinished = false;
  Access access = CheckSettings().access;
  double timeout_seconds = CheckSettings().timeout_seconds;
};

// Lets the name of a finished elastic job be used again. Fails if there is none.
absl::Status Forget(const ForgetSettings& settings);

struct PullSettings {
  std::string job;
  std::string run;
  std::string out;
  Access access = CheckSettings().access;
  double timeout_seconds = 300;
  bool json = false;
};

// Writes a job's model as a safetensors file. A file that is there stays whole if that fails.
absl::Status Pull(const PullSettings& settings);

struct KeygenSettings {
  std::string name = "thresher";
  bool json = false;
};

// Writes NAME.key and NAME.pub, neither of which may exist.
absl::Status Keygen(const KeygenSettings& settings);

struct BenchSettings {
  Access access;  // With no servers, `shards` of them are started in this process.
  int shards = 2;
  int workers = 4;
  std::vector<uint64_t> sizes = {10'000, 1'000'000, 10'000'000};
  std::vector<double> densities = {0.001, 0.01, 1};
  std::string method = "trim";
  std::vector<std::string> method_options;  // Each as name=value.
  std::string topology = "servers";
  std::string wire = "bf16";
  int grain = 1;
  int steps = 20;
  int warmup = 5;
  int threads = 1;
  double timeout_seconds = 60;
  bool json = false;
};

// Prints a row for each size and density. Fails if any element is wrong.
absl::Status Bench(const BenchSettings& settings);

struct PlanSettings {
  double parameters = 0;
  std::optional<double> compute_ms;
  uint32_t workers = 2;
  double megabits = 1000;
  double round_trip_ms = 0.2;
  std::optional<double> density;
  std::optional<int> grain;
  std::optional<std::string> wire;
  std::optional<double> compression;  // In place of those three.
  std::string send = "gradients";
  std::optional<int> every;  // These two are for updates.
  std::optional<int> delay;
  // For replicas at their own pace, in place of `workers`: their speeds, relative to `compute_ms`.
  std::vector<double> speeds;
  uint32_t shards = 0;  // Embedded.
  std::optional<double> shard_megabits;
  double memory_gbps = 20;
  bool json = false;
};

// Prints what the cost model expects of a job.
absl::Status Forecast(const PlanSettings& settings);

}  // namespace thresher::cli
