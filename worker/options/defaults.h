// Fills in the options that depend on others. Every front end gets its defaults from here.
#pragma once

#include "absl/status/statusor.h"
#include "thresher/replica_options.h"

namespace thresher {

// Settles the format for a front end whose default `compression` is `usual`. `every` is the number
// of steps that share an exchange.
void SettleFormat(ClientOptions& options, double usual, int every = 1);

// The options as a replica uses them.
ReplicaOptions WithDefaults(ReplicaOptions options);

// Takes `servers`, `job`, `run` and the keys from THRESHER_SERVERS and so on, as far as those are
// set.
void ReadPlaceOfJob(ClientOptions& options);
// THRESHER_`name`, or else `name` as launchers such as torchrun set it. Nothing if neither is set.
absl::StatusOr<std::optional<int>> LauncherNumber(const std::string& name);

}  // namespace thresher
