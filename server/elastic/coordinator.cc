#include "server/elastic/coordinator.h"

#include <algorithm>
#include <tuple>

#include "common/job/limits.h"
#include "common/status.h"
#include "common/values.h"

namespace thresher {
namespace {

// Newcomers wait this long at a new shard, in case a job that it has lost has yet to find it.
constexpr absl::Duration kFoundingDelay = absl::Milliseconds(750);

// After its start, a shard gives the members of an earlier job this long to find it.
constexpr absl::Duration kReclaimTime = absl::Minutes(1);
// A worker must have kept the others waiting for this long before it can count as stuck.
constexpr absl::Duration kLeastStuck = absl::Seconds(1);
// How many job ids the shard remembers for one name.
constexpr size_t kMostJobs = 32;

constexpr auto kReady = wire::MemberStatus::STATE_READY;
constexpr auto kInRoster = wire::MemberStatus::STATE_IN_ROSTER;

}  // namespace

Coordinator::Coordinator(JobId id, const wire::JobSpec& spec, ShardObserver& observer,
                         JobMemory& memory, absl::Duration uptime)
    : id_(std::move(id)),
      observer_(observer),
      memory_(memory),
      has_replicas_(spec.has_replication()),
      min_workers_(spec.elasticity().min_workers()),
      grace_(spec.elasticity().grace_ms() == 0
                 ? std::nullopt
                 : std::optional(absl::Milliseconds(spec.elasticity().grace_ms()))),
      silence_limit_(SilenceLimit(spec)),
      first_uptime_(uptime),
      drops_(wire::Drop_ARRAYSIZE) {}

void Coordinator::TakeStatus(uint64_t worker, const wire::MemberStatus& status) {
  Candidate& candidate = candidates_[worker];
  if (status.serial() <= candidate.status.serial()) return;
  if (status.epoch() != candidate.status.epoch()) candidate.dropped = wire::DROP_NONE;
  wire::MemberStatus kept = status;
  kept.clear_last_members();
  if (kept.ByteSizeLong() > kMaxMemberStatusBytes) return;
  candidate.status = kept;
  for (const uint64_t member : status.last_members()) {
    if (last_roster_ != 0 || named_.size() >= kMaxElasticWorkers) break;
    named_.insert(member);
    if (!gone_.contains(member)) members_.insert(member);
  }
  to_notify_.insert(worker);
  const bool routine = running_ && status.roster() == running_->id() && candidate.is(kInRoster) &&
                       status.final_weights() == 0;
  if (!routine) Settle();
}

void Coordinator::Remove(uint64_t worker, wire::Drop why) {
  Drop(worker, why);
  candidates_.erase(worker);
  changed_ |= !running_;
  Settle();
}

void Coordinator::Age(absl::Duration elapsed, uint64_t round, std::span<const uint32_t> awaited) {
  age_ += elapsed;
  // Nobody is late when a round begins, so this resets every worker's timers.
  if (std::exchange(awaited_round_, round) != round) AgeLate(elapsed, {}, {});
  if (running_) {
    std::vector<uint64_t> late;
    std::vector<uint64_t> punctual;
    const auto has_finished = [&](const wire::Roster::Member& member) {
      return candidates_.at(member.worker()).status.final_weights() != 0;
    };
    // Once a member has the final weights, the job waits for the others to have them too.
    const bool ending = !memory_.end && std::ranges::any_of(running_->members(), has_finished);
    for (uint32_t rank = 0; const wire::Roster::Member& member : running_->members()) {
      const bool is_late =
          ending ? !has_finished(member) : std::ranges::binary_search(awaited, rank);
      ++rank;
      (is_late ? late : punctual).push_back(member.worker());
    }
    AgeLate(elapsed, late, punctual);
  } else {
    View view = Look();
    view.ready.insert(view.ready.end(), view.done.begin(), view.done.end());
    AgeLate(elapsed, view.awaited, view.ready);
  }
  AgeCutOff(elapsed);
  if (!memory_.end && (keeper_ != 0 || LacksKeeper())) {
    const View view = Look();
    const bool ending = AreAllDone(view) || KeeperHasEnd(view);
    keeper_stalled_ = ending ? keeper_stalled_ + elapsed : absl::ZeroDuration();
  }
  Settle();
}

std::vector<std::pair<uint64_t, wire::RosterUpdate>> Coordinator::TakeUpdates() {
  if (std::exchange(changed_, false)) {
    for (const auto& [worker, candidate] : candidates_) to_notify_.insert(worker);
  }
  std::optional<View> view;
  std::vector<std::pair<uint64_t, wire::RosterUpdate>> updates;
  for (const uint64_t worker : std::exchange(to_notify_, {})) {
    if (candidates_.contains(worker)) updates.emplace_back(worker, UpdateFor(worker, view));
  }
  return updates;
}

wire::MembershipStatus Coordinator::Describe() const {
  wire::MembershipStatus membership;
  membership.set_min_workers(min_workers_);
  if (running_) {
    for (const wire::Roster::Member& member : running_->members())
      membership.add_members(member.number());
  } else {
    membership.set_waiting(Obstacle(Look()));
  }
  for (const auto& [worker, candidate] : candidates_) {
    if (!members_.contains(worker)) {
      membership.set_joining(membership.joining() + 1);
    } else if (!running_ && candidate.status.member() > 0) {
      membership.add_members(candidate.status.member() - 1);
    }
  }
  membership.set_joins(joins_);
  membership.mutable_drops()->Add(drops_.begin(), drops_.end());
  return membership;
}

Coordinator::View Coordinator::LookAtHead() const {
  View view;
  view.job = ChooseJob();
  if (const Candidate* furthest = FindFurthest(view.job)) {
    view.head = furthest->position();
    view.training_step = has_replicas_ ? furthest->status.training_step() : view.head.step;
    view.final_weights = furthest->status.final_weights();
  }
  if (const Position kept = FromWire(kept_.position());
      !running_ && view.job != 0 && kept.job == view.job && view.head.IsBehind(kept)) {
    view.head = kept;
    view.training_step = kept_.step();
    view.final_weights = kept_.final_weights();
  }
  return view;
}

Coordinator::View Coordinator::Look() const {
  View view = LookAtHead();
  uint32_t founders = 1;
  bool all_syncing = true;
  for (const auto& [worker, candidate] : candidates_) {
    if (view.IsForeign(candidate)) continue;
    const wire::MemberStatus& status = candidate.status;
    view.founding &= !status.founded();
    founders = std::max(founders, status.founders());
    const bool at_head = candidate.dropped == wire::DROP_NONE && candidate.position() == view.head;
    if (running_ ? FindInRoster(worker) != nullptr : at_head) view.donors.push_back(worker);
    if (at_head && status.final_weights() != 0) {
      view.done.push_back(worker);
    } else if (WantsToJoin(worker, candidate)) {
      (at_head || status.floats() ? view.ready : view.awaited).push_back(worker);
      all_syncing &= status.syncing();
    } else if (candidate.is(kInRoster) || (status.syncing() && members_.contains(worker))) {
      // A member whose sync was interrupted stands by for a moment. The job must not end meanwhile.
      view.awaited.push_back(worker);
    }
  }
  FallBackOnKeeper(view);
  if (last_roster_ == 0 && age_ < silence_limit_) view.unheard = CountUnheard();
  // Those who only want to finish need no help.
  view.needed = all_syncing && !view.ready.empty() ? 1 : min_workers_;
  if (view.founding) view.needed = std::max(min_workers_, founders);
  return view;
}

void Coordinator::FallBackOnKeeper(View& view) const {
  if (view.donors.empty() && kept_job() != 0 && FromWire(kept_.position()) == view.head) {
    view.donors.push_back(keeper_);
  }
}

bool Coordinator::IsAnotherFetching(uint64_t worker) const {
  return std::ranges::any_of(members_, [&](uint64_t other) {
    const auto found = candidates_.find(other);
    return other != worker && found != candidates_.end() && found->second.status.fetching();
  });
}

size_t Coordinator::CountUnheard() const {
  return static_cast<size_t>(std::ranges::count_if(
      members_, [&](uint64_t worker) { return !candidates_.contains(worker); }));
}

// The job that has the name keeps it while any of its workers is here. There is one exception. A
// shard that has just been restarted may have let a new job take the name of one that is still
// running, and that one gets it back.
uint64_t Coordinator::ChooseJob() const {
  const bool just_started = first_uptime_ + age_ < std::max(kReclaimTime, silence_limit_);
  std::pair<std::tuple<bool, bool, bool, uint64_t>, uint64_t> best = {};
  for (const auto& [worker, candidate] : candidates_) {
    if (candidate.job() == 0) continue;
    const bool has_name = candidate.job() == memory_.job();
    const bool current = candidate.status.contact() == wire::MemberStatus::CONTACT_CURRENT;
    const bool earlier = has_name
                             ? !memory_.founded_here
                             : current && std::ranges::count(memory_.jobs, candidate.job()) == 0;
    best = std::max(best, {{just_started && earlier, has_name, current, candidate.position().step},
                           candidate.job()});
  }
  return KeeperHasName(best.second) ? kept_job() : best.second;
}

// Between positions that are equally far, the later roster's wins: the other is that of a worker
// that was dropped.
const Coordinator::Candidate* Coordinator::FindFurthest(uint64_t job) const {
  const auto claim = [](const Candidate& candidate) {
    return std::tuple(candidate.dropped == wire::DROP_NONE, candidate.position().progress(),
                      candidate.status.generation(), ~candidate.status.precedence());
  };
  const Candidate* best = nullptr;
  for (const auto& [worker, candidate] : candidates_) {
    if (candidate.job() != job) continue;
    if (best == nullptr || claim(candidate) > claim(*best)) best = &candidate;
  }
  return best;
}

Coordinator::Rejection Coordinator::Judge(const Candidate& candidate, const View& view) const {
  if (KeeperRefuses()) return wire::RosterUpdate::REJECTION_KEPT;
  if (view.job != 0 && (view.job == memory_.job() || view.job == kept_job())) {
    if (view.IsForeign(candidate)) return wire::RosterUpdate::REJECTION_OTHER_JOB;
  } else if (candidate.job() == view.job && age_ >= silence_limit_ && MayHaveEnded(view)) {
    return wire::RosterUpdate::REJECTION_MAYBE_FINISHED;
  }
  // It would load the job's state, and its next checkpoint would replace the better one.
  const bool ahead =
      candidate.job() == 0 && view.job != 0 && view.head.IsBehind(candidate.position());
  return ahead ? wire::RosterUpdate::REJECTION_AHEAD : wire::RosterUpdate::REJECTION_NONE;
}

bool Coordinator::MayHaveEnded(const View& view) const {
  if (view.job == 0 || std::ranges::count(memory_.jobs, view.job) > 0) return false;
  if (view.job == kept_job()) return false;  // The keeper would have the end.
  const auto is_here = [&](uint64_t worker) { return candidates_.contains(worker); };
  const bool all_are_here = !named_.empty() && std::ranges::all_of(named_, is_here);
  return !all_are_here && std::ranges::all_of(candidates_, [&](const auto& entry) {
    return entry.second.job() != view.job ||
           entry.second.status.contact() == wire::MemberStatus::CONTACT_LAPSED;
  });
}

bool Coordinator::WantsToJoin(uint64_t worker, const Candidate& candidate) const {
  return candidate.is(kReady) && (!candidate.status.cut_off() || members_.contains(worker));
}

const wire::Roster::Member* Coordinator::FindInRoster(uint64_t worker) const {
  if (!running_) return nullptr;
  const auto found = std::ranges::find(running_->members(), worker, &wire::Roster::Member::worker);
  return found == running_->members().end() ? nullptr : &*found;
}

void Coordinator::Settle() {
  if (running_ && MustDissolve()) {
    running_.reset();
    changed_ = true;
  }
  if (memory_.end) return;
  const View view = Look();
  if (KeeperHasEnd(view)) {
    if (!AreAllDone(view)) running_.reset();
    if (!EndAwaitsKeeper(view)) End(kept_.final_weights(), kept_.step());
    return;
  }
  if (view.unheard > 0 || MayHaveEnded(view) || KeeperRefuses()) return;
  if (AreAllDone(view)) {
    if (!EndAwaitsKeeper(view)) End(view.final_weights, view.training_step);
    return;
  }
  if (running_ || !view.awaited.empty() || view.ready.size() < view.needed) return;
  if (!members_.empty() || (age_ >= kFoundingDelay && !LacksKeeper())) Form(view);
}

bool Coordinator::AreAllDone(const View& view) const {
  const auto is_done = [&](uint64_t worker) {
    const auto found = candidates_.find(worker);
    return found == candidates_.end() || view.IsForeign(found->second) ||
           std::ranges::count(view.done, worker) > 0;
  };
  return !view.done.empty() && view.unheard == 0 && std::ranges::all_of(members_, is_done);
}

void Coordinator::End(uint64_t final_weights, uint64_t training_step) {
  memory_.end = {final_weights, training_step};
  changed_ = true;
  observer_.OnJobFinished(id_, training_step);
}

bool Coordinator::MustDissolve() const {
  const View view = LookAtHead();
  if (view.job != 0 && view.job != running_->job()) return true;
  bool merging = false;
  for (const wire::Roster::Member& member : running_->members()) {
    const auto found = candidates_.find(member.worker());
    if (found == candidates_.end() || found->second.dropped != wire::DROP_NONE) return true;
    if (found->second.status.epoch() != member.epoch()) return true;
    // A worker that was away has come back further, and the job should end with its weights.
    if (found->second.status.final_weights() != 0 && found->second.position() != view.head)
      return true;
    merging |= found->second.status.merging();
  }
  return !merging && std::ranges::any_of(candidates_, [&](const auto& entry) {
    return WantsToJoin(entry.first, entry.second) && FindInRoster(entry.first) == nullptr;
  });
}

uint64_t Coordinator::NameJob(const View& view) {
  if (!has_replicas_) return 0;
  // A founder that has yet to finish a round does not know the job's id, but is still of that job.
  const bool goes_on =
      view.job == 0 && last_roster_ != 0 && std::ranges::any_of(view.ready, [&](uint64_t worker) {
        return candidates_.at(worker).last_job == memory_.job();
      });
  if (goes_on || (view.job != 0 && view.job == memory_.job())) return memory_.job();
  memory_.founded_here =
      view.job == 0 || std::ranges::all_of(view.ready, [&](uint64_t worker) {
        return candidates_.at(worker).status.contact() == wire::MemberStatus::CONTACT_NONE;
      });
  // A new id is the lowest of the founders' incarnations, which are random. A restarted shard keeps
  // the one that they had been given, since another founder may have finished a round under it.
  uint64_t first = std::ranges::min(view.ready);
  for (const uint64_t worker : view.ready) {
    const uint64_t given = candidates_.at(worker).status.job_of_roster();
    if (last_roster_ == 0 && given != 0 && members_.contains(worker)) first = given;
  }
  if (memory_.jobs.size() == kMostJobs) memory_.jobs.erase(memory_.jobs.begin());
  return memory_.jobs.emplace_back(view.job != 0 ? view.job : first);
}

void Coordinator::Form(const View& view) {
  std::vector<uint64_t> order = view.ready;
  // Members keep their numbers, whatever those who come back used to have.
  std::stable_partition(order.begin(), order.end(),
                        [&](uint64_t worker) { return members_.contains(worker); });
  std::map<uint32_t, uint64_t> by_number;
  std::vector<uint64_t> unnumbered;
  for (const uint64_t worker : order) {
    const uint32_t had = candidates_.at(worker).status.member();
    if (had == 0 || !by_number.emplace(had - 1, worker).second) unnumbered.push_back(worker);
  }
  for (uint32_t number = 0; const uint64_t worker : unnumbered) {
    while (!by_number.emplace(number, worker).second) ++number;
  }

  wire::Roster& roster = running_.emplace();
  *roster.mutable_position() = ToWire(view.head);
  roster.set_job(NameJob(view));
  uint64_t id = Mix(view.head.history ^ view.head.round);
  for (const auto& [number, worker] : by_number) {
    Candidate& candidate = candidates_.at(worker);
    wire::Roster::Member& member = *roster.add_members();
    member.set_worker(worker);
    member.set_epoch(candidate.status.epoch());
    member.set_number(number);
    id = Mix(Mix(id ^ worker) + member.epoch());
    if (const double own = candidate.status.threshold(); own <= kLargest<float>) {
      roster.set_threshold(std::max(roster.threshold(), own));
    }
    roster.set_generation(std::max(roster.generation(), candidate.status.generation() + 1));
    candidate.late_for = candidate.outnumbered_for = std::nullopt;
    candidate.last_job = roster.job();
    if (std::exchange(candidate.sits_out, false) || members_.contains(worker)) continue;
    ++joins_;
    observer_.OnMemberJoined(id_, number, view.training_step);
  }
  roster.set_id(last_roster_ = id | 2);
  for (auto& [worker, candidate] : candidates_) {
    candidate.sits_out |= members_.contains(worker) && FindInRoster(worker) == nullptr;
  }
  members_ = {view.ready.begin(), view.ready.end()};
  gone_.clear();
  changed_ = true;
}

void Coordinator::Drop(uint64_t worker, wire::Drop why) {
  if (last_roster_ == 0 && gone_.size() < kMaxElasticWorkers) gone_.insert(worker);
  const auto found = candidates_.find(worker);
  if (found != candidates_.end()) found->second.dropped = why;
  to_notify_.insert(worker);
  const bool was_member = members_.erase(worker) > 0;
  if (found == candidates_.end()) return;
  if (!std::exchange(found->second.sits_out, false) && !was_member) return;
  const wire::Roster::Member* member = FindInRoster(worker);
  ++drops_[why];
  observer_.OnMemberDropped(
      id_, member != nullptr ? member->number() : std::max(1U, found->second.status.member()) - 1,
      why);
}

// If nobody can reach a shard, the fault is the shard's.
void Coordinator::AgeCutOff(absl::Duration elapsed) {
  const bool witnessed = std::ranges::any_of(candidates_, [&](const auto& entry) {
    return members_.contains(entry.first) && !entry.second.status.cut_off();
  });
  for (auto& [worker, candidate] : candidates_) {
    const bool counts = witnessed && candidate.status.cut_off() && members_.contains(worker);
    candidate.cut_off_for = counts ? candidate.cut_off_for + elapsed : absl::ZeroDuration();
    if (candidate.cut_off_for > silence_limit_) Drop(worker, wire::DROP_CUT_OFF);
  }
}

// `grace` applies only once half of the roster is waiting, and could go on without the late ones.
// Those who wait for a sync are always early, and so count for that only against each other.
void Coordinator::AgeLate(absl::Duration elapsed, std::span<const uint64_t> awaited,
                          std::span<const uint64_t> punctual) {
  const auto trains = [&](uint64_t worker) { return !candidates_.at(worker).status.syncing(); };
  const auto trainers = static_cast<size_t>(std::ranges::count_if(punctual, trains));
  for (auto& [worker, candidate] : candidates_) {
    if (punctual.empty() || candidate.status.fetching() ||
        std::ranges::count(awaited, worker) == 0) {
      candidate.late_for = candidate.outnumbered_for = std::nullopt;
      continue;
    }
    const bool outnumbered = (trains(worker) ? trainers : punctual.size()) >=
                             std::max<size_t>(min_workers_, awaited.size());
    // The first tick may have come just after the wait began, and so counts for nothing.
    candidate.late_for = candidate.late_for.value_or(-elapsed) + elapsed;
    candidate.outnumbered_for = candidate.outnumbered_for.value_or(-elapsed) + elapsed;
    if (!outnumbered) candidate.outnumbered_for.reset();
    const bool stuck =
        candidate.late_for >= kLeastStuck && IsStuck(candidate, punctual, awaited.size());
    if (stuck || (grace_ && candidate.outnumbered_for >= grace_)) Drop(worker, wire::DROP_LATE);
  }
}

// A worker that has finished must not end the job of those who have trained further, or of a
// majority. It is the one that should time out.
bool Coordinator::IsStuck(const Candidate& late, std::span<const uint64_t> punctual,
                          size_t num_late) const {
  return std::ranges::any_of(punctual, [&](uint64_t worker) {
    const wire::MemberStatus& waiter = candidates_.at(worker).status;
    const bool is_minor =
        waiter.finishing() && !late.status.syncing() &&
        (late.status.training_step() > waiter.training_step() || num_late > punctual.size());
    return waiter.impatient() && !is_minor;
  });
}

std::string Coordinator::Obstacle(const View& view) const {
  if (members_.empty() && LacksKeeper()) return "its keeper to say what it holds";
  if (memory_.end) return "";
  if (KeeperRefuses()) return kept_.refusal();
  if (AreAllDone(view)) return "its keeper to store the final weights";
  if (!view.done.empty()) return "its members to hold the final weights";
  const size_t coming = view.ready.size() + view.awaited.size() + view.unheard;
  if (coming < view.needed) {
    return absl::StrFormat("%d more %s: %d %s ready, and %s is %d", view.needed - coming,
                           view.needed - coming == 1 ? "worker" : "workers", coming,
                           coming == 1 ? "is" : "are",
                           view.needed > min_workers_ ? "world_size" : "min_workers", view.needed);
  }
  if (view.unheard > 0) {
    return absl::StrFormat("%d of its members to find the restarted lead shard", view.unheard);
  }
  if (view.awaited.empty()) return "any members from before the lead shard's start";
  return absl::StrFormat("%d of its members to reach step %d", view.awaited.size(),
                         view.training_step);
}

wire::RosterUpdate Coordinator::UpdateFor(uint64_t worker, std::optional<View>& view) const {
  const Candidate& candidate = candidates_.at(worker);
  wire::RosterUpdate update;
  update.set_epoch(candidate.status.epoch());
  // A worker of another job was never dropped from this one. It must ask to join, and be judged.
  const bool foreign = candidate.job() != 0 && candidate.job() != memory_.job();
  update.set_running(running_ && !foreign ? running_->id() : 0);
  update.set_dropped(candidate.dropped);
  if (memory_.end) {
    update.set_ended(candidate.status.final_weights() == memory_.end->final_weights);
    if (!update.ended()) OfferEnd(candidate, update);
    update.set_training_step(memory_.end->training_step);
    return update;
  }
  if (running_ && candidate.status.roster() != running_->id() && FindInRoster(worker) != nullptr) {
    *update.mutable_roster() = *running_;
  }
  if (candidate.status.final_weights() != 0) {
    if (!view) view = Look();
    update.set_fetching(AreAllDone(*view) && EndAwaitsKeeper(*view));
  }
  if (candidate.status.state() == kInRoster) {
    update.set_fetching(update.fetching() || IsAnotherFetching(worker));
    return update;
  }
  if (!view) view = Look();
  update.set_rejection(Judge(candidate, *view));
  update.set_training_step(view->training_step);
  *update.mutable_head() = ToWire(view->head);
  // Each newcomer gets donors of its own, where there are many.
  const std::vector<uint64_t>& donors = view->donors;
  for (size_t i = 0; i < donors.size() && update.donors_size() < kMaxListedRanks; ++i) {
    const uint64_t donor = donors[(worker % donors.size() + i) % donors.size()];
    if (donor != worker) update.add_donors(donor);
  }
  const uint64_t job = running_ ? running_->job() : view->job;
  if (kept_.current() && kept_job() == job) update.set_keeper(keeper_);
  update.set_mending(!running_ && (!view->awaited.empty() || view->unheard > 0));
  if (!running_) update.set_waiting(Obstacle(*view));
  return update;
}

}  // namespace thresher
