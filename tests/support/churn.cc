#include "tests/support/churn.h"

#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <optional>

#include "common/status.h"
#include "tests/support/schedule.h"

namespace thresher::test {
namespace {

constexpr absl::Duration kHeartbeatTimeout = absl::Seconds(3);
constexpr absl::Duration kLongestStorm = absl::Seconds(6);
// After the last fault, all must be in one roster within this time.
constexpr absl::Duration kRecovery = absl::Seconds(20);
constexpr size_t kMostWorkers = 9;
// Each gradient has a 1 in a place of its own, so the means show how often it has been counted.
constexpr size_t kMarks = 120;
constexpr size_t kSize = kMarks + 8;

ClientOptions OptionsFor(std::mt19937_64& random) {
  ClientOptions options;
  options.elastic = true;
  options.job = "churn";
  options.world_size = static_cast<int>(1 + random() % 4);
  options.min_workers = random() % 3 == 0 ? 2 : 1;
  if (random() % 4 == 0) options.grace = absl::Seconds(1);
  options.method = std::array{"trim", "trim", "dense", "exdyna", "topk"}[random() % 5];
  options.grain = options.method == "trim" && random() % 2 == 0 ? 4 : 1;
  options.density = 0.1;
  options.wire = WireType::kFloat32;
  options.timeout = 2 * (kLongestStorm + kRecovery);
  options.heartbeat_timeout = kHeartbeatTimeout;
  return options;
}

class Churn : Schedule {
 public:
  Churn(const ClientOptions& options, uint64_t seed, std::ostream* trace)
      : Schedule(kLongestStorm, trace, options, static_cast<uint32_t>(1 + seed % 3),
                 std::vector<Tensor>{{"a", 30}, {"b", kSize - 30}}, seed,
                 seed % 2 == 0 ? kChunkBytes : 32),
        options_(options),
        processes_(network_.num_workers()) {
    faults_left_ = 1 + Below(12);
    fault_gap_ = 5 + Below(uint64_t{60} * network_.num_shards());
    // With `grace`, a slow shard can make any worker late.
    anchored_ = Below(4) != 0 && options.grace == absl::InfiniteDuration();
  }

  absl::Status Run() {
    while (!ending_ || !std::ranges::all_of(processes_, &Process::done)) {
      if (network_.now() > std::max(calm_at_, absl::UnixEpoch() + kLongestStorm) + kRecovery)
        return Broken("the job does not go on");
      THRESHER_RETURN_IF_ERROR(TakeEvent());
    }
    THRESHER_RETURN_IF_ERROR(CheckLineage());
    return CheckNothingIsLeft();
  }

 private:
  struct Process {
    bool started = false;
    bool closing = false;
    bool done = false;
    bool killed = false;
    bool afflicted = false;  // The job has had a reason to drop it.
    bool jumped = false;
    int whole_rounds = 0;  // Since the last fault, with every live worker in the mean.
    absl::Time busy_until = absl::InfinitePast();
    std::optional<absl::Time> frozen_until;
    std::vector<float> gradient;
    std::optional<size_t> mark;  // In `gradient`.
    std::vector<size_t> marks;   // Of the steps that it has committed.
    std::vector<Position> commits;
  };
  struct Commit {
    Position before;
    std::vector<float> means;
    int workers = 0;
    bool skipped = false;
  };

  bool calm() const { return !stormy() && network_.now() >= calm_at_; }
  int NumAlive() const {
    return static_cast<int>(std::ranges::count(processes_, false, &Process::killed));
  }

  absl::Status TakeEvent() {
    // Nothing is to be learnt from faults before the first roster, unless they are few.
    const bool begun = !commits_.empty() || Below(8) == 0;
    if (stormy() && begun && DrawFault()) {
      Strike();
      return absl::OkStatus();
    }
    const std::vector<Path> paths = network_.Pending();
    ready_.clear();
    for (size_t number = 0; number < processes_.size(); ++number) {
      const Process& process = processes_[number];
      if (process.done || process.frozen_until || process.busy_until > network_.now()) continue;
      if (!network_.worker(number).waiting()) ready_.push_back(number);
    }
    if (paths.empty() && ready_.empty()) {
      Tick();
      return absl::OkStatus();
    }
    const uint64_t choice = Below(paths.size() + ready_.size());
    if (choice >= paths.size()) return Advance(ready_[choice - paths.size()]);
    Deliver(paths[choice], /*repeat=*/stormy() && Below(30) == 0);
    return absl::OkStatus();
  }

