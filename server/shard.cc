#include "server/shard.h"

#include <algorithm>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "common/wire/codec.h"
#include "server/follow/archive.h"

namespace thresher {
namespace {

constexpr absl::Duration kTickInterval = absl::Milliseconds(250);
// How often every connection is probed, to find jobs whose workers have all been killed.
constexpr absl::Duration kSweepInterval = absl::Seconds(10);

absl::Status CheckHeader(const wire::Header& header, Rights rights) {
  if (header.version() != kProtocolVersion) {
    const absl::Status error = Precondition(
        "rank %d has protocol version %d and this shard has version %d; upgrade the older one",
        header.rank(), header.version(), kProtocolVersion);
    return Blame(error, {Cause::kProtocol});
  }
  const bool follows = header.follower() > kTheShard &&
                       (header.has_follow() || header.has_fetch() || header.has_bye());
  const bool keeps = header.follow().has_keeper() || !header.client().empty();
  const bool only_looks = follows || (header.has_inquiry() && header.inquiry().forget().empty());
  if (keeps ? !follows || !rights.keep : !only_looks && !rights.train) {
    const absl::Status error = absl::PermissionDeniedError(
        keeps ? "only a shard's own key can keep jobs"
              : "this URL or key can only follow and pull; use the workers' own");
    return Blame(error, {Cause::kKeyRefused});
  }
  if (follows || header.has_hello() || header.has_picks() || header.has_values() ||
      header.has_query() || header.has_bye() || header.has_ready() || header.has_relay() ||
      header.has_heartbeat() || header.has_inquiry() || header.has_chunk() || header.has_ping() ||
      header.has_collective() || header.has_rows() || header.has_fetch() ||
      (header.roster() != 0 && header.has_member_status())) {
    return absl::OkStatus();
  }
  return Invalid("a shard does not take messages of kind %d", header.body_case());
}

}  // namespace

void Shard::Handle(const PeerId& peer, const Message& message, absl::Time now,
                   const std::string& client, Rights rights) {
  const wire::Header& header = message.header;
  if (const absl::Status error = CheckHeader(header, rights); !error.ok()) {
    return events_.Refuse(peer, error);
  }
  if (header.has_inquiry()) return AnswerInquiry(client, peer, header.inquiry());
  const Key key = {
      {header.client().empty() ? client : header.client(), header.job(), header.slice()},
      header.run()};
  if (header.follower() > kTheShard) return HandleFollower(key, peer, message);
  if (header.has_heartbeat()) return AnswerHeartbeat(key, peer, header, now);
  if (header.has_hello()) return HandleHello(key, peer, message, now);
  const auto found = names_.find(key);
  if (found != names_.end() && Route(key, found->second, peer, message, now)) {
    if (found->second.Prune(now)) names_.erase(found);
  } else if (!header.has_bye()) {
    Message rejoin;
    rejoin.header.set_roster(header.roster());
    rejoin.header.set_attempt(header.attempt());
    rejoin.header.mutable_rejoin();
    events_.outbox->Send(peer, rejoin);
  }
}

bool Shard::idle() const {
  return std::ranges::all_of(names_, [](const auto& entry) {
    return !entry.second.occupied() && !entry.second.followers.empty();
  });
}

void Shard::Tick(absl::Time now) {
  // While this shard was frozen or busy it could hear nobody, so that time counts for little.
  const absl::Duration elapsed =
      std::clamp(now - (next_tick_ - kTickInterval), absl::ZeroDuration(), kTickInterval * 3 / 2);
  next_tick_ = now + kTickInterval;
  if (now >= swept_at_ + kSweepInterval) Sweep(now);
  for (auto entry = names_.begin(); entry != names_.end();) {
    Runs& runs = entry->second;
    runs.followers.Age(elapsed);
    AttendToArchive(entry->first, runs);
    runs.lobby.DropDisconnected(now);
    for (FixedJob& job : runs.jobs) {
      runs.lobby.empty() ? job.rounds().ProbeAwaited() : job.members().ProbeAll();
      job.Age(elapsed);
      job.rounds().Report(now);
    }
    if (runs.elastic) runs.elastic->Age(elapsed, now);
    const auto lively = [](const FixedJob& job) { return job.members().Lively(); };
    runs.lobby.Age(elapsed, std::ranges::any_of(runs.jobs, lively), now);
    Settle(entry->first, runs, now);
    entry = runs.Prune(now) ? names_.erase(entry) : std::next(entry);
  }
}

void Shard::HandleHello(const Key& key, const PeerId& peer, const Message& hello, absl::Time now) {
  const bool elastic = hello.header.roster() != 0;
  const uint64_t worker = hello.header.hello().incarnation();
  FixedJob* own_job = nullptr;
  bool known = false;
  if (const auto found = names_.find(key); found != names_.end()) {
    for (FixedJob& job : found->second.jobs) {
      if (!elastic && job.rounds().Has(worker, hello.header.rank())) own_job = &job;
    }
    const std::optional<ElasticJob>& other = found->second.elastic;
    known = elastic ? other && other->members().Knows(worker) : own_job != nullptr;
  }
  // A full lobby must not keep out a member that has reconnected.
  absl::StatusOr<Applicant> applicant =
      Applicant::FromHello(peer, hello, known ? Budget() : lobby_budget_, now);
  if (!applicant.ok()) return events_.Refuse(peer, applicant.status());
  if (own_job != nullptr) return own_job->Readmit(*applicant);
  if (!names_.contains(key)) {
    // What has been killed must not keep a new job out.
    if (now >= swept_at_ + kTickInterval) Sweep(now);
    ForgetOldestFailure();
  }
  const absl::Status room = known ? absl::OkStatus() : CheckRoom(key, *applicant);
  if (elastic && !room.ok()) return events_.Refuse(peer, room);
  Runs& runs = names_.try_emplace(key, events_, budget_).first->second;
  if (const absl::Status taken = MakeWay(runs, *applicant, now); !taken.ok()) {
    return events_.Refuse(peer, taken);
  }
  if (!room.ok()) return runs.lobby.TurnAway(*applicant, room);
  if (!elastic) {
    runs.lobby.Add(*std::move(applicant));
    return Settle(key, runs, now);
  }
  if (!runs.elastic) {
    runs.elastic.emplace(key.first, *applicant, budget_, events_, MemoryOf(key), now - started_,
                         runs.followers);
    AttendToArchive(key, runs);
  }
  runs.elastic->Admit(*std::move(applicant));
}

void Shard::HandleFollower(const Key& key, const PeerId& peer, const Message& message) {
  const wire::Header& header = message.header;
  const uint64_t follower = header.follower();
  auto found = names_.find(key);
  if (!header.has_follow() &&
      (found == names_.end() || !found->second.followers.Knows(follower, peer)))
    return;
  if (found == names_.end()) {
    absl::Status flaw = ValidateName("job", header.job());
    flaw.Update(ValidateName("run", header.run()));
    if (!flaw.ok()) return events_.Refuse(peer, flaw);
    ForgetOldestFailure();
    found = names_.try_emplace(key, events_, budget_).first;
  }
  Runs& runs = found->second;
  ElasticJob* const elastic = runs.elastic ? &*runs.elastic : nullptr;
  FixedJob* const fixed = runs.jobs.empty() ? nullptr : &runs.jobs.back();
  Membership* workers = fixed != nullptr ? &fixed->members() : nullptr;
  if (elastic != nullptr) workers = &elastic->members();
  if (workers != nullptr && workers->Knows(follower)) {
    return events_.Refuse(peer, Invalid("that follower is one of the job's workers"));
  }
  if (header.has_fetch()) {
    if (elastic != nullptr) return elastic->PassOn(follower, message);
    runs.followers.PassOn(follower, message, workers);
    return;
  }
  if (header.has_bye()) {
    runs.followers.Remove(follower);
  } else if (const absl::Status error = runs.followers.TakeFollow(peer, message); !error.ok()) {
    return events_.Refuse(peer, error);
  }
  if (elastic != nullptr) elastic->HearKeeper();
  if (!header.has_follow()) return;
  std::optional<FollowedJob> job = fixed != nullptr ? fixed->ForFollowers() : std::nullopt;
  runs.followers.Answer(header, elastic != nullptr ? elastic->ForFollowers() : job);
}

void Shard::AttendToArchive(const Key& key, const Runs& runs) const {
  if (events_.archive == nullptr) return;
  if (runs.elastic && runs.elastic->spec()->has_replication()) {
    events_.archive->Attend(key.first, key.second, runs.elastic->spec(), runs.elastic->shard());
  } else if (!runs.occupied() && runs.followers.CountOthersThanKeeper() > 0) {
    events_.archive->Attend(key.first, key.second, nullptr, 0);
  }
}

std::shared_ptr<JobMemory> Shard::MemoryOf(const Key& key) {
  if (const auto found = memories_.find(key); found != memories_.end()) return found->second;
  if (remembered_.size() == kMaxRememberedJobs) {
    memories_.erase(remembered_.front());
    remembered_.pop_front();
  }
  return memories_[remembered_.emplace_back(key)] = std::make_shared<JobMemory>();
}

absl::Status Shard::MakeWay(Runs& runs, const Applicant& applicant, absl::Time now) const {
  if (runs.elastic) {
    absl::Status difference = runs.elastic->Compare(applicant);
    // A job that has trained yields only to one that was running before this shard's restart.
    const bool just_started = now - started_ < SilenceLimit(*applicant.spec);
    const uint64_t rounds = just_started ? applicant.round : std::min<uint64_t>(applicant.round, 1);
    if (difference.ok() || runs.elastic->members().HasLiveWorker(rounds, now)) return difference;
    runs.elastic->members().RefuseAll(
        Blame(
            Precondition("a job of this name with other options or tensors has trained for longer"),
            {Cause::kMismatch}),
        events_);
    runs.elastic.reset();
  }
  if (!applicant.spec->has_elasticity() || applicant.round > 0) return absl::OkStatus();
  runs.lobby.DropDisconnected(now);
  for (FixedJob& job : runs.jobs) job.members().ProbeAll();
  runs.Prune(now);
  if (!runs.occupied()) return absl::OkStatus();
  return Blame(Precondition("this worker is elastic, and a job of this name is not"),
               {Cause::kMismatch});
}

void Shard::Sweep(absl::Time now) {
  swept_at_ = now;
  for (auto entry = names_.begin(); entry != names_.end();) {
    Runs& runs = entry->second;
    runs.lobby.DropDisconnected(now);
    for (FixedJob& job : runs.jobs) job.members().ProbeAll();
    entry = runs.Prune(now) ? names_.erase(entry) : std::next(entry);
  }
}

void Shard::ForgetOldestFailure() {
  size_t num_failures = 0;
  auto oldest = names_.end();
  for (auto entry = names_.begin(); entry != names_.end(); ++entry) {
    if (entry->second.occupied()) continue;
    if (num_failures++ == 0 || entry->second.lobby.failed_at() < oldest->second.lobby.failed_at()) {
      oldest = entry;
    }
  }
  if (num_failures >= limits_.max_jobs) names_.erase(oldest);
}

absl::Status Shard::CheckRoom(const Key& key, const Applicant& applicant) const {
  size_t other_jobs = 0;
  uint64_t other_connections = 0;
  const auto own = names_.find(key);
  for (auto entry = names_.begin(); entry != names_.end(); ++entry) {
    if (entry == own || !entry->second.occupied()) continue;
    ++other_jobs;
    other_connections += entry->second.NumConnections();
  }
  const JobShape shape(key.first.name, *applicant.spec);
  const uint64_t workers =
      own != names_.end() && own->second.elastic
          ? std::max<uint64_t>(shape.world_size(), own->second.elastic->members().size() + 1)
          : shape.world_size();
  std::string obstacle;
  if (other_jobs >= limits_.max_jobs) {
    obstacle = absl::StrFormat("this shard already has %d jobs, which is its max_jobs", other_jobs);
  } else if (applicant.spec->has_elasticity() && workers > kMaxElasticWorkers) {
    obstacle = absl::StrFormat("an elastic job has at most %d workers", kMaxElasticWorkers);
  } else if (other_connections + 2 * workers > limits_.max_connections) {
    obstacle = absl::StrFormat(
        "%d workers need twice as many connections, and this shard can have %d, of which other "
        "jobs take %d; raise its limit on open files",
        workers, limits_.max_connections, other_connections);
  } else if (const uint64_t size_bytes =
                 SizeOf(shape.wire(), shape.ShardSize(applicant.shard) * shape.grain());
             shape.dense() && !applicant.spec->mesh() && size_bytes > budget_.job_limit_bytes()) {
    // Known now, before the workers have sent all that.
    obstacle = absl::StrFormat("each result has %d bytes, and the limit is %d; use more shards",
                               size_bytes, budget_.job_limit_bytes());
  }
  return obstacle.empty() ? absl::OkStatus() : absl::ResourceExhaustedError(obstacle);
}

void Shard::AnswerHeartbeat(const Key& key, const PeerId& peer, const wire::Header& heartbeat,
                            absl::Time now) {
  Message reply;
  wire::Echo& echo = *reply.header.mutable_echo();
  echo.set_stranger(true);
  echo.set_sent_at(heartbeat.heartbeat().sent_at());
  if (const auto found = names_.find(key); found != names_.end()) {
    for (FixedJob& job : found->second.jobs) job.TakeHeartbeat(heartbeat, now, echo);
    if (found->second.lobby.TakeHeartbeat(heartbeat, now)) echo.set_stranger(false);
    if (found->second.elastic) found->second.elastic->TakeHeartbeat(heartbeat, now, echo);
  }
  events_.outbox->Send(peer, reply);
}

bool Shard::Route(const Key& key, Runs& runs, const PeerId& peer, const Message& message,
                  absl::Time now) const {
  if (message.header.roster() != 0) return runs.elastic && runs.elastic->Handle(peer, message, now);
  for (FixedJob& job : runs.jobs) {
    if (job.Handle(peer, message, now)) return true;
  }
  if (!runs.lobby.Has(peer)) return false;
  if (message.header.has_ping()) return true;
  if (message.header.has_bye()) {
    runs.lobby.Remove(peer, message.header.bye(), now);
  } else if (message.header.has_query()) {
    Message reply;
    reply.header.set_round(message.header.round());
    *reply.header.mutable_waiting() = runs.lobby.WaitingFor(peer);
    if (IsSplitByKeys(key, runs.lobby)) {
      reply.header.mutable_waiting()->set_note(
          "a missing rank is waiting here with another key; give every rank of a job the same key");
    }
    events_.outbox->Send(peer, reply);
  } else {
    // The worker is sending a round on the strength of a Welcome from before this shard restarted.
    // It must rejoin, or its job could start in the middle of those messages.
    runs.lobby.Forget(peer);
    return false;
  }
  return true;
}

bool Shard::IsSplitByKeys(const Key& key, const Lobby& lobby) const {
  return std::ranges::any_of(names_, [&](const auto& entry) {
    const auto& [job, run] = entry.first;
    return job.client != key.first.client && job.name == key.first.name &&
           job.slice == key.first.slice && run == key.second && lobby.Lacks(entry.second.lobby);
  });
}

void Shard::Settle(const Key& key, Runs& runs, absl::Time now) {
  const auto holder_heard_at = [&](uint32_t rank) {
    absl::Time latest = absl::InfinitePast();
    for (FixedJob& job : runs.jobs) latest = std::max(latest, job.rounds().Probe(rank));
    return latest;
  };
  const std::optional<Roster> roster = runs.lobby.Settle(holder_heard_at, now);
  if (roster)
    runs.jobs.emplace_back(key.first, *roster, budget_.ForAnotherJob(), events_, runs.followers);
}

bool Shard::Runs::Prune(absl::Time now) {
  // Workers that return rebuild their job.
  jobs.remove_if([](const FixedJob& job) { return job.members().Deserted(); });
  if (elastic && elastic->members().Deserted()) elastic.reset();
  return jobs.empty() && lobby.Expired(now) && !elastic && followers.empty();
}

uint64_t Shard::Runs::NumConnections() const {
  uint64_t workers = elastic ? elastic->members().size() : lobby.world_size();
  for (const FixedJob& job : jobs) workers = std::max<uint64_t>(workers, job.rounds().size());
  return 2 * workers;
}

}  // namespace thresher
