#include "server/membership/lobby.h"

#include <algorithm>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "common/faults.h"
#include "common/hash.h"
#include "common/invariant.h"
#include "common/job/job_spec.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr absl::Duration kFailureMemory = absl::Minutes(1);
// Long enough for a launcher to stop the rest of a run whose ranks it has begun to start again.
constexpr absl::Duration kReplacementGrace = absl::Seconds(5);

constexpr absl::string_view kRefusedEarlier = "a rank of this job was refused earlier";

absl::Status Compare(const Applicant& first, const Applicant& other) {
  if (first.spec != other.spec) {
    if (const std::optional<Difference> difference = FirstDifference(*first.spec, *other.spec)) {
      const absl::Status error = Precondition(
          "ranks disagree on %s: rank %d has %s and rank %d has %s; give every rank the same "
          "options and tensors",
          difference->field, first.rank, difference->first, other.rank, difference->second);
      return BlameRank(error, Cause::kMismatch, other.rank);
    }
  }
  return other.CheckShard(first.shard);
}

}  // namespace

void Lobby::Add(Applicant applicant) {
  NoteArrival(applicant);
  // A worker that has reconnected takes its own place.
  std::erase_if(applicants_, [&](const Applicant& other) {
    return other.peer == applicant.peer ||
           (other.incarnation == applicant.incarnation && other.shard == applicant.shard);
  });
  const auto same = std::ranges::find_if(applicants_, [&](const Applicant& other) {
    return !FirstDifference(*other.spec, *applicant.spec);
  });
  if (same != applicants_.end()) applicant.spec = same->spec;
  applicants_.push_back(std::move(applicant));
}

void Lobby::TurnAway(const Applicant& applicant, const absl::Status& reason) {
  events_.Refuse(applicant.peer, reason);
  NoteArrival(applicant);
  NoteDeparture(applicant, WithContext(reason, kRefusedEarlier));
  NoteFailure(absl::StrCat("an earlier start failed (", reason.message(), ")"), applicant.arrived);
}

void Lobby::Remove(const PeerId& peer, const wire::Bye& bye, absl::Time now) {
  const auto found = std::ranges::find(applicants_, peer, &Applicant::peer);
  if (found == applicants_.end()) return;
  const Applicant leaver = std::move(*found);
  applicants_.erase(found);
  const absl::Status reason = DepartureError(leaver.rank, bye);
  NoteDeparture(leaver, reason);
  if (bye.error().empty()) {
    if (leaver.roster_id != 0) closed_ranks_.insert(leaver.rank);
    return;
  }
  if (leaver.roster_id != 0 && !loss_.rank) loss_ = CauseOf(reason);
  NoteFailure(
      absl::StrFormat("rank %d gave up earlier (%s)", leaver.rank, CleanReason(bye.error())), now);
}

void Lobby::Forget(const PeerId& peer) {
  std::erase_if(applicants_, [&](const Applicant& other) { return other.peer == peer; });
}

void Lobby::DropDisconnected(absl::Time now) {
  DropLost([&](const Applicant& other) { return !events_.outbox->IsConnected(other.peer); }, now);
}

bool Lobby::TakeHeartbeat(const wire::Header& heartbeat, absl::Time now) {
  const auto sender =
      std::ranges::find(applicants_, heartbeat.heartbeat().incarnation(), &Applicant::incarnation);
  if (sender == applicants_.end()) return false;
  sender->silence = absl::ZeroDuration();
  sender->heard_at = now;
  return true;
}

void Lobby::Age(absl::Duration elapsed, bool running, absl::Time now) {
  departures_.Age(elapsed);
  for (Applicant& other : applicants_) {
    other.waited += elapsed;
    other.silence += elapsed;
  }
  DropLost([](const Applicant& other) { return other.silence > SilenceLimit(*other.spec); }, now);
  // A survivor that has waited this long while it was itself heard is waiting for the dead.
  const auto forsaken = std::ranges::find_if(applicants_, [](const Applicant& other) {
    const absl::Duration silence_limit = SilenceLimit(*other.spec);
    return other.roster_id != 0 && other.waited > silence_limit &&
           other.silence < silence_limit / 2;
  });
  absl::Status loss;
  if (forsaken != applicants_.end()) {
    const wire::Waiting waiting = WaitingFor(forsaken->peer);
    loss = absl::AbortedError(absl::StrFormat(
        "since this shard lost the job it has waited %s for %s, who must be dead, closed or cut "
        "off; restart every rank from the last checkpoint",
        absl::FormatDuration(SilenceLimit(*forsaken->spec)), DescribeAwaited(waiting)));
    loss_ = FaultOfAbsent(waiting);
    loss = Blame(loss, loss_);
  }
  RefuseWhere([&](const Applicant& other) {
    if (other.roster_id != 0) return loss;
    if (running && other.waited >= kReplacementGrace) {
      return BlameRank(Precondition("rank %d cannot join a run that has begun without it; restart "
                                    "every rank from the last checkpoint",
                                    other.rank),
                       Cause::kRankRestarted, other.rank);
    }
    absl::Status verdict = departures_.Verdict(other);
    if (!verdict.ok()) failed_at_ = now;
    return verdict;
  });
}

