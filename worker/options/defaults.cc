#include "worker/options/defaults.h"

#include <algorithm>

#include "thresher/recipe.h"
#include "worker/options/compression.h"

namespace thresher {
namespace {

// The hook's, for the methods and topologies that `compression` does not serve.
constexpr double kHookDensity = 0.02;

// For a front end whose default `compression` is `usual`. `every` steps share an exchange.
void SettleFormat(ClientOptions& options, double usual, int every) {
  if (options.compression.given() && options.compression != 0) return;
  const bool turned_off = options.compression.given();
  options.compression.SetDefault(0);
  if (options.density.given() || options.method != "trim" ||
      options.topology != Topology::kServers) {
    return;
  }
  if (turned_off) {
    options.density = 1;
    options.wire.SetDefault(WireType::kFloat32);
  } else if (options.grain.given() || options.wire.given()) {
    // These change how the values travel, and not how many do.
    ClientOptions pair;
    pair.world_size = 2;
    pair.compression = std::max(1.0, usual / std::max(1, every));
    options.density = DensityOf(pair);
  } else {
    options.compression.SetDefault(usual);
  }
}

}  // namespace

double DensityOf(const ClientOptions& options) {
  if (!(options.compression >= 1)) return options.density;
  return SpecFor(uint64_t{1} << 30, static_cast<uint32_t>(std::max(1, options.world_size)), 1,
                 options.compression)
      .density();
}

absl::Duration HeartbeatTimeoutOf(const ClientOptions& options) {
  const bool is_short = options.elastic && !options.heartbeat_timeout.given();
  return is_short ? absl::Seconds(8) : *options.heartbeat_timeout;
}

ClientOptions WithDefaultsOfHook(ClientOptions options) {
  options.density.SetDefault(kHookDensity);
  SettleFormat(options, kHookCompression, /*every=*/1);
  return options;
}

bool HasAutomaticStep(const ReplicaOptions& options) {
  return options.send == Send::kUpdates && !options.outer_lr.given() &&
         !options.outer_momentum.given() && !options.trend.given();
}

ReplicaOptions WithDefaults(ReplicaOptions options) {
  const bool updates = options.send == Send::kUpdates;
  const bool timed = options.every.given() || options.delay;
  if (options.elastic && updates && !timed) options.pace.SetDefault(Pace::kOwn);
  SettleFormat(options, ReplicaOptions().compression, updates ? *options.every : 1);
  if (options.pace == Pace::kOwn && options.compression != 0 && options.warmup_steps == 0) {
    options.compression.SetDefault(kAutoCompression);
  }
  if (HasAutomaticStep(options)) {
    options.scale_outer_lr.SetDefault(true);
    options.trend.SetDefault(0.7);
    options.decay.SetDefault(0.015);
  }
  return options;
}

}  // namespace thresher
