// Carries the program's notes with a replica's exchanges, and looks for workers with the same data.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "common/log.h"
#include "thresher/notes.h"
#include "worker/replica/shared_weights.h"

namespace thresher {

class NoteCarrier {
 public:
  // `config` and `weights` outlive this.
  NoteCarrier(Notes notes, const Config& config, SharedWeights& weights, Log log)
      : notes_(std::move(notes)), config_(config), weights_(weights), log_(std::move(log)) {}

  // As the exchange with that number starts.
  absl::Status Write(uint64_t exchange, wire::ReplicaStatus& own);
  // As its result is applied.
  absl::Status Read(const wire::ReplicaStatus& joint);

 private:
  const Notes notes_;
  const Config& config_;
  SharedWeights& weights_;
  const Log log_;
  int hashes_left_ = 3;  // How many more exchanges look for workers with the same data.
};

}  // namespace thresher
