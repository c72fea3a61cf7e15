#include "tests/support/simulation.h"

#include <numeric>

namespace thresher::test {
namespace {

void OrThrow(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

}  // namespace

// A shard, with its end of each worker's connection.
class Simulation::Host final : public Outbox, public ShardObserver {
 public:
  explicit Host(size_t workers) : connections(workers) { Restart(); }

  void Restart() { shard.emplace(ShardEvents{this, this}); }

  bool Send(const PeerId& peer, const Message& message) override {
    const auto found = std::ranges::find(connections, peer, &Connection::peer);
    if (found == connections.end()) return false;
    found->down.push_back(message);
    size_bytes += message.payload.size();
    return true;
  }

  std::vector<Connection> connections;
  uint64_t size_bytes = 0;
  std::optional<Shard> shard;
};

Simulation::Simulation(ClientOptions options, uint32_t shards, const std::vector<Tensor>& tensors,
                       uint64_t seed)
    : random_(seed) {
  for (uint32_t shard = 0; shard < shards; ++shard) {
    options.servers.push_back(absl::StrCat("shard", shard, ":7470"));
    hosts_.push_back(std::make_unique<Host>(options.world_size));
    for (Connection& connection : hosts_.back()->connections) Reconnect(connection);
  }
  for (options.rank = 0; options.rank < options.world_size; ++options.rank) {
    workers_.push_back(
        Worker::Create(Config::Create(options, tensors).value(), random_(), Log(MemoryLogger()))
            .value());
  }
  if (worker(0).needs_weights()) weights_ = Noise(worker(0).config().shape.vector_size(), 0);
}

Simulation::~Simulation() = default;

std::vector<StepStats> Simulation::Step(Vectors& gradients) {
  for (size_t rank = 0; rank < workers_.size(); ++rank) Push(rank, gradients[rank]);
  return Exchange();
}

std::vector<StepStats> Simulation::Exchange() {
  for (const auto& worker : workers_) OrThrow(worker->Start(now_));
  while (std::ranges::any_of(workers_, &Worker::exchanging)) Advance();
  std::vector<StepStats> stats;
  for (const auto& worker : workers_) stats.push_back(worker->Finish().value());
  return stats;
}

void Simulation::RunFreely(std::vector<Vectors>& steps) {
  // After the last step each rank waits in one more, with gradients that are thrown away: only a
  // waiting worker helps a restarted shard to serve the slower ones.
  Vectors spare = steps[0];
  std::vector<size_t> started(workers_.size());
  while (std::ranges::min(started) <= steps.size()) {
    for (size_t rank = 0; rank < workers_.size(); ++rank) {
      Worker& own = worker(rank);
      if (own.exchanging() || started[rank] > steps.size()) continue;
      if (started[rank] > 0) OrThrow(own.Finish().status());
      Push(rank, started[rank] < steps.size() ? steps[started[rank]][rank] : spare[rank]);
      ++started[rank];
      OrThrow(own.Start(now_));
    }
    Advance();
  }
}

ClientState Simulation::State(size_t rank) {
  return worker(rank).LedgerBetweenSteps().value()->Save().value();
}

Vectors Simulation::Residuals() {
  Vectors all(workers_.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    for (const ClientState::Residual& part : State(rank).residuals) {
      all[rank].insert(all[rank].end(), part.values.begin(), part.values.end());
    }
  }
  return all;
}

uint64_t Simulation::ShardBytes(uint32_t shard) const { return hosts_[shard]->size_bytes; }

void Simulation::Push(size_t rank, std::span<float> gradient) {
  std::vector<size_t> all(worker(rank).config().layout.tensors().size());
  std::iota(all.begin(), all.end(), size_t{0});
  OrThrow(worker(rank).Push(all, Buffer::Of(gradient)));
  OrThrow(worker(rank).PushWeights(all, Buffer::Of(weights_)));
}

void Simulation::Advance() {
  struct Delivery {
    uint32_t shard;
    size_t rank;
    bool up;
  };
  std::vector<Delivery> possible;
  for (size_t rank = 0; rank < workers_.size(); ++rank) {
    for (Outgoing& out : std::exchange(worker(rank).outbox(), {})) {
      hosts_[out.shard]->connections[rank].up.push_back(std::move(out.message));
    }
    for (uint32_t shard = 0; shard < hosts_.size(); ++shard) {
      const Connection& connection = hosts_[shard]->connections[rank];
      if (!connection.up.empty()) possible.push_back({shard, rank, true});
      if (!connection.down.empty() && worker(rank).exchanging()) {
        possible.push_back({shard, rank, false});
      }
    }
  }
  if (possible.empty()) {
    now_ += absl::Milliseconds(100);
    for (const auto& own : workers_) own->Tick(now_);
    for (const auto& host : hosts_) host->shard->Tick(now_);
    return;
  }

  const Delivery next = possible[random_() % possible.size()];
  Host& host = *hosts_[next.shard];
  Connection& connection = host.connections[next.rank];
  std::deque<Message>& queue = next.up ? connection.up : connection.down;
  const Message message = queue.front();
  if (!Happens(faults_.repeat)) queue.pop_front();
  if (next.up) {
    host.size_bytes += message.payload.size();
    host.shard->Handle(connection.peer, message, now_);
  } else {
    worker(next.rank).Handle(next.shard, message, now_);
  }
  if (Happens(faults_.disconnect)) Reconnect(connection);
  if (Happens(faults_.shard_restart)) {
    host.Restart();
    for (Connection& each : host.connections) Reconnect(each);
  }
}

// As with ZeroMQ, messages that were under way are lost and those still queued go to the new peer.
void Simulation::Reconnect(Connection& connection) {
  connection.peer = absl::StrCat(++num_connections_);
  connection.down.resize(random_() % (connection.down.size() + 1));
  for (uint64_t lost = random_() % (connection.up.size() + 1); lost > 0; --lost) {
    connection.up.pop_front();
  }
}

bool Simulation::Happens(double chance) { return std::bernoulli_distribution(chance)(random_); }

}  // namespace thresher::test