bool Lobby::Lacks(const Lobby& other) const {
  if (empty() || other.empty() ||
      FirstDifference(*applicants_[0].spec, *other.applicants_[0].spec)) {
    return false;
  }
  const std::vector<bool> present = Present(world_size());
  return std::ranges::any_of(other.applicants_, [&](const Applicant& stranger) {
    return stranger.rank < present.size() && !present[stranger.rank];
  });
}

void Lobby::Describe(wire::ShardStatus::Job& status) const {
  status.set_world_size(applicants_[0].spec->world_size());
  status.set_num_slices(applicants_[0].spec->num_slices());
  status.set_method(CleanReason(applicants_[0].spec->method()));
  *status.mutable_waiting() = WaitingFor(applicants_[0].peer);
}

std::optional<Roster> Lobby::Settle(absl::FunctionRef<absl::Time(uint32_t)> holder_heard_at,
                                    absl::Time now) {
  const auto whole = [&] {
    return !applicants_.empty() && applicants_.size() >= applicants_[0].spec->world_size();
  };
  if (whole() || !Disagreement().ok()) DropDisconnected(now);
  DropSilentHolders(now);
  if (RefuseDuplicates(holder_heard_at, now)) return std::nullopt;
  if (absl::Status disagreement = Disagreement(); !disagreement.ok()) {
    if (now >= applicants_.back().arrived + kConflictGrace) {
      NoteFailure(absl::StrCat("an earlier start failed (", disagreement.message(), ")"), now);
      for (const Applicant& other : std::exchange(applicants_, {})) {
        events_.Refuse(other.peer, disagreement);
        NoteDeparture(other, WithContext(disagreement, kRefusedEarlier));
      }
    }
    return std::nullopt;
  }
  return whole() ? FormRoster() : std::nullopt;
}

bool Lobby::Has(const PeerId& peer) const {
  return std::ranges::find(applicants_, peer, &Applicant::peer) != applicants_.end();
}

wire::Waiting Lobby::WaitingFor(const PeerId& peer) const {
  const auto asker = std::ranges::find(applicants_, peer, &Applicant::peer);
  THRESHER_ASSERT(asker != applicants_.end());
  const std::vector<bool> present = Present(asker->spec->world_size());
  wire::Waiting waiting;
  for (uint32_t rank = 0; rank < present.size(); ++rank) {
    if (!present[rank]) waiting.add_absent(rank);
  }
  Abridge(waiting);
  const absl::Status disagreement = Disagreement();
  waiting.set_note(CleanReason(disagreement.ok() ? last_failure_ : disagreement.message()));
  if (const absl::Status reason = departures_.FirstReason(*asker); !reason.ok()) {
    *waiting.mutable_fault() = ToWire(CauseOf(reason));
  } else if (loss_.rank && std::ranges::count(applicants_, static_cast<uint32_t>(*loss_.rank),
                                              &Applicant::rank) == 0) {
    *waiting.mutable_fault() = ToWire(loss_);
  }
  return waiting;
}

bool Lobby::Expired(absl::Time now) const {
  return applicants_.empty() && now >= failed_at_ + kFailureMemory;
}

std::vector<bool> Lobby::Present(uint32_t world_size) const {
  std::vector<bool> present(world_size);
  for (const Applicant& other : applicants_) {
    if (other.rank < world_size) present[other.rank] = true;
  }
  return present;
}

Fault Lobby::FaultOfAbsent(const wire::Waiting& waiting) const {
  if (waiting.has_fault()) return FromWire(waiting.fault());
  if (waiting.absent().empty()) return {Cause::kRankLost};
  const std::vector<bool> present = Present(world_size());
  for (uint32_t rank = 0; rank < present.size(); ++rank) {
    if (present[rank] || closed_ranks_.contains(rank)) continue;
    return {Cause::kRankLost, static_cast<int>(rank)};
  }
  return {Cause::kRankClosed, static_cast<int>(waiting.absent(0))};
}

void Lobby::NoteArrival(const Applicant& applicant) {
  if (Expired(applicant.arrived)) ForgetFailures();
  departures_.NoteArrival(applicant);
}