  void Tick() {
    TickNetwork();
    for (size_t number = 0; number < processes_.size(); ++number) {
      std::optional<absl::Time>& until = processes_[number].frozen_until;
      if (!until || *until > network_.now()) continue;
      Note("thaw w", number);
      network_.Thaw(number);
      until.reset();
    }
    if (!stormy() && NumAlive() < std::max(options_.world_size, options_.min_workers)) Join();
  }

  void Join() {
    Note("start w", processes_.size());
    network_.AddWorker();
    processes_.emplace_back();
    Disturb(network_.now());
  }

  void Disturb(absl::Time until) {
    calm_at_ = std::max(calm_at_, until + Network::kTick);
    for (Process& process : processes_) process.whole_rounds = 0;
  }

  void Strike() {
    const auto shard = static_cast<uint32_t>(Below(network_.num_shards()));
    const size_t number = Below(processes_.size());
    const uint64_t kind = Below(14);
    Disturb(network_.now());
    if (kind < 3) {
      KillShard(shard, /*restarts_at_once=*/kind > 0);
    } else if (kind < 5) {
      if (processes_.size() < kMostWorkers) Join();
    } else if (processes_[number].killed || processes_[number].frozen_until) {
      return;
    } else if (kind < 7) {
      Note("disconnect w", number, " s", shard);
      network_.Disconnect(shard, number);
      if (number == 0) anchor_back_at_ = network_.now() + 2 * Network::kTick;
    } else if (number > 0 || !anchored_) {
      Afflict(number, shard, kind - 7);
    }
  }

  void Afflict(size_t number, uint32_t shard, uint64_t kind) {
    Process& process = processes_[number];
    const absl::Time until = InTicks(20);
    process.afflicted = true;
    if (kind < 2) {
      Note("kill w", number);
      network_.KillWorker(number, /*frozen=*/false);
      process.killed = process.done = true;
      return;
    }
    Disturb(until);
    if (kind == 2) {
      Note("w", number, " closes early");
      network_.worker(number).Close(network_.now());
      process.killed = process.closing = true;
    } else if (kind == 3) {
      Note("freeze w", number);
      network_.KillWorker(number, /*frozen=*/true);
      process.frozen_until = until;
    } else if (kind == 4) {
      Note("w", number, " is slow");
      process.busy_until = until;
    } else {
      Cut(number, kind == 5 ? std::optional(shard) : std::nullopt, until);
    }
  }

  // The next thing that the worker's own program does.
  absl::Status Advance(size_t number) {
    Process& process = processes_[number];
    Worker& worker = network_.worker(number);
    if (worker.ended()) {
      process.done = true;
      return process.closing ? absl::OkStatus() : WithContext(worker.failure(), "a worker failed");
    }
    if (std::exchange(process.started, false)) return Finish(number);
    const auto has_recovered = [](const Process& other) {
      return other.killed || other.whole_rounds > 1;
    };
    const bool ending = calm() && std::ranges::all_of(processes_, has_recovered);
    process.gradient.assign(kSize, 0);
    for (size_t i = kMarks; i < kSize; ++i)
      process.gradient[i] = static_cast<float>(Below(99)) / 128;
    process.mark = num_marks_ < kMarks ? std::optional(num_marks_++) : std::nullopt;
    if (process.mark) process.gradient[*process.mark] = 1;
    if (Below(40) == 0) process.gradient.back() = NAN;
    process.started = true;
    Note("w", number, " starts a step");
    THRESHER_RETURN_IF_ERROR(network_.Push(number, process.gradient));
    THRESHER_RETURN_IF_ERROR(worker.Start(network_.now()));
    worker.Tick(network_.now());
    if (ending) CloseAll();
    return absl::OkStatus();
  }

  absl::Status Finish(size_t number) {
    Process& process = processes_[number];
    Worker& worker = network_.worker(number);
    const ResultLog& result_log = worker.roster_client()->result_log();
    const Position before = result_log.committed();
    THRESHER_ASSIGN_OR_RETURN(const StepStats stats, worker.Finish());
    const Position after = result_log.committed();
    Note("w", number, " commits round ", before.round, " of ", stats.workers, " workers");
    if (stats.step != before.step) return Broken("worker %d reports another step", number);
    if (!process.commits.empty() && before.IsBehind(process.commits.back())) {
      return Broken("worker %d has gone back", number);
    }
    process.jumped |= !process.commits.empty() && before != process.commits.back();
    process.commits.push_back(after);
    if (process.mark && !stats.skipped) process.marks.push_back(*process.mark);
    // Newcomers found the job anew at a restarted shard that no member reaches in time.
    const bool refounded =
        before.round == 0 && !commits_.empty() && !commits_.contains(after.history);
    if (refounded && network_.now() <= anchor_back_at_) anchored_ = false;
    const Commit commit = {before, process.gradient, stats.workers, stats.skipped};
    const Commit& first = commits_.try_emplace(after.history, commit).first->second;
    if (first.before != before || first.workers != stats.workers ||
        Bits(first.means) != Bits(commit.means)) {
      return Broken("worker %d has other bits for round %d", number, before.round);
    }
    if (calm() && stats.workers == NumAlive()) ++process.whole_rounds;
    if (Below(3) != 0) process.busy_until = std::max(process.busy_until, InTicks(2));
    return absl::OkStatus();
  }

