// The real worker and shard logic, joined by simulated connections and a simulated clock. Nothing
// happens until the caller makes it.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <tuple>
#include <vector>

#include "server/shard.h"
#include "tests/support/data.h"
#include "worker/session/link_monitor.h"
#include "worker/worker.h"

namespace thresher::test {

// One direction of one connection.
struct Path {
  bool operator==(const Path&) const = default;
  bool operator<(const Path& other) const {
    return std::tie(shard, rank, up) < std::tie(other.shard, other.rank, other.up);
  }

  uint32_t shard = 0;
  size_t rank = 0;
  bool up = true;
};

class Network {
 public:
  // Starts every rank of `options`, and `shards` shards. With slices, a `rank` below numbers the
  // processes: all ranks of slice 0, and then those of slice 1.
  Network(ClientOptions options, uint32_t shards, std::vector<Tensor> tensors, uint64_t seed,
          uint64_t chunk_bytes = kChunkBytes);
  // With no workers.
  Network(uint32_t shards, uint64_t seed) : Network(NoWorkers(), shards, {}, seed) {}
  ~Network();

  size_t num_workers() const { return workers_.size(); }
  uint32_t num_shards() const { return static_cast<uint32_t>(hosts_.size()); }
  Worker& worker(size_t rank) { return *workers_[rank]; }
  bool alive(size_t rank) const { return !killed_[rank]; }
  // Null while it is stopped.
  const Shard* shard(uint32_t number) const;
  absl::Time now() const { return now_; }
  std::mt19937_64& random() { return random_; }

  // Pushes the whole vector, with weights if the method needs them.
  absl::Status Push(size_t rank, std::span<float> gradient);

  // The paths that have a message to deliver.
  std::vector<Path> Pending();
  Message& Next(Path path);
  // With `repeat`, the message stays to be delivered again.
  void Deliver(Path path, bool repeat = false);

  // Moves the clock by a tick, with a heartbeat from each worker that has not been frozen or
  // killed.
  void Tick();
  static constexpr absl::Duration kTick = absl::Milliseconds(250);

  // Breaks a connection and makes a new one. If `lose_all` is false, some of what was under way
  // still arrives, perhaps after what is sent on the new connection.
  void Disconnect(uint32_t shard, size_t rank, bool lose_all = false);
  // Nothing more passes either way, and neither end is told. Only a new connection mends it.
  void Sever(uint32_t shard, size_t rank);
  // The same, but heartbeats and their echoes still pass.
  void SeverMessages(uint32_t shard, size_t rank);
  void StopShard(uint32_t shard);
  void StartShard(uint32_t shard);
  // A frozen worker keeps its connections open.
  void KillWorker(size_t rank, bool frozen);
  void Thaw(size_t rank);
  // Starts one more worker of an elastic job.
  void AddWorker() { StartWorker(options_); }
  // Starts any worker that has servers() in its config. Returns its number.
  size_t AddWorker(Config config, uint64_t incarnation);
  const std::vector<std::string>& servers() const { return options_.servers; }
  const Log& log() const { return log_; }

  // Payload bytes so far, both ways.
  uint64_t ShardBytes(uint32_t shard) const;

  // Optional: a keeper beside shard 0, and the way to followers. Set them before that is started.
  Archive* archive = nullptr;
  std::function<bool(uint32_t shard, const PeerId&, const Message&)> to_follower;
  // Gives the shard a follower's message, unless it is stopped.
  void FromFollower(uint32_t shard, const PeerId& peer, const Message& message);

  // Optional: told of each message as it is delivered, and of what shards would log.
  std::function<void(Path, const Message&)> on_delivery;
  std::function<void(const std::string&)> on_log;
  // Optional: whether a heartbeat, or on the way down its echo, is lost.
  std::function<bool(Path)> loses_heartbeat;

 private:
  class Host;
  struct Connection {
    PeerId peer;
    std::deque<Message> up;
    std::deque<Message> down;
    std::deque<std::pair<PeerId, Message>> stragglers;  // Sent on earlier connections.
    bool severed = false;
    bool passes_heartbeats = true;
  };

  static ClientOptions NoWorkers();
  void StartWorker(const ClientOptions& options);
  // What HeartbeatSender does for one shard.
  void Beat(uint32_t shard, size_t rank);

  ClientOptions options_;
  const std::vector<Tensor> tensors_;
  const uint64_t chunk_bytes_;
  const Log log_{MemoryLogger()};
  std::mt19937_64 random_;
  absl::Time now_ = absl::UnixEpoch();
  uint64_t num_connections_ = 0;
  std::vector<float> weights_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<std::vector<LinkMonitor>> monitors_;  // By rank and shard.
  std::vector<bool> killed_;
  std::vector<std::unique_ptr<Host>> hosts_;
};

}  // namespace thresher::test
