// What a worker carries from step to step: its residual and its progress.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "thresher/state.h"
#include "worker/config.h"
#include "worker/exchange.h"

namespace thresher {

class Ledger {
 public:
  // At step 0, with the zero residual of `backend`. `config` outlives this.
  Ledger(const Config& config, std::unique_ptr<Backend> backend);

  Backend& backend() { return *backend_; }
  Progress& progress() { return progress_; }

  absl::StatusOr<std::vector<float>> Residual(size_t tensor);
  absl::StatusOr<ClientState> Save();
  // Checks all of `state` before it changes anything.
  absl::Status Load(const ClientState& state);

 private:
  absl::Status Check(const ClientState& state) const;

  const Config& config_;
  std::unique_ptr<Backend> backend_;
  Progress progress_;
};

}  // namespace thresher
