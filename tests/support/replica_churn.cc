#include "tests/support/replica_churn.h"

#include <array>
#include <deque>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "common/faults.h"
#include "tests/support/followers.h"
#include "tests/support/replica_program.h"
#include "tests/support/schedule.h"

namespace thresher::test {
namespace {

using Stage = ReplicaProgram::Stage;

constexpr absl::Duration kTimeout = absl::Seconds(40);
constexpr absl::Duration kLongestStorm = absl::Seconds(8);
constexpr absl::Duration kLongestRun = absl::Seconds(150);
constexpr size_t kMostSites = 7;

Script ScriptFor(std::mt19937_64& random) {
  Script script;
  ReplicaOptions& options = script.options;
  options.job = "churn";
  options.elastic = random() % 5 != 0;
  options.world_size = static_cast<int>(1 + random() % 3);
  options.density = 0.25;
  options.wire = WireType::kFloat32;
  options.timeout = kTimeout;
  options.heartbeat_timeout = absl::Seconds(options.elastic ? 3 : 30);
  if (options.elastic && random() % 6 == 0) options.grace = absl::Seconds(1);
  if (random() % 5 == 0) {
    options.send = Send::kGradients;
  } else {
    options.every = static_cast<int>(1 + random() % 3);
    options.delay = static_cast<int>(random() % static_cast<uint64_t>(options.every + 1));
  }
  script.steps = 6 + random() % 10;
  if (random() % 4 == 0) script.sync_at = 1 + random() % (script.steps - 1);
  if (random() % 6 == 0) script.merge = MergeRule::kSparse;
  return script;
}

void SetOwnPace(Script& script, std::mt19937_64& random) {
  ReplicaOptions& options = script.options;
  options.pace = Pace::kOwn;
  options.send = Send::kUpdates;
  options.delay.reset();
  script.steps *= 1 + random() % 3;
  script.draws_rows = true;
  if (random() % 2 == 0) return;
  options.density = ReplicaOptions().density;
  options.wire = ReplicaOptions().wire;
}

// One worker, and what has been done to it.
struct Site {
  Site(Network& network, Script script) : program(network, std::move(script)) {}

  bool over() const { return program.stage() == Stage::kOver; }

  ReplicaProgram program;
  bool founder = false;                // It is one of the first workers, and has entered the job.
  bool entered_after_restart = false;  // Of the lead shard, where it may have met another job.
  bool afflicted = false;              // The job has had a reason to drop it.
  bool has_fallen_behind = false;      // As when another has brought a further checkpoint.
  bool was_set_back = false;  // It had to take the job's state after it had come to its last step.
  absl::Time busy_until = absl::InfinitePast();
  Position reached;
  Position kept_at_start;
  std::vector<ProgramCheckpoint> saved;  // After each step.
  std::optional<float> origin;           // Of the weights that it has trained.
  std::optional<absl::Time> frozen_until;
  int64_t step_ticks = 0;  // At the workers' own pace: what each step takes at least.
};

class ReplicaChurn : Schedule {
 public:
  ReplicaChurn(const Script& script, uint64_t seed, bool has_faults, std::ostream* trace)
      : Schedule(kLongestStorm, trace, static_cast<uint32_t>(1 + script.steps % 2), seed),
        script_(script) {
    faults_left_ = has_faults ? 1 + Below(10) : 0;
    fault_gap_ = 10 + Below(150);
    // With `grace`, a slow shard can make any worker late.
    anchored_ = Below(2) == 0 && script.options.grace == absl::InfiniteDuration();
    network_.on_log = [this](const std::string& text) {
      Note(text);
      ended_ |= absl::StrContains(text, "finished");
    };
  }

  // Before Run. The job then lasts long enough to be kept, and can lose all its workers at once.
  void AddKeeper() {
    followers_.emplace(network_, script_.options.job);
    fault_gap_ *= 2;  // They add events.
  }

