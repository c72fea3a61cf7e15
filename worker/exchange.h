// The content of a step's messages: from picks, through the selection, to the commit.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "common/index_messages.h"
#include "common/message.h"
#include "kernels/backend.h"
#include "thresher/stats.h"
#include "worker/config.h"

namespace thresher {

// With the residual, all that a worker carries from step to step.
struct Progress {
  uint64_t step = 0;
  Assignment assignment;
};

struct Outgoing {
  uint32_t shard;
  Message message;
};

// Does no I/O and reads no clock. Changes neither the gradient nor the residual before Commit.
class Exchange {
 public:
  // `config` outlives this.
  explicit Exchange(const Config& config);

  ScanRule Rule(const Progress& progress) const;

  // Ends the scan, and gives each shard's first message. `backend` and the gradient's pieces stay
  // valid until Commit.
  absl::Status Start(const Progress& progress, Backend& backend, const Gradient& gradient,
                     std::vector<Outgoing>& out);

  // Takes a Selection or a Result of this round. A repeat is ignored.
  absl::Status Handle(uint32_t shard, const Message& reply, std::vector<Outgoing>& out);

  bool WaitsFor(uint32_t shard) const { return !parts_[shard].result; }
  bool complete() const { return num_results_ == parts_.size(); }

  // Once complete: applies the results, and moves `progress` on unless the step is skipped.
  absl::StatusOr<StepStats> Commit(Progress& progress);

 private:
  // What is known of one shard.
  struct Part {
    PickList picks;
    std::vector<uint64_t> starts;  // Of the selection's runs, in the vector's numbering.
    bool selected = false;
    std::optional<Message> result;
  };

  StepContext ContextOf(const Progress& progress) const;
  Runs RunsOf(const Part& part) const;
  absl::Status SendPicks(const Progress& progress, std::vector<Outgoing>& out);
  absl::Status SendValues(uint32_t shard, std::vector<Outgoing>& out);
  absl::Status CheckResult(uint32_t shard, const Message& reply) const;

  const Config& config_;
  const JobShape& shape_ = config_.shape;
  Backend* backend_ = nullptr;
  Gradient gradient_;
  ScanResult scan_;
  uint64_t load_ = 0;
  std::vector<Part> parts_;
  size_t num_results_ = 0;
};

}  // namespace thresher
