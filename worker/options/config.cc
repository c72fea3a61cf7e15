#include "worker/config.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/job/limits.h"
#include "common/net/url.h"
#include "common/status.h"
#include "thresher/replica_options.h"
#include "worker/methods/method.h"
#include "worker/options/compression.h"
#include "worker/options/defaults.h"

namespace thresher {
namespace {

absl::Status ValidateOwnFields(const ClientOptions& options) {
  if (options.job.empty()) return Invalid("job is empty; expected a name");
  THRESHER_RETURN_IF_ERROR(ValidateName("job", options.job));
  THRESHER_RETURN_IF_ERROR(ValidateName("run", options.run));
  if (options.world_size < 1) {
    return Invalid("world_size is %d; expected 1 to %d", options.world_size, kMaxWorkers);
  }
  if (options.rank < 0 || (options.rank >= options.world_size && !options.elastic)) {
    return Invalid("rank is %d; expected 0 to %d, since world_size is %d", options.rank,
                   options.world_size - 1, options.world_size);
  }
  if (options.timeout <= absl::ZeroDuration() || options.timeout == absl::InfiniteDuration()) {
    return Invalid("timeout is %s; expected a finite time above 0",
                   absl::FormatDuration(options.timeout));
  }
  if (options.close_timeout < absl::ZeroDuration()) {
    return Invalid("close_timeout is %s; expected 0 or more",
                   absl::FormatDuration(options.close_timeout));
  }
  if (options.slice < 0 || options.slice >= options.num_slices) {
    return Invalid("slice is %d and num_slices is %d; expected 0 <= slice < num_slices",
                   options.slice, options.num_slices);
  }
  if (!(options.max_grad_norm >= 0)) {
    return Invalid("max_grad_norm is %g; expected a norm, or 0 for none", options.max_grad_norm);
  }
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return Invalid("threads is %d; expected 1 to %d", options.threads, kMaxThreads);
  }
  THRESHER_RETURN_IF_ERROR(ValidateGrain(options.grain));
  return ValidateHeartbeatTimeout(options.heartbeat_timeout);
}

absl::Status ValidateCompression(const ClientOptions& options, bool steers_density) {
  if (options.compression == 0) return absl::OkStatus();
  if (options.compression == kAutoCompression) {
    if (!steers_density) return Invalid("compression auto is for a replica that sends updates");
    if (options.warmup_steps > 0)
      return Invalid("compression auto leaves no room for warmup_steps");
  } else if (!(options.compression >= 1 && options.compression <= kMaxCompression)) {
    return Invalid("compression is %s; expected 1 to %g", Shortest(*options.compression),
                   kMaxCompression);
  }
  const char* given = nullptr;
  if (options.wire.given()) given = "wire";
  if (options.grain.given()) given = "grain";
  if (options.density.given()) given = "density";
  if (given != nullptr) return Invalid("compression picks the %s, so give only one of them", given);
  if (options.method != "trim") {
    return Invalid("compression needs method trim, and method is %s", Quote(options.method));
  }
  if (options.topology != Topology::kServers) {
    return Invalid("compression needs topology servers, and topology is mesh");
  }
  return absl::OkStatus();
}

// Makes the spec an elastic job's, if the options ask for that.
absl::Status DescribeElasticity(const ClientOptions& options, wire::JobSpec& spec) {
  const ClientOptions defaults;
  const bool has_grace = options.grace != defaults.grace;
  if (!options.elastic) {
    if (options.min_workers == defaults.min_workers && !has_grace) return absl::OkStatus();
    return Invalid("%s is for an elastic job, and elastic is off",
                   has_grace ? "grace" : "min_workers");
  }
  if (options.job == defaults.job) {
    return Invalid(
        "an elastic job needs a name, or unrelated runs would join each other; give job, or set "
        "THRESHER_JOB");
  }
  if (!options.server_ranks.empty()) {
    return Invalid("an elastic job needs shards of its own, since any worker may die; start those");
  }
  if (options.min_workers < 1) {
    return Invalid("min_workers is %d; expected 1 or more", options.min_workers);
  }
  if (has_grace && (options.grace < absl::Milliseconds(1) || options.grace > absl::Hours(24))) {
    return Invalid("grace is %s; expected 1ms to 24h", absl::FormatDuration(options.grace));
  }
  wire::Elasticity& elasticity = *spec.mutable_elasticity();
  elasticity.set_min_workers(static_cast<uint32_t>(options.min_workers));
  if (has_grace)
    elasticity.set_grace_ms(static_cast<uint32_t>(absl::ToInt64Milliseconds(options.grace)));
  // A wrong verdict costs an elastic job little, and a slow one costs it that time.
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Config> Config::Create(ClientOptions options, std::vector<Tensor> tensors,
                                      const wire::Replication* replication) {
  absl::StripAsciiWhitespace(&options.job);
  absl::StripAsciiWhitespace(&options.run);
  THRESHER_RETURN_IF_ERROR(ValidateOwnFields(options));
  const bool steers_density = replication != nullptr && replication->first_density() > 0;
  THRESHER_RETURN_IF_ERROR(ValidateCompression(options, steers_density));
  if (steers_density) SetSteeredFormat(options);
  THRESHER_ASSIGN_OR_RETURN(const Access access,
                            ResolveAccess(options.url, {absl::StrJoin(options.servers, ","),
                                                        options.key, options.server_keys}));
  THRESHER_ASSIGN_OR_RETURN(
      std::vector<Endpoint> servers,
      Endpoint::FromOptions({access.servers}, access.key, access.server_keys));
  if (!options.server_ranks.empty() && options.server_ranks.size() != servers.size()) {
    return Invalid("server_ranks lists %d ranks, but servers lists %d shards",
                   options.server_ranks.size(), servers.size());
  }
  wire::JobSpec spec;
  spec.set_num_slices(static_cast<uint32_t>(options.num_slices));
  spec.set_world_size(static_cast<uint32_t>(options.world_size));
  for (const Endpoint& server : servers) spec.add_servers(server.address.ToString());
  for (const Tensor& tensor : tensors) {
    wire::Tensor& entry = *spec.add_tensors();
    entry.set_name(tensor.name);
    entry.set_size(tensor.size);
  }
  spec.set_density(options.density);
  if (options.grain > 1) spec.set_grain(static_cast<uint32_t>(options.grain));
  spec.set_wire(ToWire(options.wire));
  spec.set_compression(options.compression);
  spec.set_warmup_steps(options.warmup_steps);
  spec.set_warmup_density(options.warmup_density);
  spec.set_heartbeat_timeout_ms(
      static_cast<uint32_t>(absl::ToInt64Milliseconds(HeartbeatTimeoutOf(options))));
  spec.set_mesh(options.topology == Topology::kMesh);
  spec.set_method(options.method);
  spec.mutable_method_options()->insert(options.method_options.begin(),
                                        options.method_options.end());
  if (replication != nullptr) *spec.mutable_replication() = *replication;
  THRESHER_RETURN_IF_ERROR(DescribeElasticity(options, spec));
  THRESHER_RETURN_IF_ERROR(Validate(spec));
  if (options.elastic) spec.set_world_size(1);
  const bool meets_compression =
      options.compression == 0 || MeetCompression(spec, options.job.size() + options.run.size());
  // For its checks, and the scheme that it writes into the spec. A worker makes its own method.
  THRESHER_ASSIGN_OR_RETURN(const std::unique_ptr<Method> method, MakeMethod(spec));
  const JobShape shape(options.job, spec);
  Layout layout(std::move(tensors), shape.grain());
  const uint64_t most_pieces = method->MostPieces(layout, shape);
  return Config{.job = options.job,
                .run = options.run,
                .rank = options.elastic ? 0 : static_cast<uint32_t>(options.rank),
                .slice = static_cast<uint32_t>(options.slice),
                .max_grad_norm = options.max_grad_norm,
                .timeout = options.timeout,
                .close_timeout = options.close_timeout,
                .interrupted = options.interrupted,
                .threads = options.threads,
                .servers = std::move(servers),
                .server_keys = access.server_keys,
                .server_ranks = options.server_ranks,
                .spec = std::move(spec),
                .shape = shape,
                .layout = std::move(layout),
                .most_pieces = most_pieces,
                .meets_compression = meets_compression,
                .founders = static_cast<uint32_t>(options.world_size),
                .precedence = static_cast<uint64_t>(std::min(options.rank, (1 << 12) - 1)) << 52};
}

Config Config::ForRoster(uint32_t own_rank, uint32_t size) const {
  Config config = *this;
  config.rank = own_rank;
  config.spec.set_world_size(size);
  config.shape = JobShape(job, config.spec);
  return config;
}

}  // namespace thresher