  // `checkpoints` is empty, or has one for each founder.
  absl::Status Run(const std::vector<ProgramCheckpoint>& checkpoints = {}) {
    for (size_t rank = 0; std::cmp_less(rank, script_.options.world_size); ++rank) {
      Start(/*founder=*/true,
            checkpoints.empty() ? std::nullopt : std::optional(checkpoints[rank]));
    }
    while (!std::ranges::all_of(sites_, &Site::over)) {
      if (network_.now() > absl::UnixEpoch() + kLongestRun) return Broken("the job does not end");
      THRESHER_RETURN_IF_ERROR(TakeEvent());
    }
    return followers_ ? CheckLateWorker() : CheckRows();
  }

  const std::vector<uint32_t>& last_weights() const { return last_weights_; }
  const ProgramCheckpoint& CheckpointOf(size_t site, size_t number) const {
    const std::vector<ProgramCheckpoint>& saved = sites_[site].saved;
    return saved.at(std::min(number, saved.size() - 1));
  }

 private:
  bool elastic() const { return script_.options.elastic; }
  bool own_pace() const { return script_.options.pace == Pace::kOwn; }
  uint32_t lead() { return network_.worker(0).config().shape.lead_shard(); }

  void Start(bool founder, std::optional<ProgramCheckpoint> checkpoint) {
    Script script = script_;
    script.incarnation = network_.random()() | 4;
    script.origin = static_cast<float>(sites_.size() + 1);
    script.data_seed = Mix(sites_.size());
    if (!elastic()) script.options.rank = static_cast<int>(sites_.size());
    if (!founder) script.options.world_size = 1;
    if (sites_.size() != 1) script.flip_at = 0;
    if (elastic() && Below(6) == 0) script.steps -= Below(3);
    script.sync_at = std::min(script.sync_at, script.steps - 1);
    if (own_pace()) script.options.samples = static_cast<double>(Below(3) * 8);
    Note("start w", sites_.size(), " at step ", checkpoint ? checkpoint->replica.step : 0);
    script.checkpoint = std::move(checkpoint);
    Site& site = sites_.emplace_back(network_, std::move(script));
    if (own_pace()) site.step_ticks = static_cast<int64_t>(Below(2) * Below(5));
    if (followers_ && followers_->stored() != nullptr)
      site.kept_at_start = followers_->stored()->position();
  }

  // It loads nothing, or some worker's checkpoint, as that was saved or as if under another name.
  void StartNewcomer() {
    if (sites_.size() >= kMostSites) return;
    std::optional<ProgramCheckpoint> checkpoint;
    const size_t source = Below(sites_.size());
    const size_t count = sites_[source].saved.size();
    if (count > 0 && Below(2) == 0) checkpoint = CheckpointOf(source, Below(count));
    if (checkpoint && Below(4) == 0) {
      checkpoint->replica.job = "another";
      has_foreign_checkpoint_ = true;
    }
    Start(/*founder=*/false, checkpoint);
  }

  absl::Status TakeEvent() {
    if (stormy() && DrawFault()) {
      Strike();
      return absl::OkStatus();
    }
    const std::vector<Path> paths = network_.Pending();
    ready_.clear();
    pacing_.clear();
    for (Site& site : sites_) {
      if (site.frozen_until) continue;
      if (site.program.CanKeepPace()) pacing_.push_back(&site.program);
      if (site.busy_until <= network_.now() && site.program.CanGoOn()) ready_.push_back(&site);
    }
    // At their own pace, workers need not wait for messages, and so time can pass while those
    // travel.
    const size_t own = paths.size() + ready_.size() + pacing_.size();
    const size_t others = followers_ ? followers_->num_pending() : 0;
    if (own + others == 0 || ((own_pace() || followers_) && Below(followers_ ? 200 : 100) == 0)) {
      Tick();
      return followers_ ? CheckFollowers() : absl::OkStatus();
    }
    if (const uint64_t choice = others > 0 ? Below(own + others) : 0; choice >= own) {
      followers_->Deliver(choice - own);
      return absl::OkStatus();
    }
    const uint64_t choice = Below(own);
    if (choice >= paths.size() + ready_.size()) {
      pacing_[choice - paths.size() - ready_.size()]->KeepPace();
      return absl::OkStatus();
    }
    if (choice >= paths.size()) return GoOn(*ready_[choice - paths.size()]);
    const Path path = paths[choice];
    Deliver(path);
    if (!path.up) sites_[path.rank].program.Wake();
    return absl::OkStatus();
  }

