// A shard's Prometheus metrics. docs/server.md lists them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "server/shard_events.h"

namespace thresher {

// Updated from one thread, and scraped from others.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  // Serves /metrics at a numeric address until destruction. Returns the port.
  absl::StatusOr<uint16_t> Expose(const Address& address);

  // A job's series exist from the start of its first run to the end of its last.
  void StartJob(const std::string& job, uint32_t world_size);
  void EndJob(const std::string& job);

  void RecordRound(const std::string& job, const RoundSummary& summary);
  // Counts for the shard, and for `job` if it is running.
  void RecordReceived(const std::string& job, uint64_t size_bytes);
  void RecordSent(const std::string& job, uint64_t size_bytes);
  void RecordRefusal();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace thresher
