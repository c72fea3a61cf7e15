// The settings of a client.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "thresher/buffer.h"
#include "thresher/option.h"

namespace spdlog {
class logger;
}

namespace thresher {

// A named part of the flat vector.
struct Tensor {
  std::string name;
  uint64_t size = 0;  // In values.
};

enum class Topology : uint8_t {
  kServers,  // The shards sum.
  kMesh,     // The workers sum among themselves, and the shards pass their messages on.
};

struct ClientOptions {
  // The defaults, with `servers` from THRESHER_SERVERS, `rank` from THRESHER_RANK or RANK, and
  // `world_size` from THRESHER_WORLD_SIZE or WORLD_SIZE. `job`, `run`, `key` and `server_keys` come
  // from THRESHER_JOB and so on, if those are set. THRESHER_URL can stand for the servers and keys.
  static absl::StatusOr<ClientOptions> FromEnv();
  // The same with `elastic`, which needs neither a rank nor a world size.
  static absl::StatusOr<ClientOptions> ElasticFromEnv();

  // ---- The same on every rank.

  // Each shard as host:port. A range such as shard-{0..3}:7470 stands for several.
  std::vector<std::string> servers;
  // Printable ASCII, with blanks at either end left out. Names the job in errors and metrics. An
  // elastic job must have a name of its own.
  std::string job = "default";
  // Optional. Runs with different ids never meet, even under one job name.
  std::string run;
  int world_size = 1;
  // Several processes can be one worker, each with a client for one slice of its vector. They share
  // a rank, and each slice meets the same slice of the other workers. See Client::SetGradientNorm.
  int num_slices = 1;

  // The fraction of the values sent in a step, above 0 and at most 1. See also `compression`.
  Option<double> density = Option<double>::Default(0.01);
  // trim, exdyna, micro, deft, importance, spardl, topk, threshold or dense. See
  // docs/reference/methods.md.
  std::string method = "trim";
  std::map<std::string, std::string> method_options;
  Topology topology = Topology::kServers;
  Option<WireType> wire = Option<WireType>::Default(WireType::kBFloat16);
  // Over this many steps the density falls geometrically from `warmup_density` to `density`.
  uint64_t warmup_steps = 0;
  double warmup_density = 0.25;
  // A rank that dies, freezes or is cut off is reported to the others within this time. One that is
  // only busy is not: a thread of the client's own answers for it.
  // The default is 8 s in an elastic job, and 30 s otherwise.
  Option<absl::Duration> heartbeat_timeout = Option<absl::Duration>::Default(absl::Seconds(30));

  // ---- This rank's own.

  int rank = 0;
  int slice = 0;
  // Unless 0, a gradient with a larger L2 norm is scaled down to this before it joins the residual.
  // The norm is that without the loss scale. Takes one more pass, and defers the scan to Wait.
  double max_grad_norm = 0;
  // How long one Wait may take. The first also has to find the shards and the other ranks.
  absl::Duration timeout = absl::Seconds(300);
  // How long closing waits if no shard can say whether a slower rank still needs this one.
  absl::Duration close_timeout = absl::Seconds(5);
  // For encryption: this client's secret key, and the shards' public key or one for each of them.
  // Each is keys as text, or the path of a file. All ranks of a job use the same secret key.
  std::string key;
  std::string server_keys;
  // Optional. For shards that run inside ranks, the rank of each: its silence is that rank's death.
  std::vector<int> server_ranks;
  // Threads for passes over a large gradient in host memory, the caller's included.
  int threads = 1;
  // Optional. Called after a signal and at least four times a second while a call is blocked, by
  // the shards or by a device. Returning true ends the client with a Cancelled error.
  std::function<bool()> interrupted;
  // Null logs to standard error.
  std::shared_ptr<spdlog::logger> logger;

  // ---- Also the same on every rank.

  // This many neighbouring values are selected together: 1, or a power of two up to 64.
  Option<int> grain = Option<int>::Default(1);
  // Unless 0, picks density, grain and wire, which must not be given. A worker's bytes are
  // then at least this many times fewer than 8 for each value and step.
  Option<double> compression = Option<double>::Default(0);
  // Workers may come and go: see docs/reference/elastic.md. The job's first round waits for
  // `world_size` workers, which need not agree on that, and later ones for `min_workers`. `rank`
  // then only says whose weights the job begins with: the lowest rank's, and among equals the
  // earliest worker's.
  bool elastic = false;
  int min_workers = 1;
  // With `elastic`: a worker that is later than half of the others by more than this is dropped.
  // Without it, a worker is dropped shortly before another would time out in waiting for it.
  absl::Duration grace = absl::InfiniteDuration();

  // In place of `servers`, `key` and `server_keys`: what `thresher up` prints. It holds a secret.
  std::string url;
};

// `density`, or the one that `compression` picks for a large model.
double DensityOf(const ClientOptions& options);

// Splits "a:1, b:2" at its commas, spaces and line ends.
std::vector<std::string> SplitServers(const std::string& list);

// From "bf16", "fp32", "int8", "int4" or "int2".
absl::StatusOr<WireType> ParseWireType(const std::string& name);

// From "servers" or "mesh".
absl::StatusOr<Topology> ParseTopology(const std::string& name);

}  // namespace thresher