  void Tick() {
    TickNetwork();
    if (followers_) followers_->Tick();
    for (Site& site : sites_) {
      site.program.Wake();
      if (!site.frozen_until || *site.frozen_until > network_.now()) continue;
      Note("thaw w", site.program.number());
      network_.Thaw(site.program.number());
      site.frozen_until.reset();
    }
    if (network_.now() == newcomer_at_) StartNewcomer();
  }

  void Strike() {
    const auto shard = static_cast<uint32_t>(Below(network_.num_shards()));
    const size_t number = Below(sites_.size());
    Site& site = sites_[number];
    const uint64_t kind = Below(elastic() ? 16 : 5);
    if (followers_ && !anchored_ && Below(8) == 0) {
      Note("kill all workers");
      for (Site& each : sites_) {
        each.afflicted = true;
        if (!each.over()) each.program.Kill();
        each.frozen_until.reset();
      }
      Start(/*founder=*/false, std::nullopt);
    } else if (kind < 3) {
      lead_restarted_ |= shard == lead();
      end_forgotten_ |= ended_ && shard == lead() && !followers_;
      if (followers_) followers_->NoteKilled(shard);
      KillShard(shard, /*restarts_at_once=*/kind > 0);
    } else if (kind >= 5 && kind < 8) {
      StartNewcomer();
    } else if (site.frozen_until || site.over()) {
      return;
    } else if (kind < 5) {
      Note("disconnect w", number, " s", shard);
      if (network_.alive(number)) network_.Disconnect(shard, number);
    } else if (has_job_ && (number > 0 || !anchored_)) {
      Afflict(site, shard, kind - 8);
    }
  }

  void Afflict(Site& site, uint32_t shard, uint64_t kind) {
    ReplicaProgram& program = site.program;
    site.afflicted = true;
    if (kind < 2) {
      Note("kill w", program.number());
      if (program.stage() != Stage::kOver) program.Kill();
    } else if (kind < 4) {
      Freeze(site, InTicks(30));
    } else if (kind == 4 && !anchored_) {
      // The whole job looks dead, and another may begin under its name.
      newcomer_at_ = InTicks(16);
      for (Site& each : sites_) Freeze(each, InTicks(40));
    } else if (kind == 5 && !program.machine().busy()) {
      Note("w", program.number(), " is stuck");
      ++num_stuck_;
      stuck_at_ = std::max(stuck_at_, program.machine().step());
      site.busy_until = network_.now() + (Below(2) == 0 ? kTimeout * 5 / 4 : absl::Seconds(3));
    } else if (kind > 5) {
      Cut(program.number(), kind == 6 ? std::optional(shard) : std::nullopt, InTicks(20));
    }
  }

  void Freeze(Site& site, absl::Time until) {
    if (!network_.alive(site.program.number())) return;
    Note("freeze w", site.program.number());
    network_.KillWorker(site.program.number(), /*frozen=*/true);
    site.afflicted = true;
    site.frozen_until = until;
  }

  absl::Status GoOn(Site& site) {
    ReplicaProgram& program = site.program;
    const Stage stage = program.stage();
    const ReplicaMachine::State state = program.machine().state();
    program.GoOn();
    if (program.machine().state() != state) {
      Note("w", program.number(), " is ", NameOf(program.machine().state()), " at step ",
           program.machine().step());
    }
    site.has_fallen_behind |= site.founder && state == ReplicaMachine::State::kCatchingUp;
    site.was_set_back |= state == ReplicaMachine::State::kCatchingUp && stage == Stage::kBeginSync;
    // At its own pace, one that misses a restarted shard's roster catches up only after its step.
    const RosterClient* rosters = program.worker().roster_client();
    site.has_fallen_behind |=
        own_pace() && lead_restarted_ && rosters != nullptr && rosters->adrift();
    is_ending_ |= program.machine().state() == ReplicaMachine::State::kEnding;
    if (program.stage() == stage) return absl::OkStatus();
    if (program.stage() == Stage::kClosing) return CheckEnd(site);
    if (program.stage() != Stage::kComputing) return absl::OkStatus();
    if (!site.founder) site.entered_after_restart = lead_restarted_;
    site.founder = std::cmp_less(program.number(), script_.options.world_size);
    site.busy_until = std::max(site.busy_until, network_.now() + program.machine().rest());
    if (followers_ || Below(2) == 0) site.busy_until = std::max(site.busy_until, InTicks(2));
    if (own_pace()) {
      const bool pauses = Below(50) == 0;
      const int64_t ticks = pauses ? 40 : site.step_ticks;
      site.busy_until = std::max(site.busy_until, network_.now() + ticks * Network::kTick);
    }
    if (stage != Stage::kAfterStep) return absl::OkStatus();
    if (site.saved.size() < 8) site.saved.push_back(program.Save());
    return CheckStep(site);
  }

