#include "tests/support/network.h"

#include <numeric>
#include <optional>

namespace thresher::test {

// A shard, with its end of each worker's connection.
class Network::Host final : public Outbox, public ShardObserver {
 public:
  Host(const Network& network, uint32_t number) : network_(network), number_(number) {}

  bool Send(const PeerId& peer, const Message& message) override {
    if (message.header.has_echo()) {
      echo = message.header.echo();
      return true;
    }
    const auto found = std::ranges::find(connections, peer, &Connection::peer);
    if (found == connections.end())
      return network_.to_follower && network_.to_follower(number_, peer, message);
    if (message.header.has_ping()) return true;
    // A copy, as the wire makes one, so that what a worker keeps is not charged to the shard.
    const std::span<const uint8_t> bytes = message.payload.bytes();
    found->down.emplace_back(message).payload = Payload({bytes.begin(), bytes.end()});
    size_bytes += message.payload.size();
    return true;
  }
  void OnJobStarted(const JobId& /*job*/, const JobShape& /*shape*/, bool /*leads*/,
                    bool rebuilt) override {
    if (rebuilt) Log("rebuilt the job");
  }
  void OnJobFinished(const JobId& /*job*/, uint64_t /*step*/) override { Log("finished the job"); }
  void OnWorkerLost(const JobId& /*job*/, uint32_t rank) override {
    Log(absl::StrCat("lost w", rank));
  }

  std::deque<Connection> connections;
  uint64_t size_bytes = 0;
  wire::Echo echo;  // The last.
  std::optional<Shard> shard;

 private:
  void Log(const std::string& text) const {
    if (network_.on_log) network_.on_log(absl::StrCat("s", number_, " ", text));
  }

