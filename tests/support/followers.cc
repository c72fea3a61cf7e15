#include "tests/support/followers.h"

#include "common/invariant.h"

namespace thresher::test {
namespace {

std::unique_ptr<KeptState> CopyOf(const KeptState& state) {
  std::unique_ptr<KeptState> copy = state.ForOptions(state.config);
  copy->header = state.header;
  return copy;
}

}  // namespace

KeeperAndFollower::KeeperAndFollower(Network& network, std::string job)
    : network_(network),
      job_(std::move(job)),
      subscription_({job_, "", network.num_shards()}, network.random()()) {
  peers_[1].name = "follower";
  for (Peer& peer : peers_) peer.queues.resize(size_t{2} * network.num_shards());
  network.archive = this;
  network.to_follower = [this](uint32_t shard, const PeerId& name, const Message& message) {
    const auto* const peer = std::ranges::find(peers_, name, &Peer::name);
    if (peer == peers_.end() || name.empty()) return false;
    peers_[static_cast<size_t>(peer - peers_.begin())].queues[2 * shard + 1].push_back(message);
    return true;
  };
  network.StartShard(0);
}

size_t KeeperAndFollower::num_pending() const {
  size_t count = 0;
  for (const Peer& peer : peers_) {
    for (const std::deque<Message>& queue : peer.queues) count += queue.empty() ? 0U : 1U;
  }
  return count;
}

void KeeperAndFollower::Deliver(size_t number) {
  for (Peer& peer : peers_) {
    for (uint32_t place = 0; place < peer.queues.size(); ++place) {
      if (peer.queues[place].empty() || number-- > 0) continue;
      const Message message = std::move(peer.queues[place].front());
      peer.queues[place].pop_front();
      const uint32_t shard = place / 2;
      if (place % 2 == 0) return network_.FromFollower(shard, peer.name, message);
      if (&peer == peers_.data()) {
        keeper_.value().Handle(shard, message, network_.now());
      } else {
        THRESHER_ASSERT(subscription_.Handle(shard, message, network_.now()).ok());
      }
      return Advance();
    }
  }
}

void KeeperAndFollower::Tick() {
  if (writing_ != nullptr && network_.random()() % 2 == 0) FinishWrite();
  Advance();
}

void KeeperAndFollower::NoteKilled(uint32_t shard) {
  for (Peer& peer : peers_) {
    peer.queues[size_t{2} * shard].clear();
    peer.queues[2 * shard + 1].clear();
  }
  if (shard != 0) return;
  if (writing_ != nullptr && network_.random()() % 2 == 0) FinishWrite();
  writing_ = nullptr;
  outcome_.reset();
  keeper_.reset();
  peers_[0].name.clear();
  for (std::deque<Message>& queue : peers_[0].queues) queue.clear();
}

void KeeperAndFollower::Attend(const JobId& /*job*/, const std::string& /*run*/,
                               const std::shared_ptr<const wire::JobSpec>& spec,
                               uint32_t /*shard*/) {
  if (keeper_ || (!spec && !stored_)) return;
  const uint64_t id = network_.random()();
  peers_[0].name = absl::StrCat("keeper", id);
  keeper_.emplace(Subscription::Target{job_, "", network_.num_shards()}, id,
                  static_cast<Disk&>(*this), network_.log());
}

absl::StatusOr<std::unique_ptr<KeptState>> KeeperAndFollower::Read() {
  return stored_ ? CopyOf(*stored_) : nullptr;
}

void KeeperAndFollower::Write(const KeptState& state, KeptState::Changes changes) {
  THRESHER_ASSERT(writing_ == nullptr && !outcome_);
  writing_ = &state;
  if (changes.all || !state.staging) return;
  // A journal must get from its last state to this one by the records alone.
  const std::unique_ptr<KeptState> replayed = CopyOf(*stored_);
  HostWeights& weights = replayed->staging.value().weights();
  for (const Record& record : changes.records) {
    weights.Apply(Results::Open(record.bytes, state.config.shape).value(),
                  {0, weights.num_values()});
  }
  THRESHER_ASSERT(std::ranges::equal(weights.bytes(), state.staging->weights().bytes()));
}

absl::StatusOr<std::string> KeeperAndFollower::SetAside() {
  return std::exchange(stored_, nullptr) ? "elsewhere" : "";
}

void KeeperAndFollower::Advance() {
  const auto send = [](Subscription& from, Peer& peer) {
    for (Outgoing& out : std::exchange(from.outbox(), {}))
      peer.queues[size_t{2} * out.shard].push_back(std::move(out.message));
  };
  if (keeper_) {
    keeper_->Tick(network_.now());
    send(keeper_->subscription(), peers_[0]);
  }
  wire::Follow own;
  if (const wire::JobSpec* spec = subscription_.spec()) {
    if (!mirror_)
      mirror_.emplace(ConfigOfSpec(job_, *spec).value(), subscription_, Mirror::Options());
    mirror_->Advance(network_.now());
    own.set_spec(subscription_.update()->spec());
  }
  subscription_.Tick(
      own, [] { return Payload(); }, network_.now());
  send(subscription_, peers_[1]);
}

void KeeperAndFollower::FinishWrite() {
  stored_ = CopyOf(*std::exchange(writing_, nullptr));
  outcome_ = absl::OkStatus();
}

}  // namespace thresher::test