  absl::Status CheckStep(Site& site) {
    ReplicaProgram& program = site.program;
    if (program.machine().finished()) return absl::OkStatus();  // The step has found the job ended.
    const size_t number = program.number();
    const RosterClient* rosters = program.worker().roster_client();
    uint64_t exchanges = program.worker().carried().progress().step;
    if (own_pace())
      exchanges = program.machine().pacer()->backlog().first_step().value_or(exchanges);
    // A sync moves a fixed job's shared weights between two exchanges.
    const Position position = rosters != nullptr ? rosters->result_log().applied()
                                                 : Position{0, exchanges, program.num_syncs()};
    const std::vector<uint32_t> bits = Bits(program.shared_weights());
    if (shared_.try_emplace({position.step, position.history}, bits).first->second != bits) {
      return Broken("worker %d has other shared weights after %d exchanges", number, exchanges);
    }
    if ((elastic() || own_pace()) && program.schedule() != program.machine().step()) {
      return Broken("the schedule of worker %d is at another step", number);
    }
    const Position before = std::exchange(site.reached, position);
    if (std::pair(position.trained, position.step) < std::pair(before.trained, before.step))
      return Broken("worker %d has taken less trained weights", number);
    if (position.job == site.kept_at_start.job ? position.trained < site.kept_at_start.trained
                                               : site.kept_at_start.job != 0 && !lead_restarted_ &&
                                                     !site.program.script().checkpoint) {
      return Broken("worker %d trains on from less than the keeper had", number);
    }
    if (before.job != 0 && position.job != before.job)
      return Broken("worker %d has changed its job", number);
    if (elastic() && position.job == 0) return absl::OkStatus();
    has_job_ = true;
    if (const float origin = program.shared_weights()[0]; site.origin.value_or(origin) != origin) {
      return Broken("worker %d has weights that another job has trained", number);
    }
    site.origin = program.shared_weights()[0];
    return absl::OkStatus();
  }

  // Both hold the weights that workers have at the same position.
  absl::Status CheckFollowers() {
    if (script_.options.send == Send::kGradients) return absl::OkStatus();
    const auto fits = [&](const Position& position, std::span<const float> weights) {
      return shared_.try_emplace({position.step, position.history}, Bits(weights)).first->second ==
             Bits(weights);
    };
    const KeptState* kept = followers_->stored();
    if (kept != nullptr && !fits(kept->position(), kept->staging->weights().Tensor(0))) {
      return Broken("the keeper has stored other weights than the workers'");
    }
    const Mirror* mirror = followers_->followed();
    if (mirror == nullptr) return absl::OkStatus();
    std::vector<uint8_t> room;
    const std::span<const uint8_t> bytes = mirror->Weights(0, room);
    return fits(mirror->position(),
                {reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)})
               ? absl::OkStatus()
               : Broken("the follower has other weights than the workers");
  }