  const Network& network_;
  uint32_t number_;
};

Network::Network(ClientOptions options, uint32_t shards, std::vector<Tensor> tensors, uint64_t seed,
                 uint64_t chunk_bytes)
    : options_(std::move(options)),
      tensors_(std::move(tensors)),
      chunk_bytes_(chunk_bytes),
      random_(seed) {
  for (uint32_t shard = 0; shard < shards; ++shard) {
    options_.servers.push_back(absl::StrCat("shard", shard, ":7470"));
    hosts_.push_back(std::make_unique<Host>(*this, shard));
    StartShard(shard);
  }
  for (int process = 0; process < options_.world_size * options_.num_slices; ++process) {
    ClientOptions own = options_;
    own.rank = own.elastic ? 0 : process % own.world_size;
    own.slice = process / own.world_size;
    StartWorker(own);
  }
  if (!workers_.empty() && worker(0).needs_weights())
    weights_ = Noise(worker(0).config().shape.num_grains(), 0);
}

Network::~Network() = default;

void Network::StartWorker(const ClientOptions& options) {
  Config config = Config::Create(options, tensors_).value();
  config.chunk_bytes = chunk_bytes_;
  AddWorker(std::move(config), random_());
}

ClientOptions Network::NoWorkers() {
  ClientOptions options;
  options.world_size = 0;
  return options;
}

size_t Network::AddWorker(Config config, uint64_t incarnation) {
  monitors_.emplace_back();
  for (uint32_t shard = 0; shard < hosts_.size(); ++shard) {
    monitors_.back().emplace_back(config, shard);
    hosts_[shard]->connections.emplace_back().peer = absl::StrCat(++num_connections_);
  }
  killed_.push_back(false);
  workers_.push_back(Worker::Create(std::move(config), incarnation, log_).value());
  return workers_.size() - 1;
}

const Shard* Network::shard(uint32_t number) const {
  return hosts_[number]->shard ? &*hosts_[number]->shard : nullptr;
}

absl::Status Network::Push(size_t rank, std::span<float> gradient) {
  std::vector<size_t> all(worker(rank).config().layout.tensors().size());
  std::iota(all.begin(), all.end(), size_t{0});
  const absl::Status status = worker(rank).Push(all, Buffer::Of(gradient));
  return status.ok() ? worker(rank).PushWeights(all, Buffer::Of(weights_)) : status;
}

std::vector<Path> Network::Pending() {
  std::vector<Path> paths;
  for (size_t rank = 0; rank < workers_.size(); ++rank) {
    for (Outgoing& out : std::exchange(worker(rank).outbox(), {})) {
      if (alive(rank)) hosts_[out.shard]->connections[rank].up.push_back(std::move(out.message));
    }
    for (uint32_t shard = 0; shard < hosts_.size(); ++shard) {
      const Connection& connection = hosts_[shard]->connections[rank];
      if (connection.severed) continue;
      if (hosts_[shard]->shard && !(connection.up.empty() && connection.stragglers.empty())) {
        paths.push_back({shard, rank, true});
      }
      if (alive(rank) && !connection.down.empty()) paths.push_back({shard, rank, false});
    }
  }
  return paths;
}

Message& Network::Next(Path path) {
  Connection& connection = hosts_[path.shard]->connections[path.rank];
  if (!path.up) return connection.down.front();
  return connection.up.empty() ? connection.stragglers.front().second : connection.up.front();
}

void Network::Deliver(Path path, bool repeat) {
  Host& host = *hosts_[path.shard];
  Connection& connection = host.connections[path.rank];
  std::deque<Message>& queue = path.up ? connection.up : connection.down;
  const bool late =
      path.up && !connection.stragglers.empty() && (queue.empty() || random_() % 3 == 0);
  const auto [peer, message] =
      late ? connection.stragglers.front() : std::pair(connection.peer, queue.front());
  if (!repeat) late ? connection.stragglers.pop_front() : queue.pop_front();
  if (on_delivery) on_delivery(path, message);
  if (!path.up) return worker(path.rank).Handle(path.shard, message, now_);
  host.size_bytes += message.payload.size();
  host.shard->Handle(peer, message, now_);
}

void Network::FromFollower(uint32_t shard, const PeerId& peer, const Message& message) {
  if (hosts_[shard]->shard) hosts_[shard]->shard->Handle(peer, message, now_);
}

void Network::Tick() {
  now_ += kTick;
  for (size_t rank = 0; rank < workers_.size(); ++rank) {
    if (!alive(rank) || worker(rank).ended()) continue;
    for (uint32_t shard = 0; shard < hosts_.size(); ++shard) Beat(shard, rank);
    worker(rank).Tick(now_);
  }
  for (const auto& host : hosts_) {
    if (host->shard) host->shard->Tick(now_);
  }
}

void Network::Beat(uint32_t shard, size_t rank) {
  Host& host = *hosts_[shard];
  LinkMonitor& monitor = monitors_[rank][shard];
  monitor.NoteStage(host.shard ? LinkStage::kUp : LinkStage::kUnreachable);
  monitor.Age(kTick);
  if (monitor.ShouldRedial()) monitor.NoteRedial(monitor.news().reconnect_to);
  if (monitor.news().must_reconnect) {
    Pending();
    Disconnect(shard, rank, /*lose_all=*/true);
  }
  const auto lost = [&](bool up) { return loses_heartbeat && loses_heartbeat({shard, rank, up}); };
  if (host.shard && host.connections[rank].passes_heartbeats && !lost(/*up=*/true)) {
    host.shard->Handle("heartbeat", worker(rank).Heartbeat(), now_);
    if (!lost(/*up=*/false)) monitor.NoteEcho(host.echo);
  }
  worker(rank).TakeNews(shard, monitor.TakeNews());
}

// As with ZeroMQ, what the worker still has queued goes out on the new connection.
void Network::Disconnect(uint32_t shard, size_t rank, bool lose_all) {
  Connection& connection = hosts_[shard]->connections[rank];
  connection.down.resize(lose_all ? 0 : random_() % (connection.down.size() + 1));
  const uint64_t under_way =
      lose_all ? connection.up.size() : random_() % (connection.up.size() + 1);
  const uint64_t arriving = lose_all ? 0 : random_() % (under_way + 1);
  for (uint64_t i = 0; i < under_way; ++i, connection.up.pop_front()) {
    if (i < arriving) connection.stragglers.emplace_back(connection.peer, connection.up.front());
  }
  connection.peer = absl::StrCat(++num_connections_);
  connection.severed = false;
  connection.passes_heartbeats = true;
}

void Network::Sever(uint32_t shard, size_t rank) {
  SeverMessages(shard, rank);
  hosts_[shard]->connections[rank].passes_heartbeats = false;
}

void Network::SeverMessages(uint32_t shard, size_t rank) {
  hosts_[shard]->connections[rank].severed = true;
}

void Network::StopShard(uint32_t shard) {
  hosts_[shard]->shard.reset();
  for (size_t rank = 0; rank < killed_.size(); ++rank) {
    Disconnect(shard, rank);
    hosts_[shard]->connections[rank].stragglers.clear();
  }
}

void Network::StartShard(uint32_t shard) {
  Host& host = *hosts_[shard];
  host.shard.emplace(ShardEvents{&host, &host, shard == 0 ? archive : nullptr}, now_);
  for (size_t rank = 0; rank < killed_.size(); ++rank) {
    host.connections[rank].peer = alive(rank) ? absl::StrCat(++num_connections_) : "";
    if (!alive(rank)) host.connections[rank].up.clear();
  }
}

void Network::KillWorker(size_t rank, bool frozen) {
  Pending();
  killed_[rank] = true;
  for (uint32_t shard = 0; shard < hosts_.size() && !frozen; ++shard) {
    Disconnect(shard, rank);
    hosts_[shard]->connections[rank].up.clear();
  }
}

void Network::Thaw(size_t rank) {
  killed_[rank] = false;
  for (uint32_t shard = 0; shard < hosts_.size(); ++shard) {
    if (hosts_[shard]->connections[rank].peer.empty()) Disconnect(shard, rank);
  }
}

uint64_t Network::ShardBytes(uint32_t shard) const { return hosts_[shard]->size_bytes; }

}  // namespace thresher::test
