// The options that come from environment variables.
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "common/status.h"
#include "worker/options/defaults.h"

namespace thresher {
namespace {

std::optional<std::string> Variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe)
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

absl::StatusOr<int> RequiredNumber(const std::string& name) {
  THRESHER_ASSIGN_OR_RETURN(const std::optional<int> number, LauncherNumber(name));
  if (!number) return Invalid("neither THRESHER_%s nor %s is set", name, name);
  return *number;
}

template <typename Options>
absl::StatusOr<Options> ReadEnvironment(bool elastic) {
  Options options;
  options.elastic = elastic;
  ReadPlaceOfJob(options);
  if (options.servers.empty()) {
    return Invalid("THRESHER_SERVERS is not set; expected host:port for each shard, with commas");
  }
  if (elastic) {
    THRESHER_ASSIGN_OR_RETURN(const std::optional<int> rank, LauncherNumber("RANK"));
    THRESHER_ASSIGN_OR_RETURN(const std::optional<int> size, LauncherNumber("WORLD_SIZE"));
    options.rank = rank.value_or(options.rank);
    options.world_size = size.value_or(options.world_size);
  } else {
    THRESHER_ASSIGN_OR_RETURN(options.rank, RequiredNumber("RANK"));
    THRESHER_ASSIGN_OR_RETURN(options.world_size, RequiredNumber("WORLD_SIZE"));
  }
  return options;
}

}  // namespace

void ReadPlaceOfJob(ClientOptions& options) {
  if (const auto servers = Variable("THRESHER_SERVERS")) options.servers = SplitServers(*servers);
  options.job = Variable("THRESHER_JOB").value_or(options.job);
  options.run = Variable("THRESHER_RUN").value_or(options.run);
  options.key = Variable("THRESHER_KEY").value_or(options.key);
  options.server_keys = Variable("THRESHER_SERVER_KEYS").value_or(options.server_keys);
}

absl::StatusOr<std::optional<int>> LauncherNumber(const std::string& name) {
  for (const std::string& variable : {"THRESHER_" + name, name}) {
    const std::optional<std::string> text = Variable(variable);
    if (!text) continue;
    if (int number = 0; absl::SimpleAtoi(*text, &number)) return number;
    return Invalid("%s is %s; expected a whole number", variable, Quote(*text));
  }
  return std::nullopt;
}

absl::StatusOr<ClientOptions> ClientOptions::FromEnv() {
  return ReadEnvironment<ClientOptions>(/*elastic=*/false);
}

absl::StatusOr<ClientOptions> ClientOptions::ElasticFromEnv() {
  return ReadEnvironment<ClientOptions>(/*elastic=*/true);
}

absl::StatusOr<ReplicaOptions> ReplicaOptions::FromEnv() {
  return ReadEnvironment<ReplicaOptions>(/*elastic=*/false);
}

absl::StatusOr<ReplicaOptions> ReplicaOptions::ElasticFromEnv() {
  return ReadEnvironment<ReplicaOptions>(/*elastic=*/true);
}

}  // namespace thresher
