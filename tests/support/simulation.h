// The real worker and shard logic, joined by simulated connections and a simulated clock.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "server/shard.h"
#include "tests/support/data.h"
#include "worker/worker.h"

namespace thresher::test {

// The seed decides which connection delivers next, and when faults strike.
class Simulation {
 public:
  struct Faults {
    // The chance at each delivery.
    double repeat = 0;
    double disconnect = 0;
    double shard_restart = 0;
  };

  // Starts every rank of `options`, and `shards` shards.
  Simulation(ClientOptions options, uint32_t shards, const std::vector<Tensor>& tensors,
             uint64_t seed);
  ~Simulation();

  void SetFaults(Faults faults) { faults_ = faults; }

  // One step of every rank, in place. Throws if any of them fails.
  std::vector<StepStats> Step(Vectors& gradients);
  // The same for ranks that have pushed by themselves.
  std::vector<StepStats> Exchange();
  // Runs steps back to back, so that a rank can get ahead of the others. steps[t][rank].
  void RunFreely(std::vector<Vectors>& steps);

  Worker& worker(size_t rank) { return *workers_[rank]; }
  ClientState State(size_t rank);
  // The residuals, with the tensors joined.
  Vectors Residuals();
  // Payload bytes so far, both ways.
  uint64_t ShardBytes(uint32_t shard) const;

 private:
  class Host;
  struct Connection {
    PeerId peer;
    std::deque<Message> up;
    std::deque<Message> down;
  };

  void Push(size_t rank, std::span<float> gradient);
  // Delivers one message or, if there is none, moves the clock.
  void Advance();
  void Reconnect(Connection& connection);
  bool Happens(double chance);

  std::mt19937_64 random_;
  Faults faults_;
  absl::Time now_ = absl::UnixEpoch();
  uint64_t num_connections_ = 0;
  std::vector<float> weights_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<std::unique_ptr<Host>> hosts_;
};

}  // namespace thresher::test
