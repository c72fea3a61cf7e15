#include "cli/job_list.h"

#include <algorithm>

namespace thresher::cli {
namespace {

using Ranks = google::protobuf::RepeatedField<uint32_t>;

void Unite(const Ranks& more, Ranks& ranks) {
  ranks.MergeFrom(more);
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
}

void Join(const wire::ShardStatus::Job& part, wire::ShardStatus::Job& job) {
  const auto selected = [](const wire::ShardStatus::Job& each) {
    return each.density() * static_cast<double>(each.shard_size());
  };
  const uint64_t size = job.shard_size() + part.shard_size();
  job.set_density((selected(job) + selected(part)) / std::max(1.0, static_cast<double>(size)));
  job.set_shard_size(size);
  job.set_step(std::max(job.step(), part.step()));
  job.set_received_bytes(job.received_bytes() + part.received_bytes());
  job.set_sent_bytes(job.sent_bytes() + part.sent_bytes());
  job.set_transferred_bytes(job.transferred_bytes() + part.transferred_bytes());
  job.set_world_size(std::max(job.world_size(), part.world_size()));
  if (part.has_membership() && !job.has_membership()) *job.mutable_membership() = part.membership();
  if (job.logged().empty()) *job.mutable_logged() = part.logged();
  if (job.method().empty()) job.set_method(part.method());
  if (part.has_kept()) *job.mutable_kept() = part.kept();
  job.set_deserted(job.deserted() && part.deserted());
  job.set_finished(job.finished() || part.finished());
  job.set_followers(std::max(job.followers(), part.followers()));
  if (job.members().empty()) *job.mutable_members() = part.members();
  job.mutable_loads()->MergeFrom(part.loads());
  wire::Waiting& waiting = *job.mutable_waiting();
  Unite(part.waiting().absent(), *waiting.mutable_absent());
  Unite(part.waiting().late(), *waiting.mutable_late());
  Unite(part.waiting().disconnected(), *waiting.mutable_disconnected());
  waiting.set_unlisted(std::max(waiting.unlisted(), part.waiting().unlisted()));
}

}  // namespace

void JobList::Add(const wire::ShardStatus& shard) {
  for (const wire::ShardStatus::Job& part : shard.jobs()) {
    const auto [entry, first] = jobs_.try_emplace({part.name(), part.run(), part.started()}, part);
    if (!first) Join(part, entry->second);
  }
}

}  // namespace thresher::cli
