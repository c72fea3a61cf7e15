#include "tests/support/storm.h"

#include <cmath>
#include <map>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "tests/support/schedule.h"
#include "tests/support/simulation.h"

namespace thresher::test {
namespace {

constexpr absl::Duration kHeartbeatTimeout = absl::Seconds(15);
// Shorter than any timeout, so that these faults must never end a job.
constexpr absl::Duration kLongestStorm = absl::Seconds(4);
// A worker gives up a silent connection after a third of 0.8 of the heartbeat timeout, and a tick.
constexpr absl::Duration kLongestSeverance = absl::Milliseconds(4250);
constexpr absl::Duration kLongestPause = absl::Seconds(20);
constexpr absl::Duration kTimeout = absl::Seconds(60);

// Whether `text` has "rank 2", or 2 in a list after "ranks".
bool NamesRank(absl::string_view text, size_t rank) {
  bool in_list = false;
  for (const absl::string_view word :
       absl::StrSplit(text, absl::ByAnyChar(" ,("), absl::SkipEmpty())) {
    if (in_list && word == absl::StrCat(rank)) return true;
    in_list = absl::StartsWith(word, "rank") || (in_list && word[0] >= '0' && word[0] <= '9');
  }
  return false;
}

// A job, and what it gives when nothing goes wrong.
struct Script {
  Script(const Variant& variant, uint64_t seed) {
    std::mt19937_64 random(seed);
    options.world_size = static_cast<int>(1 + random() % 6);
    variant.Configure(options);
    options.density = 0.1;
    options.timeout = kTimeout;
    options.heartbeat_timeout = kHeartbeatTimeout;
    // A closing rank must outlast the faults too.
    options.close_timeout = kLongestStorm + kLongestSeverance + absl::Seconds(1);
    shards = static_cast<uint32_t>(1 + random() % 3);
    const uint64_t size = 1 + random() % 120;
    tensors = {{"a", size / 4}, {"b", size - size / 4}};
    if (random() % 4 == 0) options.num_slices = 2;
    // About the norm of a gradient, so that some are clipped and some are not.
    if (random() % 4 == 0)
      options.max_grad_norm = std::sqrt(static_cast<double>(size) * options.num_slices);
    Simulation calm(options, shards, tensors, seed);
    for (size_t step = 0, steps = 2 + random() % 4; step < steps; ++step) {
      Vectors gradients = NoiseForRanks(options.world_size * options.num_slices, size, random());
      if (random() % 8 == 0) gradients[random() % gradients.size()][0] = NAN;
      inputs.push_back(gradients);
      residuals.push_back(calm.Residuals());
      for (size_t process = 0; process < gradients.size(); ++process) {
        if (!Push(calm, step, process, gradients[process]).ok()) throw std::logic_error("no push");
      }
      calm.Exchange();
      results.push_back(gradients);
    }
    residuals.push_back(calm.Residuals());
  }

  size_t RankOf(size_t process) const { return process % static_cast<size_t>(options.world_size); }
  size_t SliceOf(size_t process) const { return process / static_cast<size_t>(options.world_size); }

  // `gradient` holds the process's input for that step.
  absl::Status Push(Network& network, size_t step, size_t process,
                    std::span<float> gradient) const {
    THRESHER_RETURN_IF_ERROR(network.Push(process, gradient));
    if (options.num_slices == 1) return absl::OkStatus();
    double squares = 0;
    for (size_t other = 0; other < inputs[step].size(); ++other) {
      if (RankOf(other) != RankOf(process)) continue;
      for (const double value : inputs[step][other]) squares += value * value;
    }
    return network.worker(process).SetGradientNorm(std::sqrt(squares));
  }

  ClientOptions options;
  uint32_t shards = 0;
  std::vector<Tensor> tensors;
  std::vector<Vectors> inputs;     // By step, and then by process.
  std::vector<Vectors> results;    // The same.
  std::vector<Vectors> residuals;  // Before each step, and after the last.
};

// The calm run has no chunks. In half of the storms, a shard's values take a few.
uint64_t ChunkBytes(const Script& script, uint64_t seed) {
  if (seed % 2 == 0) return kChunkBytes;
  return script.options.method == "dense" ? 64 : 4;
}

class Storm {
 public:
  Storm(const Script& script, uint64_t seed, std::ostream* trace)
      : script_(script),
        trace_(trace),
        network_(script.options, script.shards, script.tensors, seed, ChunkBytes(script, seed)),
        ranks_(network_.num_workers()),
        faults_left_(Below(25)),
        fault_gap_(2 + Below(12 * ranks_.size() * script.shards)),
        fatal_(Below(6) == 0),
        lost_heartbeat_fifths_(Below(2) * Below(6)) {
    network_.loses_heartbeat = [this](Path) {
      return stormy() && Below(5) < lost_heartbeat_fifths_;
    };
    network_.on_delivery = [this](Path path, const Message& message) { Watch(path, message); };
  }

