#include "server/shard.h"

#include <algorithm>

#include "common/status.h"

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
      header.has_bye() || header.has_ready() || header.has_relay()) {
    return absl::OkStatus();
  }
  return Invalid("a shard does not take messages of kind %d", header.body_case());
}

}  // namespace

void Shard::Handle(const PeerId& peer, const Message& message, absl::Time now) {
  const wire::Header& header = message.header;
  if (const absl::Status error = CheckHeader(header); !error.ok()) {
    return events_.Refuse(peer, error);
  }
  const Key key = {header.job(), header.run()};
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
  next_tick_ = now + kTickInterval;
  const bool sweep = now >= next_sweep_;
  if (sweep) next_sweep_ = now + kSweepInterval;
  for (auto entry = names_.begin(); entry != names_.end();) {
    Runs& runs = entry->second;
    runs.lobby.DropDisconnected();
    for (Job& job : runs.jobs) sweep ? job.ProbeAll() : job.ProbeAwaited();
    Settle(entry->first, runs, now);
    entry = runs.Prune(now) ? names_.erase(entry) : std::next(entry);
  }
}

void Shard::HandleHello(const Key& key, const PeerId& peer, const Message& hello, absl::Time now) {
  absl::StatusOr<Applicant> applicant = Applicant::FromHello(peer, hello, now);
  if (!applicant.ok()) return events_.Refuse(peer, applicant.status());
  Runs& runs = names_.try_emplace(key, events_).first->second;
  for (Job& job : runs.jobs) {
    if (job.Readmit(*applicant)) return;
  }
  runs.lobby.Add(*std::move(applicant));
  Settle(key, runs, now);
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
  const auto is_taken = [&](uint32_t rank) {
    return std::ranges::any_of(runs.jobs, [&](Job& job) { return job.Probe(rank); });
  };
  const std::optional<Cohort> cohort = runs.lobby.Settle(is_taken, now);
  if (cohort) runs.jobs.emplace_back(key.first, *cohort, events_);
}

bool Shard::Runs::Prune(absl::Time now) {
  jobs.remove_if([](const Job& job) { return job.Deserted(); });
  return jobs.empty() && lobby.Expired(now);
}

}  // namespace thresher
