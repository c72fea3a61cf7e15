// The options that come from environment variables.
#include <cstdlib>

#include "absl/strings/ascii.h"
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
  std::map<std::string, std::string> found = OptionsFromEnvironment();
  options.servers = SplitServers(found["servers"]);
  if (found.contains("job")) options.job = found["job"];
  options.run = found["run"];
  options.key = found["key"];
  options.server_keys = found["server_keys"];
  options.url = found["url"];
  if (options.servers.empty() && options.url.empty()) {
    return Invalid(
        "THRESHER_SERVERS is not set, and neither is THRESHER_URL; expected host:port for each "
        "shard, with commas, or what `thresher up` prints");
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

std::map<std::string, std::string> OptionsFromEnvironment() {
  std::map<std::string, std::string> found;
  for (const char* name : {"servers", "job", "run", "key", "server_keys", "url"}) {
    if (const auto text = Variable("THRESHER_" + absl::AsciiStrToUpper(name))) found[name] = *text;
  }
  return found;
}

absl::StatusOr<std::optional<int>> NumberFromEnvironment(const std::string& variable) {
  const std::optional<std::string> text = Variable(variable);
  if (!text) return std::nullopt;
  if (int number = 0; absl::SimpleAtoi(*text, &number)) return number;
  return Invalid("%s is %s; expected a whole number", variable, Quote(*text));
}

absl::StatusOr<std::optional<int>> LauncherNumber(const std::string& name) {
  return NumberFromEnvironment(Variable("THRESHER_" + name) ? "THRESHER_" + name : name);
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