  // Once a worker has finished, a newcomer ends with its weights, also after all shards have died.
  absl::Status CheckLateWorker() {
    if (last_weights_.empty()) return absl::OkStatus();
    faults_left_ = 0;
    for (uint32_t shard = 0; shard < network_.num_shards(); ++shard) {
      followers_->NoteKilled(shard);
      KillShard(shard, /*restarts_at_once=*/true);
    }
    Start(/*founder=*/false, std::nullopt);
    const Site& late = sites_.back();
    for (const absl::Time end = network_.now() + kLongestRun; !late.over();) {
      if (network_.now() > end) return Broken("a late worker does not end");
      THRESHER_RETURN_IF_ERROR(TakeEvent());
    }
    // It fails only if it means to take more steps than the job has.
    const bool has_ended =
        late.program.finished() || CauseOf(late.program.failure()).cause == Cause::kJobFinished;
    // CheckEnd has compared all the weights of one that has finished. No step changes the first.
    if (has_ended && late.saved.empty() && BitsOf(late.program.weights()[0]) == last_weights_[0])
      return absl::OkStatus();
    return Broken("a late worker lacks the final weights: %s", late.program.failure().message());
  }

  // The count of dealt rows is lost only if the lead shard and a worker that knows it are both
  // away.
  absl::Status CheckRows() const {
    const bool all_stayed = std::ranges::none_of(sites_, &Site::afflicted) &&
                            std::cmp_equal(sites_.size(), script_.options.world_size);
    if (lead_restarted_ ? !all_stayed || script_.options.grace != absl::InfiniteDuration()
                        : !anchored_ && elastic()) {
      return absl::OkStatus();
    }
    std::set<uint64_t> read;
    for (const Site& site : sites_) {
      for (const auto& [begin, end] : site.program.rows()) {
        for (uint64_t row = begin; row < end; ++row) {
          if (!read.insert(row).second) return Broken("row %d has been read twice", row);
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckEnd(Site& site) {
    ReplicaProgram& program = site.program;
    Note("w", program.number(), " ends: ", program.failure().ToString());
    if (!program.finished()) {
      return IsExcused(site, program) ? absl::OkStatus()
                                      : Broken("worker %d has failed: %s", program.number(),
                                               program.failure().message());
    }
    // One that was dropped may get the end of a job whose other workers take fewer steps.
    const bool dropped = site.afflicted || (own_pace() && site.was_set_back);
    // If all the others have then gone too, nobody has the later steps.
    const auto is_lost = [&](const Site& each) { return &each == &site || each.afflicted; };
    const bool survivor = own_pace() && site.was_set_back && std::ranges::all_of(sites_, is_lost);
    if (!survivor &&
        program.machine().step() < (dropped ? script_.steps - 2 : program.script().steps)) {
      return Broken("worker %d has finished early", program.number());
    }
    if (site.origin && program.weights()[0] != site.origin) {
      return Broken("worker %d ends with weights that another job has trained", program.number());
    }
    // In an elastic job the worker can be alone, and its flip is then an edit.
    if (!elastic() && std::abs(program.weights().back()) > 1000) {
      return Broken("worker %d ends with another's flipped bit", program.number());
    }
    std::vector<uint32_t> bits = Bits(program.weights());
    // A shard that has forgotten the end cannot tell it to those who were not there.
    if (end_forgotten_ && (site.afflicted || !site.founder)) return absl::OkStatus();
    bits.push_back(BitsOf(program.buffer()));
    if (!elastic()) bits.pop_back();  // No checkpoint has the buffer.
    if (last_weights_.empty()) last_weights_ = bits;
    if (last_weights_ == bits) return absl::OkStatus();
    return Broken("worker %d ends with other weights than the job's", program.number());
  }

  bool IsExcused(const Site& site, ReplicaProgram& program) const {
    const absl::Status& failure = program.failure();
    if (!elastic()) return false;
    const bool stranger =
        site.afflicted || !site.founder || script_.options.grace != absl::InfiniteDuration();
    const bool has_rivals = has_foreign_checkpoint_ || lead_restarted_ ||
                            sites_.size() > static_cast<size_t>(script_.options.world_size);
    if (absl::IsDeadlineExceeded(failure)) {
      // One that has finished does not drop a stuck worker that has trained further.
      const uint64_t step = program.machine().step();
      if (step >= program.script().steps && step < stuck_at_) return true;
      // Nor does it drop a stuck majority. Only at its own pace can it have finished without that.
      if (step >= program.script().steps && own_pace() && num_stuck_ > 1) return true;
      // A founder that was left out can find the job gone, and wait in vain for the other founders.
      return stranger && (num_stuck_ > 0 || absl::StrContains(failure.message(), "world_size"));
    }
    switch (CauseOf(failure).cause) {
      case Cause::kJobFinished:
        return (stranger || site.has_fallen_behind) && (is_ending_ || lead_restarted_);
      case Cause::kMismatch:
        return (stranger || (own_pace() && site.entered_after_restart)) && has_rivals &&
               absl::StrContains(failure.message(), "another run");
      case Cause::kRankLost:  // With gradients, only the workers that took the last steps have
                              // them.
        return absl::IsDataLoss(failure) && script_.options.send == Send::kGradients;
      default: return false;
    }
  }

  const Script script_;
  std::optional<KeeperAndFollower> followers_;
  std::deque<Site> sites_;
  bool anchored_;  // The first worker is spared.
  absl::Time newcomer_at_ = absl::InfiniteFuture();
  std::vector<Site*> ready_;
  std::vector<ReplicaProgram*> pacing_;

  std::map<std::pair<uint64_t, uint64_t>, std::vector<uint32_t>> shared_;
  std::vector<uint32_t> last_weights_;
  bool has_job_ = false;
  bool is_ending_ = false;  // A worker has held the final weights.
  bool ended_ = false;
  bool end_forgotten_ = false;
  bool lead_restarted_ = false;
  int num_stuck_ = 0;
  uint64_t stuck_at_ = 0;  // The latest step at which one has been.
  bool has_foreign_checkpoint_ = false;
};

// Faults cost a fixed job no bit, and neither does resuming, if all workers load the same step.
absl::Status RunFixed(const Script& script, std::mt19937_64& random, std::ostream* trace) {
  ReplicaChurn calm(script, random(), /*has_faults=*/false, trace);
  THRESHER_RETURN_IF_ERROR(calm.Run());
  std::vector<ProgramCheckpoint> checkpoints;
  const uint64_t how = script.sync_at != 0 || script.edit_at != 0 ? 0 : random() % 3;
  const bool apart = how == 2 && script.options.send == Send::kUpdates;
  const size_t common = random() % 5;
  for (size_t rank = 0; how > 0 && std::cmp_less(rank, script.options.world_size); ++rank) {
    checkpoints.push_back(calm.CheckpointOf(rank, apart ? random() % 5 : common));
  }
  ReplicaChurn stormy(script, random(), /*has_faults=*/true, trace);
  THRESHER_RETURN_IF_ERROR(stormy.Run(checkpoints));
  if (apart || script.options.pace == Pace::kOwn || stormy.last_weights() == calm.last_weights())
    return absl::OkStatus();
  return Broken("a fixed job ends with other bits than it does undisturbed");
}

}  // namespace

absl::Status RunReplicaChurn(uint64_t seed, Pace pace, std::ostream* trace) {
  std::mt19937_64 random(seed);
  Script script = ScriptFor(random);
  if (pace == Pace::kOwn) SetOwnPace(script, random);
  if (seed % 10 == 2) script.edit_at = 1 + seed / 10 % script.steps;
  if (seed % 10 == 5 && script.options.world_size > 1)
    script.flip_at = 1 + seed / 10 % script.steps;
  if (trace != nullptr) {
    *trace << NameOf(script.options.send) << ", " << NameOf(*script.options.pace) << ", every "
           << *script.options.every << ", delay " << script.options.delay.value_or(0) << ", "
           << script.steps << " steps, sync at " << script.sync_at << '\n';
  }
  if (!script.options.elastic) return RunFixed(script, random, trace);
  return ReplicaChurn(script, random(), /*has_faults=*/true, trace).Run();
}

absl::Status RunKeptChurn(uint64_t seed, std::ostream* trace) {
  std::mt19937_64 random(seed);
  Script script = ScriptFor(random);
  script.options.elastic = true;
  script.options.heartbeat_timeout = absl::Seconds(3);
  if (seed % 2 == 0) SetOwnPace(script, random);
  ReplicaChurn churn(script, random(), /*has_faults=*/true, trace);
  churn.AddKeeper();
  return churn.Run();
}

}  // namespace thresher::test