void Lobby::NoteDeparture(const Applicant& leaver, const absl::Status& reason) {
  // Age has another rule for a run that had begun.
  if (leaver.roster_id == 0 &&
      std::ranges::count(applicants_, leaver.rank, &Applicant::rank) == 0) {
    departures_.Note(leaver, reason);
  }
}

void Lobby::NoteFailure(std::string note, absl::Time now) {
  last_failure_ = std::move(note);
  failed_at_ = now;
}

void Lobby::ForgetFailures() {
  departures_ = {};
  loss_ = {};
  closed_ranks_.clear();
  NoteFailure("", absl::InfinitePast());
}

void Lobby::DropLost(absl::FunctionRef<bool(const Applicant&)> lost, absl::Time now) {
  const auto gone =
      std::stable_partition(applicants_.begin(), applicants_.end(), std::not_fn(lost));
  const std::vector<Applicant> leavers(gone, applicants_.end());
  applicants_.erase(gone, applicants_.end());
  for (const Applicant& leaver : leavers) {
    const absl::Status loss = absl::AbortedError(absl::StrFormat(
        "rank %d joined, and has given no sign of life for %s: it is dead, frozen or cut off; "
        "restart every rank",
        leaver.rank, absl::FormatDuration(SilenceLimit(*leaver.spec))));
    NoteDeparture(leaver, BlameRank(loss, Cause::kRankLost, leaver.rank));
    if (leaver.roster_id == 0) failed_at_ = now;
  }
}

absl::Status Lobby::Disagreement() const {
  for (const Applicant& other : applicants_) {
    THRESHER_RETURN_IF_ERROR(Compare(applicants_[0], other));
  }
  return absl::OkStatus();
}

void Lobby::DropSilentHolders(absl::Time now) {
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, const Applicant*> firsts;
  std::vector<PeerId> displaced;
  for (const Applicant& other : applicants_) {
    const Applicant*& first = firsts[{other.rank, other.shard}];
    if (first != nullptr && now - first->heard_at > kLongestHeartbeatGap) {
      displaced.push_back(std::exchange(first, nullptr)->peer);
    }
    if (first == nullptr) first = &other;
  }
  std::erase_if(applicants_, [&](const Applicant& other) {
    return std::ranges::count(displaced, other.peer) > 0;
  });
}

// One worker that reaches this shard under two names is a disagreement, not a duplicate.
bool Lobby::RefuseDuplicates(absl::FunctionRef<absl::Time(uint32_t)> holder_heard_at,
                             absl::Time now) {
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, absl::Time> seen;
  bool unjudged = false;
  RefuseWhere([&](const Applicant& other) {
    const auto [first, is_first] = seen.try_emplace({other.rank, other.shard}, other.heard_at);
    const absl::Time rival_heard_at = is_first ? holder_heard_at(other.rank) : first->second;
    if (is_first && now - rival_heard_at > kLongestHeartbeatGap) return absl::OkStatus();
    if (now < other.arrived + kConflictGrace || rival_heard_at <= other.arrived) {
      unjudged = true;
      return absl::OkStatus();
    }
    const absl::Status error = absl::AlreadyExistsError(absl::StrFormat(
        "rank %d is held by another live process; give each worker its own rank, and each job its "
        "own name or run id",
        other.rank));
    return BlameRank(error, Cause::kRankTaken, other.rank);
  });
  return unjudged;
}

std::optional<Roster> Lobby::FormRoster() {
  Roster roster = {0, applicants_};
  std::ranges::sort(roster.members, {}, &Applicant::rank);
  for (const Applicant& member : roster.members) roster.id = Mix(roster.id ^ member.incarnation);
  roster.id |= 1;  // 0 stands for none.
  Fault restart = {Cause::kRankRestarted};
  const auto fresh = std::ranges::find(roster.members, 0U, &Applicant::roster_id);
  if (fresh != roster.members.end()) restart.rank = static_cast<int>(fresh->rank);
  RefuseWhere([&](const Applicant& other) {
    if (other.roster_id == 0 || other.roster_id == roster.id) return absl::OkStatus();
    return Blame(absl::AbortedError("another rank has been restarted since this run began; restart "
                                    "every rank from the last checkpoint"),
                 restart);
  });
  if (applicants_.size() < roster.members.size()) return std::nullopt;
  applicants_.clear();
  ForgetFailures();
  return roster;
}

void Lobby::RefuseWhere(absl::FunctionRef<absl::Status(const Applicant&)> verdict) {
  std::vector<Applicant> kept;
  for (Applicant& other : applicants_) {
    const absl::Status reason = verdict(other);
    reason.ok() ? kept.push_back(std::move(other)) : events_.Refuse(other.peer, reason);
  }
  applicants_ = std::move(kept);
}

}  // namespace thresher
