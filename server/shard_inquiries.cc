// The part of Shard that lists its jobs, and forgets finished ones.
#include <algorithm>

#include "common/faults.h"
#include "common/status.h"
#include "server/follow/archive.h"
#include "server/shard.h"
#include "thresher/version.h"

namespace thresher {
namespace {

// Of the finished jobs that the shard only remembers, the latest are listed.
constexpr size_t kMostListedEnds = 32;

}  // namespace

void Shard::AnswerInquiry(const std::string& client, const PeerId& peer,
                          const wire::Inquiry& inquiry) {
  const absl::StatusOr<bool> forgotten = inquiry.forget().empty() ? false : Forget(client, inquiry);
  if (!forgotten.ok()) return events_.Refuse(peer, forgotten.status());
  wire::ShardStatus status = Describe(client);
  status.set_forgotten(*forgotten);
  const absl::StatusOr<Payload> payload = lobby_budget_.Keep(Serialise(status));
  if (!payload.ok()) return events_.Refuse(peer, payload.status());
  Message report;
  report.header.mutable_report();
  report.SetPayload(*payload);
  events_.outbox->Send(peer, report);
}

void Shard::DescribeRuns(const Runs& runs, absl::FunctionRef<wire::ShardStatus::Job&()> add) {
  for (const FixedJob& job : runs.jobs) job.rounds().Describe(add());
  if (!runs.lobby.empty()) runs.lobby.Describe(add());
  if (runs.elastic) runs.elastic->Describe(add());
}

wire::ShardStatus Shard::Describe(const std::string& client) const {
  wire::ShardStatus status;
  status.set_release(kVersion);
  std::map<Key, wire::ShardStatus::Job*> listed;
  const auto add = [&](const Key& key) -> wire::ShardStatus::Job& {
    wire::ShardStatus::Job& entry = *(listed[key] = status.add_jobs());
    entry.set_name(key.first.name);
    entry.set_run(key.second);
    entry.set_slice(key.first.slice);
    if (const auto found = names_.find(key); found != names_.end()) {
      entry.set_followers(static_cast<uint32_t>(found->second.followers.CountOthersThanKeeper()));
    }
    return entry;
  };
  const auto find_or_add = [&](const Key& key, uint64_t step) -> wire::ShardStatus::Job& {
    if (const auto found = listed.find(key); found != listed.end()) return *found->second;
    wire::ShardStatus::Job& entry = add(key);
    entry.set_started(true);
    entry.set_deserted(true);
    entry.set_step(step);
    return entry;
  };
  for (const auto& [key, runs] : names_) {
    if (key.first.client != client) continue;
    DescribeRuns(runs, std::bind_front(add, key));
  }
  size_t num_ends = 0;
  for (auto key = remembered_.rbegin(); key != remembered_.rend() && num_ends < kMostListedEnds;
       ++key) {
    const std::optional<JobMemory::End>& end = memories_.at(*key)->end;
    if (key->first.client != client || !end) continue;
    wire::ShardStatus::Job& entry = find_or_add(*key, end->training_step);
    if (entry.deserted() || entry.has_membership()) entry.set_finished(true);
    if (entry.deserted()) *entry.mutable_logged() = memories_.at(*key)->logged;
    ++num_ends;
  }
  if (events_.archive == nullptr) return status;
  for (const auto& [job, run, figures] : events_.archive->List()) {
    if (job.client != client) continue;
    wire::ShardStatus::Job& entry = find_or_add({job, run}, figures.step());
    *entry.mutable_kept() = figures;
    if (entry.deserted() && figures.finished()) entry.set_finished(true);
  }
  return status;
}

absl::StatusOr<bool> Shard::Forget(const std::string& client, const wire::Inquiry& inquiry) {
  const wire::ShardStatus status = Describe(client);
  std::vector<Key> chosen;
  for (const wire::ShardStatus::Job& job : status.jobs()) {
    if (job.name() != inquiry.forget() || !job.has_kept()) continue;
    if (job.finished() || job.kept().finished() || (job.deserted() && inquiry.unfinished())) {
      chosen.push_back({{client, job.name()}, job.run()});
    }
  }
  for (const Key& key : chosen)
    THRESHER_RETURN_IF_ERROR(events_.archive->Remove(key.first, key.second));
  for (const auto& [key, memory] : memories_) {
    if (key.first.client == client && key.first.name == inquiry.forget() && memory->end) {
      chosen.push_back(key);
    }
  }
  for (const Key& key : chosen) {
    // Workers that are still closing would otherwise end the job again.
    if (const auto found = names_.find(key); found != names_.end() && found->second.elastic) {
      found->second.elastic->members().RefuseAll(
          Blame(Precondition("the job has finished"), {Cause::kJobFinished}), events_);
      found->second.elastic.reset();
    }
    if (const auto found = names_.find(key); found != names_.end()) {
      found->second.followers.RemoveKeeper();
    }
    if (const auto found = memories_.find(key); found != memories_.end()) *found->second = {};
  }
  return !chosen.empty();
}

}  // namespace thresher
