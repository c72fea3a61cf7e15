// What a replica needs to go on after a restart.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "thresher/replica_options.h"
#include "thresher/state.h"

namespace thresher {

struct ReplicaState {
  // An array that the state lacks is empty.
  struct Arrays {
    bool operator==(const Arrays&) const = default;

    std::string name;
    std::vector<float> shared = {};
    std::vector<float> momentum = {};  // Already decayed for the next result.
    std::vector<float> residual = {};
    std::vector<float> weights = {};
    std::vector<float> base = {};  // The weights, less the change that is not yet in the residual.
    std::vector<float> advance = {};  // The part of the residual that the next exchange takes back.
  };

  // What edits and broken workers are told from training by.
  struct Changes {
    bool operator==(const Changes&) const = default;

    float usual = 0;      // The largest change of a weight in any healthy exchange so far.
    float unjudged = 0;   // The same for the exchange under way.
    bool broken = false;  // By the last exchange, this worker is broken.
    uint32_t edits = 0;   // How many of the last exchanges in a row have shown an edit.
  };

  using Array = std::vector<float> Arrays::*;

  // As ClientState's.
  static absl::StatusOr<ReplicaState> ReadFile(const std::string& path);
  absl::Status WriteFile(const std::string& path) const;

  // From the states of all workers, in any order: one with the mean of all that they have not sent,
  // which every worker of a job of any size can load. Those that are an exchange behind add
  // nothing.
  static absl::StatusOr<ReplicaState> Portable(std::span<const ReplicaState> states);
  bool portable() const { return exchange.portable(); }

  bool operator==(const ReplicaState&) const = default;

  Send send = Send::kUpdates;
  uint64_t step = 0;
  uint64_t due = 0;      // The step at which the exchange under way is applied, or 0 for none.
  ClientState exchange;  // Without residuals. Its step counts exchanges.
  std::vector<Arrays> tensors;
  // The name and the id of the elastic job that has trained it. Empty and 0 if there is none.
  std::string job = {};
  uint64_t job_id = 0;
  Changes changes = {};
  float advance_rate = 0;
  std::string selection = {};  // Coded. For the next exchange, if that is to take one round trip.
  uint64_t rows_dealt = 0;     // To all workers, by Replica::DrawRows.
  float share = 0;             // Of the job's work, or 0 if all workers count alike.
  // Whose parts of the tensors it has, as in SiteOptions.
  int site_rank = 0;
  int site_size = 1;
};

}  // namespace thresher