  // All close at once, wherever they are in a round.
  void CloseAll() {
    ending_ = true;
    for (size_t number = 0; number < processes_.size(); ++number) {
      Process& process = processes_[number];
      if (std::exchange(process.closing, true) || process.killed) continue;
      Note("w", number, " closes");
      network_.worker(number).Close(network_.now());
    }
  }

  absl::Status CheckLineage() {
    Position last;
    for (const Process& process : processes_) {
      if (!process.killed && last.IsBehind(process.commits.back())) last = process.commits.back();
    }
    std::map<uint64_t, uint64_t> lineage;  // The history after each round.
    std::vector<float> counted(kMarks);
    for (Position at = last; at.round > 0;) {
      const auto found = commits_.find(at.history);
      // Its results may have come whole only to a worker that then died.
      if (found == commits_.end()) return CheckWithGap(at);
      const Commit& commit = found->second;
      lineage[at.round] = at.history;
      for (size_t mark = 0; mark < kMarks && !commit.skipped; ++mark) {
        counted[mark] += commit.means[mark] * static_cast<float>(commit.workers);
      }
      at = commit.before;
    }
    if (std::ranges::max(counted) > 1.01F) return Broken("a contribution has counted twice");
    for (size_t number = 0; number < processes_.size(); ++number) {
      THRESHER_RETURN_IF_ERROR(CheckProcess(number, lineage, counted));
    }
    return absl::OkStatus();
  }

  absl::Status CheckWithGap(const Position& gap) const {
    if (!anchored_ || gap.round < processes_[0].commits.front().round) return absl::OkStatus();
    return Broken("nobody has committed round %d", gap.round - 1);
  }

  // While one member lasts, only a worker that was dropped can have had a round that the job lacks.
  absl::Status CheckProcess(size_t number, const std::map<uint64_t, uint64_t>& lineage,
                            const std::vector<float>& counted) {
    const Process& process = processes_[number];
    if (process.afflicted || !anchored_ || processes_[0].commits.front().round > 1) {
      return absl::OkStatus();
    }
    if (process.jumped) return Broken("worker %d was dropped for no reason", number);
    for (const Position& commit : process.commits) {
      if (lineage.at(commit.round) == commit.history || commits_.at(commit.history).skipped)
        continue;
      return Broken("round %d of worker %d has been undone", commit.round - 1, number);
    }
    if (process.commits.back().round < lineage.rbegin()->first) return absl::OkStatus();
    std::vector<float> residual = network_.worker(number).Residual(0).value();
    std::ranges::copy(network_.worker(number).Residual(1).value(), std::back_inserter(residual));
    for (const size_t mark : process.marks) {
      if (std::abs(counted[mark] + residual[mark] - 1) < 0.01F) continue;
      return Broken("a contribution of worker %d has been lost", number);
    }
    return absl::OkStatus();
  }

  absl::Status CheckNothingIsLeft() {
    for (int tick = 0; tick < 100; ++tick) {
      for (std::vector<Path> paths; !(paths = network_.Pending()).empty();) {
        network_.Deliver(paths[0]);
      }
      bool empty = true;
      for (uint32_t number = 0; number < network_.num_shards(); ++number) {
        empty &= network_.shard(number)->idle() && network_.shard(number)->buffered_bytes() == 0;
      }
      if (empty) return absl::OkStatus();
      network_.Tick();
    }
    return Broken("a shard still holds something of the job");
  }

  const ClientOptions options_;
  std::deque<Process> processes_;
  bool anchored_;                                     // The first worker is spared.
  absl::Time anchor_back_at_ = absl::InfinitePast();  // After its connection has broken.
  absl::Time calm_at_ = absl::UnixEpoch();
  std::vector<size_t> ready_;
  std::map<uint64_t, Commit> commits_;  // By the history after them.
  size_t num_marks_ = 0;
  bool ending_ = false;
};

}  // namespace

absl::Status RunChurn(uint64_t seed, std::ostream* trace) {
  std::mt19937_64 random(seed);
  const ClientOptions options = OptionsFor(random);
  return Churn(options, random(), trace).Run();
}

}  // namespace thresher::test
