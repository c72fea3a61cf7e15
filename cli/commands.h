// The subcommands of the `thresher` program. main.cc fills in their settings.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "thresher/server.h"

namespace thresher::cli {

struct ServeSettings {
  ServerOptions server;
  bool json = false;
};

// Runs a shard until SIGINT or SIGTERM.
absl::Status Serve(const ServeSettings& settings);

struct BenchSettings {
  std::string servers;  // Empty starts `shards` of them in this process.
  int shards = 2;
  int workers = 4;
  std::vector<uint64_t> sizes = {10'000, 1'000'000, 10'000'000};
  std::vector<double> densities = {0.001, 0.01, 1};
  std::string method = "trim";
  std::vector<std::string> method_options;  // Each as name=value.
  std::string topology = "servers";
  std::string wire = "bf16";
  int steps = 20;
  int warmup = 5;
  int threads = 1;
  double timeout_seconds = 60;
  bool json = false;
};

// Prints a row for each size and density. Fails if any element is wrong.
absl::Status Bench(const BenchSettings& settings);

}  // namespace thresher::cli
