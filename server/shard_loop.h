// The socket, the clock, the log and the metrics around a Shard.
#pragma once

#include <atomic>
#include <span>
#include <string>

#include <zmq.hpp>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/log.h"
#include "server/gate.h"
#include "server/metrics.h"
#include "server/shard.h"

namespace thresher {

// Only Stop may be called while Run is running.
class ShardLoop final : private Outbox, private ShardObserver {
 public:
  // `metrics` outlives the loop.
  ShardLoop(Log log, ShardLimits limits, Metrics& metrics);

  // Binds a numeric address, once. Returns the port.
  absl::StatusOr<uint16_t> Listen(const Address& address, const ServerOptions& options);

  // Serves until Stop, and then for up to `drain_timeout` while results are still being collected:
  // a rank that hosts a shard can finish its last step long before one behind a slow link.
  void Run(absl::Duration drain_timeout);
  void Stop();

 private:
  void Dispatch(std::span<zmq::message_t> frames);

  bool Send(const PeerId& peer, const Message& message) override;
  void OnJobStarted(const JobId& job, uint32_t world_size, bool rebuilt) override;
  void OnWorkerLost(const JobId& job, uint32_t rank) override;
  void OnRoundCompleted(const JobId& job, const RoundSummary& summary) override;
  void OnResultAwaited() override;
  void OnJobEnded(const JobId& job) override;
  void OnRefused(const absl::Status& reason) override;

  Log log_;
  const uint64_t max_message_bytes_;
  Metrics& metrics_;
  zmq::context_t context_;
  std::unique_ptr<Gate> gate_;  // Null without keys. Outlives the socket that it guards.
  zmq::socket_t socket_;
  zmq::socket_t stop_receiver_{context_, zmq::socket_type::pair};
  zmq::socket_t stop_sender_{context_, zmq::socket_type::pair};
  std::atomic<bool> stopping_ = false;
  JobId current_job_;  // What is sent while handling a message counts towards its job.
  absl::Time needed_at_ = absl::InfinitePast();  // When a result was last known to be under way.
  std::string last_refusal_;
  Shard shard_;
};

}  // namespace thresher
