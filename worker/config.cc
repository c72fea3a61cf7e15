#include "worker/config.h"

#include "common/limits.h"
#include "common/status.h"
#include "worker/methods/method.h"

namespace thresher {
namespace {

absl::Status ValidateOwnFields(const ClientOptions& options) {
  if (options.job.empty()) return Invalid("job is empty; expected a name");
  THRESHER_RETURN_IF_ERROR(ValidateName("job", options.job));
  THRESHER_RETURN_IF_ERROR(ValidateName("run", options.run));
  if (options.world_size < 1) {
    return Invalid("world_size is %d; expected 1 to %d", options.world_size, kMaxWorkers);
  }
  if (options.rank < 0 || options.rank >= options.world_size) {
    return Invalid("rank is %d; expected 0 to %d, since world_size is %d", options.rank,
                   options.world_size - 1, options.world_size);
  }
  if (options.timeout <= absl::ZeroDuration() || options.timeout == absl::InfiniteDuration()) {
    return Invalid("timeout is %s; expected a finite time above 0",
                   absl::FormatDuration(options.timeout));
  }
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return Invalid("threads is %d; expected 1 to %d", options.threads, kMaxThreads);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Address>> ParseServers(const std::vector<std::string>& texts) {
  std::vector<Address> servers;
  for (const std::string& text : texts) {
    const absl::StatusOr<Address> server = Address::Parse(text);
    if (!server.ok()) return WithContext(server.status(), "servers");
    if (server->port == 0) {
      return Invalid("servers: %s has port 0; expected the port that the shard chose", Quote(text));
    }
    servers.push_back(*server);
  }
  return servers;
}

}  // namespace

absl::StatusOr<Config> Config::Create(const ClientOptions& options, std::vector<Tensor> tensors) {
  THRESHER_RETURN_IF_ERROR(ValidateOwnFields(options));
  THRESHER_ASSIGN_OR_RETURN(std::vector<Address> servers, ParseServers(options.servers));
  wire::JobSpec spec;
  spec.set_world_size(static_cast<uint32_t>(options.world_size));
  for (const Address& server : servers) spec.add_servers(server.ToString());
  for (const Tensor& tensor : tensors) {
    wire::Tensor& entry = *spec.add_tensors();
    entry.set_name(tensor.name);
    entry.set_size(tensor.size);
  }
  spec.set_density(options.density);
  spec.set_wire(options.wire == WireType::kFloat32 ? wire::VALUE_TYPE_FP32 : wire::VALUE_TYPE_BF16);
  spec.set_warmup_steps(options.warmup_steps);
  spec.set_warmup_density(options.warmup_density);
  spec.set_mesh(options.topology == Topology::kMesh);
  spec.set_method(options.method);
  spec.mutable_method_options()->insert(options.method_options.begin(),
                                        options.method_options.end());
  THRESHER_RETURN_IF_ERROR(Validate(spec));
  THRESHER_RETURN_IF_ERROR(MakeMethod(spec).status());
  const JobShape shape(options.job, spec);
  return Config{.job = options.job,
                .run = options.run,
                .rank = static_cast<uint32_t>(options.rank),
                .timeout = options.timeout,
                .threads = options.threads,
                .servers = std::move(servers),
                .spec = std::move(spec),
                .shape = shape,
                .layout = Layout(std::move(tensors))};
}

}  // namespace thresher
