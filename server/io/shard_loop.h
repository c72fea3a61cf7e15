// The socket and the clock around a Shard.
#pragma once

#include <atomic>
#include <span>
#include <string>

#include <zmq.hpp>

#include "absl/status/statusor.h"
#include "common/log.h"
#include "common/net/address.h"
#include "common/net/local_shards.h"
#include "server/io/bundles.h"
#include "server/io/busy_meter.h"
#include "server/io/closed_in_children.h"
#include "server/io/gate.h"
#include "server/io/io_threads.h"
#include "server/io/reporter.h"
#include "server/metrics/metrics.h"
#include "server/shard.h"

namespace thresher {

// Only Stop, RenderMetrics and Health may be called while Run is running.
class ShardLoop final : private Outbox {
 public:
  ShardLoop(Log log, ShardLimits limits, ServerHooks hooks = {});

  // Binds a numeric address, once. Returns the port.
  absl::StatusOr<uint16_t> Listen(const Address& address, const ServerOptions& options);

  // Serves until Stop, and then for up to `drain_timeout` while results are still being collected:
  // a rank that hosts a shard can finish its last step long before one behind a slow link.
  void Run(absl::Duration drain_timeout);
  void Stop();

  std::string RenderMetrics() { return metrics_.Render(); }
  // Fails if the loop is stuck.
  absl::StatusOr<std::string> Health() const;

 private:
  void UpdateLoad(absl::Time now);
  // Reads the busy time of ZeroMQ's threads, and checks on the bundles and for free descriptors.
  // That takes system calls, so this runs only a few times a second.
  void LookAround(absl::Time now);
  // For the hooks, and the metrics of kept jobs.
  void TellStatus(absl::Time now);
  void Sleep(std::span<zmq::pollitem_t> items, absl::Time now);
  // The first frame names the peer.
  void Receive(std::span<zmq::message_t> frames);
  void Dispatch(const Sender& sender, const PeerId& peer, std::span<zmq::message_t> frames);

  bool Send(const PeerId& peer, const Message& message) override;

  Log log_;
  const uint64_t max_message_bytes_;
  Metrics metrics_;
  const ServerHooks hooks_;
  Reporter reporter_{log_, metrics_, hooks_};
  const std::shared_ptr<zmq::context_t> context_ = std::make_shared<zmq::context_t>();
  IoThreads io_threads_{*context_};
  std::unique_ptr<Gate> gate_;  // Null without keys. Outlives the socket that it guards.
  zmq::socket_t socket_;
  std::optional<ClosedInChildren> listener_;
  Bundles bundles_{socket_, max_message_bytes_};
  uint16_t port_ = 0;
  std::optional<LocalListing> listing_;  // With keys.
  zmq::socket_t stop_receiver_{*context_, zmq::socket_type::pair};
  zmq::socket_t stop_sender_{*context_, zmq::socket_type::pair};
  std::atomic<bool> stopping_ = false;
  std::atomic<int64_t> turned_at_millis_;
  BusyMeter busy_;
  absl::Time next_look_ = absl::InfinitePast();
  absl::Time next_status_ = absl::InfinitePast();
  bool out_of_descriptors_ = false;
  JobId current_job_;      // What is sent while handling a message counts towards its job.
  bool answered_ = false;  // Whether that message has drawn a selection or means.
  Shard shard_;
};

}  // namespace thresher
