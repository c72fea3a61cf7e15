// Fills in the options that depend on others. Every front end gets its defaults from here.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "thresher/replica_options.h"

namespace thresher {

// The options as the hook for PyTorch uses them.
ClientOptions WithDefaultsOfHook(ClientOptions options);

// Whether the user has left the outer step to thresher.
bool HasAutomaticStep(const ReplicaOptions& options);

// The options as a replica uses them.
ReplicaOptions WithDefaults(ReplicaOptions options);

// Those of `servers`, `job`, `run`, `key`, `server_keys` and `url` for which THRESHER_SERVERS and
// so on are set, by the options' names.
std::map<std::string, std::string> OptionsFromEnvironment();
// Nothing if the variable is not set.
absl::StatusOr<std::optional<int>> NumberFromEnvironment(const std::string& variable);
// THRESHER_`name`, or else `name` as launchers such as torchrun set it.
absl::StatusOr<std::optional<int>> LauncherNumber(const std::string& name);

// An elastic job's default is shorter, since it can go on without a dead worker.
absl::Duration HeartbeatTimeoutOf(const ClientOptions& options);

}  // namespace thresher
