// What a replica's program has beside the weights: its own state, and its untrained tensors.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "thresher/replica_options.h"
#include "worker/elastic/donor.h"
#include "worker/replica/snapshot.h"

namespace thresher {

// All calls run the program's functions.
class ProgramState {
 public:
  // `config` outlives this.
  ProgramState(const Config& config, const ReplicaOptions& options)
      : config_(config), handover_(options.handover), model_(options.model) {}

  // Whether a newcomer needs anything of the kind Handover::Part::kBulk.
  bool has_bulk() const { return handover_.load || !model_.untrained.empty(); }
  // For all that this worker lacks.
  absl::StatusOr<wire::SnapshotRequest> Request() const;
  // Of what must be equal for workers to start as equals.
  absl::StatusOr<uint64_t> HashOfStart() const;
  // Of what goes with one step.
  absl::StatusOr<uint64_t> HashOfStep() const;

  // A snapshot with its tensors and the program's bytes.
  absl::StatusOr<Snapshot> Save(const Donor::Want& want) const;
  absl::Status Load(wire::Fetch::Item item, const Snapshot& snapshot) const;

 private:
  Handover::Part PartOf(wire::Fetch::Item item) const;
  absl::StatusOr<std::vector<uint64_t>> Fingerprints() const;

  const Config& config_;
  const Handover handover_;
  const Model model_;
};

}  // namespace thresher
