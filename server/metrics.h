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
  void StartJob(const JobId& job, uint32_t world_size, bool rebuilt);
  void EndJob(const JobId& job);

  void RecordRound(const JobId& job, const RoundSummary& summary);
  // Counts for the shard, and for `job` if it is running.
  void RecordReceived(const JobId& job, uint64_t size_bytes);
  void RecordSent(const JobId& job, uint64_t size_bytes);
  void RecordRefusal();
  void RecordLostWorker();
  void RecordDenied(int connections);
  void RecordBuffered(uint64_t size_bytes);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace thresher