  absl::Status Run() {
    while (!std::ranges::all_of(ranks_, &Rank::done)) {
      if (network_.now() > absl::UnixEpoch() + 4 * kTimeout) return Broken("the job hangs");
      THRESHER_RETURN_IF_ERROR(TakeEvent());
      THRESHER_RETURN_IF_ERROR(CheckInvariants());
    }
    return CheckNothingIsLeft();
  }

 private:
  struct Rank {
    size_t step = 0;  // How many it has finished.
    bool started = false;
    bool done = false;
    absl::Time busy_until = absl::InfinitePast();
    absl::Time waiting_since;
    std::vector<float> gradient;
  };

  uint64_t Below(uint64_t limit) { return network_.random()() % limit; }
  bool stormy() const { return network_.now() < absl::UnixEpoch() + kLongestStorm; }

  template <typename... Parts>
  void Note(const Parts&... parts) {
    if (trace_ == nullptr) return;
    *trace_ << network_.now() - absl::UnixEpoch() << ' ' << absl::StrCat(parts...) << '\n';
  }

  absl::Status TakeEvent() {
    if (stormy() && faults_left_ > 0 && Below(fault_gap_) == 0) {
      --faults_left_;
      Strike();
      return absl::OkStatus();
    }
    const std::vector<Path> paths = network_.Pending();
    std::vector<size_t> ready;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      const bool busy = ranks_[rank].busy_until > network_.now() && !network_.worker(rank).ended();
      if (!ranks_[rank].done && !busy && !network_.worker(rank).waiting()) ready.push_back(rank);
    }
    if (paths.empty() && ready.empty()) {
      Tick();
      return absl::OkStatus();
    }
    const uint64_t choice = Below(paths.size() + ready.size());
    if (choice >= paths.size()) return Advance(ready[choice - paths.size()]);
    network_.Deliver(paths[choice], stormy() && Below(20) == 0);
    return absl::OkStatus();
  }

  void Tick() {
    network_.Tick();
    for (uint32_t shard = 0; shard < script_.shards; ++shard) {
      if (network_.shard(shard) != nullptr || (stormy() && Below(2) == 0)) continue;
      Note("start s", shard);
      network_.StartShard(shard);
    }
  }

  void Strike() {
    const auto shard = static_cast<uint32_t>(Below(script_.shards));
    const size_t rank = Below(ranks_.size());
    const uint64_t kind = Below(11);
    if (kind == 10) {
      Note("sever w", rank, " s", shard);
      network_.Sever(shard, rank);
      calm_at_ = std::max(calm_at_, network_.now() + kLongestSeverance);
    } else if (kind < 3) {
      Note("disconnect w", rank, " s", shard);
      network_.Disconnect(shard, rank);
    } else if (kind < 6) {
      Note("kill s", shard);
      network_.StopShard(shard);
      if (kind > 3) network_.StartShard(shard);
    } else if (kind < 9) {
      Note("delay");
      Tick();
    } else if (fatal_ && !killed_ && !ranks_[rank].done) {
      Note("kill w", rank);
      network_.KillWorker(rank, /*frozen=*/Below(2) == 0);
      killed_ = rank;
      ranks_[rank].done = true;
    }
  }

  // The next thing that the rank's own program does.
  absl::Status Advance(size_t number) {
    Rank& rank = ranks_[number];
    Worker& worker = network_.worker(number);
    if (worker.ended()) return Conclude(number);
    if (std::exchange(rank.started, false)) {
      Note("w", number, " finishes step ", rank.step);
      THRESHER_RETURN_IF_ERROR(worker.Finish().status());
      if (Bits(rank.gradient) !=
          Bits(script_.results[rank.step++][number - script_.RankOf(number)])) {
        return Broken("rank %d has other bits than without faults", number);
      }
      if (Below(4) == 0)
        rank.busy_until = network_.now() + (Below(40) == 0 ? kLongestPause : absl::Seconds(1));
    } else if (rank.step == script_.inputs.size()) {
      Note("w", number, " closes");
      worker.Close(network_.now());
    } else {
      Note("w", number, " starts step ", rank.step);
      rank.gradient = script_.inputs[rank.step][number];
      rank.started = true;
      rank.waiting_since = network_.now();
      THRESHER_RETURN_IF_ERROR(script_.Push(network_, rank.step, number, rank.gradient));
      return worker.Start(network_.now());
    }
    return absl::OkStatus();
  }

