// One round of any method: runs it on the replies, and commits once every shard has given a result.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/config.h"
#include "worker/step/method.h"
#include "worker/step/step.h"

namespace thresher {

// What a worker brings to a step. The pieces stay valid until the step ends.
struct StepInput {
  Gradient gradient;
  Gradient weights;
  bool spoilt = false;  // Counts as an Inf or NaN in the gradient.
  Step::Apply apply = nullptr;
  std::optional<wire::ReplicaStatus> replica_status = std::nullopt;  // A replica's.
  // These two are as in the header.
  bool idle = false;
  wire::Effort effort = {};
};

// Does no I/O and reads no clock. Changes neither the gradient nor the residual before Commit.
class Exchange {
 public:
  // `config` outlives this.
  Exchange(const Config& config, std::unique_ptr<Method> method);

  const Method& method() const { return *method_; }
  Mailbox& mail() { return step_.mail; }

  // Begins a step. Returns what to scan for while its gradient is pushed.
  ScanRule Open(const Progress& progress);

  // Ends the scan, and posts each shard's first message. `backend` and the pieces stay valid until
  // Commit.
  absl::Status Start(Backend& backend, const StepInput& input);

  // Takes a Selection, a Relay, a Chunk or a Result of this round. A repeat is ignored.
  absl::Status Handle(uint32_t shard, const Message& reply);

  bool WaitsFor(uint32_t shard) const { return !has_result_[shard]; }
  bool complete() const { return num_results_ == has_result_.size() && !step_.mail.awaited(); }

  // Once complete: applies the results, and moves `progress` on unless the step is skipped.
  absl::StatusOr<StepStats> Commit(Progress& progress);
  const Progress& progress() const { return step_.progress; }
  bool finite() const { return step_.finite(); }

 private:
  absl::Status TakeResult(uint32_t shard, const Message& reply);

  const std::unique_ptr<Method> method_;
  Step step_;
  std::vector<bool> has_result_;
  size_t num_results_ = 0;
  Assignment next_;
  float next_share_ = 0;
};

}  // namespace thresher
