#include "server/shard.h"

#include <algorithm>

#include "common/status.h"
#include "common/values.h"
#include "thresher/version.h"

namespace thresher {
namespace {

constexpr absl::Duration kTickInterval = absl::Milliseconds(250);
// How often every connection is probed, to find jobs whose workers have all been killed.
constexpr absl::Duration kSweepInterval = absl::Seconds(10);

absl::Status CheckHeader(const wire::Header& header) {
  if (header.version() != kProtocolVersion) {
    return Precondition(
        "rank %d has protocol version %d and this shard has version %d; upgrade the older one",
        header.rank(), header.version(), kProtocolVersion);
  }
  if (header.roster() != 0) return Invalid("roster is %d; expected 0", header.roster());
  if (header.has_hello() || header.has_picks() || header.has_values() || header.has_query() ||
      header.has_bye() || header.has_ready() || header.has_relay() || header.has_pulse() ||
      header.has_inquiry() || header.has_chunk()) {
    return absl::OkStatus();
  }
  return Invalid("a shard does not take messages of kind %d", header.body_case());
}

}  // namespace

void Shard::Handle(const PeerId& peer, const Message& message, absl::Time now,
                   const std::string& client) {
  const wire::Header& header = message.header;
  if (const absl::Status error = CheckHeader(header); !error.ok()) {
    return events_.Refuse(peer, error);
  }
  if (header.has_inquiry()) return AnswerInquiry(client, peer);
  const Key key = {{client, header.job(), header.slice()}, header.run()};
  if (header.has_pulse()) return AnswerPulse(key, peer, header, now);
  if (header.has_hello()) return HandleHello(key, peer, message, now);
  const auto found = names_.find(key);
  if (found != names_.end() && Route(found->second, peer, message, now)) {
    if (found->second.Prune(now)) names_.erase(found);
  } else if (!header.has_bye()) {
    Message rejoin;
    rejoin.header.set_attempt(header.attempt());
    rejoin.header.mutable_rejoin();
    events_.outbox->Send(peer, rejoin);
  }
}

void Shard::Tick(absl::Time now) {
  // While this shard was frozen or busy it could hear nobody, so that time counts for little.
  const absl::Duration elapsed =
      std::clamp(now - (next_tick_ - kTickInterval), absl::ZeroDuration(), kTickInterval * 3 / 2);
  next_tick_ = now + kTickInterval;
  const bool sweep = now >= next_sweep_;
  if (sweep) next_sweep_ = now + kSweepInterval;
  for (auto entry = names_.begin(); entry != names_.end();) {
    Runs& runs = entry->second;
    runs.lobby.DropDisconnected();
    for (Job& job : runs.jobs) {
      sweep || !runs.lobby.empty() ? job.ProbeAll() : job.ProbeAwaited();
      job.Age(elapsed);
      job.Report(now);
    }
    runs.lobby.Age(elapsed, std::ranges::any_of(runs.jobs, &Job::Lively));
    Settle(entry->first, runs, now);
    entry = runs.Prune(now) ? names_.erase(entry) : std::next(entry);
  }
}

void Shard::HandleHello(const Key& key, const PeerId& peer, const Message& hello, absl::Time now) {
  Job* own_job = nullptr;
  if (const auto found = names_.find(key); found != names_.end()) {
    for (Job& job : found->second.jobs) {
      if (job.HasMember(hello.header.rank(), hello.header.hello().incarnation())) own_job = &job;
    }
  }
  // A full lobby must not keep out a member that has reconnected.
  absl::StatusOr<Applicant> applicant =
      Applicant::FromHello(peer, hello, own_job != nullptr ? Budget() : lobby_budget_, now);
  if (!applicant.ok()) return events_.Refuse(peer, applicant.status());
  if (own_job != nullptr) return own_job->Readmit(*applicant);
  if (const absl::Status error = CheckRoom(key, *applicant); !error.ok()) {
    return events_.Refuse(peer, error);
  }
  Runs& runs = names_.try_emplace(key, events_).first->second;
  runs.lobby.Add(*std::move(applicant));
  Settle(key, runs, now);
}

absl::Status Shard::CheckRoom(const Key& key, const Applicant& applicant) const {
  const JobShape shape(key.first.name, *applicant.spec);
  std::string obstacle;
  if (names_.size() >= limits_.max_jobs && !names_.contains(key)) {
    obstacle =
        absl::StrFormat("this shard already has %d jobs, which is its max_jobs", names_.size());
  } else if (2 * uint64_t{shape.world_size()} > limits_.max_connections) {
    obstacle = absl::StrFormat(
        "%d workers need twice as many connections, and this shard can have %d; raise its limit "
        "on open files",
        shape.world_size(), limits_.max_connections);
  } else if (const uint64_t size_bytes = shape.ShardSize(applicant.shard) * SizeOf(shape.wire());
             shape.dense() && !applicant.spec->mesh() && size_bytes > budget_.job_limit_bytes()) {
    // Known now, before the workers have sent all that.
    obstacle = absl::StrFormat("each result has %d bytes, and the limit is %d; use more shards",
                               size_bytes, budget_.job_limit_bytes());
  }
  return obstacle.empty() ? absl::OkStatus() : absl::ResourceExhaustedError(obstacle);
}

void Shard::AnswerPulse(const Key& key, const PeerId& peer, const wire::Header& pulse,
                        absl::Time now) {
  bool known = false;
  if (const auto found = names_.find(key); found != names_.end()) {
    for (Job& job : found->second.jobs) known |= job.TakePulse(pulse, now);
    known |= found->second.lobby.TakePulse(pulse, now);
  }
  Message echo;
  echo.header.mutable_echo()->set_stranger(!known);
  events_.outbox->Send(peer, echo);
}

void Shard::AnswerInquiry(const std::string& client, const PeerId& peer) const {
  wire::ShardStatus status;
  status.set_release(kVersion);
  for (const auto& [key, runs] : names_) {
    if (key.first.client != client) continue;
    const auto add = [&, &own = key]() -> wire::ShardStatus::Job& {
      wire::ShardStatus::Job& entry = *status.add_jobs();
      entry.set_name(own.first.name);
      entry.set_run(own.second);
      entry.set_slice(own.first.slice);
      return entry;
    };
    for (const Job& job : runs.jobs) job.Describe(add());
    if (!runs.lobby.empty()) runs.lobby.Describe(add());
  }
  const absl::StatusOr<Payload> payload = lobby_budget_.Keep(Serialise(status));
  if (!payload.ok()) return events_.Refuse(peer, payload.status());
  Message report;
  report.header.mutable_report();
  report.SetPayload(*payload);
  events_.outbox->Send(peer, report);
}

bool Shard::Route(Runs& runs, const PeerId& peer, const Message& message, absl::Time now) const {
  for (Job& job : runs.jobs) {
    if (!job.Has(peer)) continue;
    job.Handle(peer, message, now);
    return true;
  }
  if (!runs.lobby.Has(peer)) return false;
  if (message.header.has_bye()) {
    runs.lobby.Remove(peer, CleanReason(message.header.bye().error()), now);
  } else if (message.header.has_query()) {
    Message reply;
    reply.header.set_round(message.header.round());
    *reply.header.mutable_waiting() = runs.lobby.WaitingFor(peer);
    events_.outbox->Send(peer, reply);
  }
  return true;
}

void Shard::Settle(const Key& key, Runs& runs, absl::Time now) {
  const auto holder_heard_at = [&](uint32_t rank) {
    absl::Time latest = absl::InfinitePast();
    for (Job& job : runs.jobs) {
      if (job.Probe(rank)) latest = std::max(latest, job.HeardAt(rank));
    }
    return latest;
  };
  const std::optional<Cohort> cohort = runs.lobby.Settle(holder_heard_at, now);
  if (cohort) runs.jobs.emplace_back(key.first, *cohort, budget_.ForAnotherJob(), events_);
}

bool Shard::Runs::Prune(absl::Time now) {
  jobs.remove_if([](const Job& job) { return job.Deserted(); });
  return jobs.empty() && lobby.Expired(now);
}

}  // namespace thresher