  absl::Status Conclude(size_t number) {
    Rank& rank = ranks_[number];
    Worker& worker = network_.worker(number);
    rank.done = true;
    const absl::Status error = worker.Finish().status();
    Note("w", number, " has ended: ", error.message());
    std::vector<float> residual;
    const ClientState state = worker.CarriedStateBetweenSteps().value()->Save().value();
    for (const auto& part : state.residuals)
      std::ranges::copy(part.values, back_inserter(residual));
    if (residual != script_.residuals[rank.step][number]) {
      return Broken("rank %d does not hold the residual of the steps that it finished", number);
    }
    if (rank.step == script_.inputs.size()) return absl::OkStatus();
    if (!killed_ || script_.SliceOf(*killed_) != script_.SliceOf(number)) {
      return Broken("rank %d failed, though none was killed: %s", number, error.message());
    }
    const size_t dead = script_.RankOf(*killed_);
    if (!NamesRank(error.message(), dead) || CauseOf(error).rank != static_cast<int>(dead)) {
      return Broken("rank %d does not name the dead rank %d: %s", number, dead, error.message());
    }
    // Until a job has taken a step, a dead rank may be one that has yet to start.
    const absl::Time since = std::max(rank.waiting_since, calm_at_);
    if (rank.started && rank.step > 0 && network_.now() > since + kHeartbeatTimeout) {
      return Broken("rank %d heard of the death too late: %s", number, error.message());
    }
    return absl::OkStatus();
  }

  // Whatever is sent again, by a worker or by a restarted shard, must be the same bytes.
  void Watch(Path path, const Message& message) {
    const wire::Header& header = message.header;
    Note("w", path.rank, path.up ? " > s" : " < s", path.shard, ": kind ", header.body_case(),
         ", round ", header.round());
    if (message.payload.size() == 0) return;
    const auto key = std::tuple(path, header.has_hello() ? 0 : header.round(), header.body_case(),
                                header.relay().stage() + header.chunk().number());
    const std::span<const uint8_t> bytes = message.payload.bytes();
    const auto [first, added] = seen_.try_emplace(key, bytes.begin(), bytes.end());
    changed_ |= !std::ranges::equal(first->second, bytes);
  }

  absl::Status CheckInvariants() {
    if (changed_) return Broken("a message changed when it was sent again");
    const int size = script_.options.world_size;
    for (auto slice = ranks_.begin(); slice != ranks_.end(); slice += size) {
      const auto [slowest, fastest] =
          std::ranges::minmax_element(slice, slice + size, {}, &Rank::step);
      if (fastest->step > slowest->step + 1) return Broken("a rank is two steps ahead");
    }
    for (size_t number = 0; number < ranks_.size(); ++number) {
      const Rank& rank = ranks_[number];
      if (rank.started && Bits(rank.gradient) != Bits(script_.inputs[rank.step][number])) {
        return Broken("the gradient of rank %d changed before its commit", number);
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckNothingIsLeft() {
    network_.on_delivery = nullptr;
    for (int tick = 0; tick < 1000; ++tick) {
      for (std::vector<Path> paths; !(paths = network_.Pending()).empty();)
        network_.Deliver(paths[0]);
      // Ends what is queued for a dead worker, as its connection's end would.
      for (uint32_t shard = 0; killed_ && shard < script_.shards; ++shard) {
        network_.Disconnect(shard, *killed_, /*lose_all=*/true);
      }
      bool empty = true;
      for (uint32_t number = 0; number < script_.shards; ++number) {
        const Shard* shard = network_.shard(number);
        empty &= shard == nullptr || (shard->idle() && shard->buffered_bytes() == 0);
      }
      if (empty) return absl::OkStatus();
      network_.Tick();
    }
    return Broken("a shard still holds something of the job");
  }

  const Script& script_;
  std::ostream* const trace_;
  Network network_;
  std::vector<Rank> ranks_;
  uint64_t faults_left_;
  const uint64_t fault_gap_;
  const bool fatal_;
  const uint64_t lost_heartbeat_fifths_;
  absl::Time calm_at_ = absl::UnixEpoch() + kLongestStorm;  // When every connection works again.
  std::optional<size_t> killed_;
  std::map<std::tuple<Path, uint64_t, int, uint32_t>, std::vector<uint8_t>> seen_;
  bool changed_ = false;
};

}  // namespace

absl::Status RunStorm(const Variant& variant, uint64_t seed, std::ostream* trace) {
  const Script script(variant, seed);
  return Storm(script, ~seed, trace).Run();
}

}  // namespace thresher::test
