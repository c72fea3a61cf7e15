#include "server/round/round.h"

#include <algorithm>

#include "common/faults.h"
#include "common/invariant.h"
#include "common/status.h"
#include "server/round/pacing.h"
#include "server/round/replicas.h"
#include "server/round/selection.h"
#include "server/round/sums.h"

namespace thresher {

Round::Round(const JobContext& job, uint64_t step, absl::Time now)
    : job_(job),
      started_(now),
      shard_size_(job.shape.ShardSize(job.shard)),
      selected_(shard_size_),
      parts_(job.shape.world_size()),
      senders_(job.shape),
      chunks_(job.shape),
      values_(parts_.size()),
      present_(parts_.size()),
      contributed_(parts_.size()) {
  summary_.step = step;
  summary_.shard_size = job.shape.ValuesIn(shard_size_);
  if (picking()) picks_.resize(parts_.size());
  if (picking() && job.leads()) monitor_.emplace(job.shape, step);
}

absl::Status Round::Add(uint32_t rank, const Message& message, absl::Time now) {
  THRESHER_ASSERT(rank < parts_.size());
  if (complete_) return absl::OkStatus();
  THRESHER_RETURN_IF_ERROR(CheckKind(rank, message));
  Part& part = parts_[rank];
  if (!present_.Has(rank)) {
    present_.Note(rank, now);
    senders_.Add(rank, message.header);
    if (present_.all()) NoteTarget();
  }
  if (message.header.has_relay()) return BlameSender(AddRelay(rank, message), rank);
  if (message.header.has_chunk()) THRESHER_RETURN_IF_ERROR(AddChunk(rank, message));
  THRESHER_RETURN_IF_ERROR(SumChunks());
  if (message.header.has_picks() && picking() && !part.picked) {
    THRESHER_RETURN_IF_ERROR(BadPicks(AddPicks(rank, message), rank));
    part.picked = true;
    if (++num_picked_ == parts_.size()) THRESHER_RETURN_IF_ERROR(FinishPicking());
  } else if ((message.header.has_values() || summary_.collective) && !contributed_.Has(rank)) {
    // After a restart, values that answer the old shard's selection may precede others' picks.
    THRESHER_RETURN_IF_ERROR(Keep(values_[rank] = message));
    contributed_.Note(rank, now);
  }
  if (picking() || !contributed_.all()) return absl::OkStatus();
  if (summary_.collective) return FinishCollective();
  NoteTimes(now);
  return FinishSumming();
}

// While some ranks have not begun the round, only they count: the rest may be waiting for their
// relays.
bool Round::WaitsFor(uint32_t rank) const {
  if (!present_.all()) return !present_.Has(rank);
  return picking() ? !parts_[rank].picked : !contributed_.Has(rank);
}

std::optional<Message> Round::NextReply(uint32_t rank, Cursor& cursor) const {
  if (!present_.Has(rank)) return std::nullopt;
  if (cursor.own < parts_[rank].relays.size()) return parts_[rank].relays[cursor.own++];
  if (cursor.common == common_.size()) return std::nullopt;
  Message reply = common_[cursor.common++];
  if (rank == source_) reply.SetPayload({});
  if (!reply.header.has_result() || !job_.leads() || summary_.collective) return reply;
  wire::Result& result = *reply.header.mutable_result();
  if (next_plan_) {
    ToWire(next_plan_->ForPartition(job_.shape.OwnedPartition(rank, step() + 1)),
           *result.mutable_next());
  }
  if (!senders_.alike()) result.set_share(senders_.Share(rank));
  if (tells_waits_) {
    result.set_waited_seconds(static_cast<float>(absl::ToDoubleSeconds(contributed_.Wait(rank))));
  }
  return reply;
}

absl::Status Round::CheckKind(uint32_t rank, const Message& message) {
  const bool collective = message.header.has_collective();
  if (!first_rank_) {
    first_rank_ = rank;
    summary_.collective = collective;
  }
  if (collective == summary_.collective) return absl::OkStatus();
  const uint32_t odd = collective ? rank : *first_rank_;
  return BlameRank(Precondition("rank %d is starting, resuming or ending, while rank %d is "
                                "training; load every rank's state from the same checkpoint",
                                odd, collective ? *first_rank_ : rank),
                   Cause::kMismatch, odd);
}

void Round::NoteTarget() {
  summary_.density = job_.shape.Density(step(), senders_.density());
  summary_.target = job_.shape.ValuesIn(job_.shape.TargetCount(step(), senders_.density()));
}

absl::Status Round::SumChunks() {
  while (true) {
    THRESHER_ASSIGN_OR_RETURN(std::optional<Message> means, chunks_.SumNext(senders_));
    if (!means) return absl::OkStatus();
    THRESHER_RETURN_IF_ERROR(Keep(common_.emplace_back(*std::move(means))));
  }
}

absl::Status Round::AddPicks(uint32_t rank, const Message& message) {
  THRESHER_ASSIGN_OR_RETURN(picks_[rank], ReadPicks(message, shard_size_));
  // Unite decodes every index.
  const uint64_t decoded = job_.shape.partitioned() ? 0 : sizeof(uint64_t) * picks_[rank].size();
  THRESHER_ASSIGN_OR_RETURN(pick_charges_.emplace_back(),
                            job_.budget.Take(message.payload.size() + decoded));
  return monitor_ ? monitor_->Add(rank, message.header.picks().report()) : absl::OkStatus();
}

absl::Status Round::AddRelay(uint32_t rank, const Message& message) {
  const wire::Relay& relay = message.header.relay();
  const uint32_t n = job_.shape.world_size();
  if (relay.to() >= n || relay.stage() >= 2 * n) {
    return Invalid("rank %d sent a relay of stage %d for rank %d, in a job of %d workers", rank,
                   relay.stage(), relay.to(), n);
  }
  if (!relayed_.emplace(relay.to_all() ? n : relay.to(), relay.stage()).second) {
    return absl::OkStatus();
  }
  THRESHER_ASSIGN_OR_RETURN(relay_charges_.emplace_back(),
                            job_.budget.Take(sizeof(Message) + message.header.ByteSizeLong()));
  Message& copy = (relay.to_all() ? common_ : parts_[relay.to()].relays).emplace_back();
  copy.header.set_rank(rank);
  *copy.header.mutable_relay() = relay;
  copy.SetPayload(message.payload);
  return Keep(copy);
}

absl::Status Round::AddChunk(uint32_t rank, const Message& message) {
  const JobShape& shape = job_.shape;
  if (shape.summing() != wire::Scheme::SUMMING_VALUES || (picking() && !parts_[rank].picked) ||
      senders_.SitsOut(rank)) {
    return BlameSender(Invalid("rank %d sent a chunk where no values are due", rank), rank);
  }
  return chunks_.Add(rank, message, job_.budget);
}

absl::Status Round::Keep(Message& message) const {
  THRESHER_ASSIGN_OR_RETURN(message.payload, job_.budget.Keep(message.payload));
  return absl::OkStatus();
}

void Round::NoteTimes(absl::Time now) {
  summary_.duration = now - started_;
  if (!job_.leads()) return;
  // With picks or relays, ranks wait for each other twice: to begin, and for the values.
  if (job_.shape.picks() || job_.shape.summing() == wire::Scheme::SUMMING_NONE) {
    present_.AddTo(summary_);
  }
  contributed_.AddTo(summary_);
}

absl::Status Round::FinishPicking() {
  THRESHER_ASSERT(picks_.size() == parts_.size() && present_.all());
  if (monitor_) {
    THRESHER_ASSIGN_OR_RETURN(loads_, std::move(*monitor_).Finish());
    monitor_.reset();
    summary_.plan = loads_.plan;
    for (const wire::LoadReport& report : loads_.reports) {
      summary_.loads.push_back(job_.shape.ValuesIn(report.load()));
    }
    for (uint64_t& bound : summary_.plan->bounds) bound = job_.shape.ValuesIn(bound);
  }
  const JobShape& shape = job_.shape;
  const uint64_t target = shape.TargetCount(step(), senders_.density());
  const uint64_t share = shape.stripes().Share(job_.shard, target, step());
  THRESHER_ASSIGN_OR_RETURN(const CodedList selection, shape.partitioned()
                                                           ? Select(picks_, share, shard_size_)
                                                           : Unite(picks_, shard_size_));
  picks_.clear();
  pick_charges_.clear();
  selected_ = selection.size();
  WriteSelection(selection, common_.emplace_back());
  return Keep(common_.back());
}

absl::Status Round::FinishSumming() {
  THRESHER_ASSERT(!complete_ && !picking() && contributed_.all());
  Message result;
  std::optional<wire::ReplicaStatus> joint = JoinStatuses(values_);
  if (joint) JoinPacing(job_.shape, values_, senders_, *joint);
  if (joint) summary_.members = FiguresOf(values_, senders_);
  tells_waits_ = joint && joint->has_pacing();
  Judgement judgement = joint ? JudgeChanges(values_, *joint) : Judgement();
  summary_.broken = std::move(judgement.broken);
  const wire::EarlySelection early = values_[0].header.values().early();
  // Ranks that have loaded different kinds of state can hold different selections. After a skipped
  // round they all drop theirs.
  summary_.skipped = judgement.skips || senders_.num_with_values() == 0 ||
                     std::ranges::any_of(values_, [&](const Message& part) {
                       const wire::Values& own = part.header.values();
                       return own.non_finite() || own.early().hash() != early.hash();
                     });
  early_ = early.hash() != 0;
  if (early_) selected_ = std::min(early.count(), shard_size_);
  if (!summary_.skipped) {
    THRESHER_ASSIGN_OR_RETURN(result, Sum());
    loads_.selected = values_[0].header.values().selected();
    loads_.target = job_.shape.TargetCount(step(), senders_.density());
    loads_.next_target = job_.shape.TargetCount(step() + 1, joint ? joint->pacing().density() : 0);
    loads_.even = senders_.even();
    if (job_.leads() && job_.controller) next_plan_ = job_.controller->NextPlan(loads_);
  }
  summary_.selected = job_.shape.ValuesIn(selected_);
  result.header.mutable_result()->set_skipped(summary_.skipped);
  result.header.mutable_result()->set_num_idle(senders_.num_idle());
  return Complete(std::move(result), std::move(joint));
}

absl::Status Round::FinishCollective() {
  THRESHER_ASSIGN_OR_RETURN(Message result, AnswerCollectives(values_));
  // The shard holds two rounds with their results, and other jobs may be doing the same.
  uint64_t next_bytes = job_.budget.job_limit_bytes() / 32;
  for (const Message& part : values_) {
    next_bytes = std::min(next_bytes, part.header.collective().next_bytes());
  }
  result.header.mutable_result()->set_next_bytes(next_bytes);
  const wire::Collective& collective = values_[0].header.collective();
  if (collective.purpose() == wire::Collective::PURPOSE_COPY) source_ = collective.source();
  return Complete(std::move(result), JoinStatuses(values_));
}

absl::Status Round::Complete(Message result, std::optional<wire::ReplicaStatus> joint) {
  if (joint) *result.header.mutable_result()->mutable_replica_status() = *std::move(joint);
  values_.clear();
  chunks_.Clear();
  THRESHER_RETURN_IF_ERROR(Keep(result));
  common_.push_back(std::move(result));
  complete_ = true;
  return absl::OkStatus();
}

// Also settles how many values the step has selected here, where the picks did not.
absl::StatusOr<Message> Round::Sum() {
  const JobShape& shape = job_.shape;
  if (shape.summing() == wire::Scheme::SUMMING_VALUES) {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t remaining,
                              chunks_.Remaining(selected_ * shape.grain()));
    std::vector<Payload> payloads(values_.size());
    std::ranges::transform(values_, payloads.begin(), &Message::payload);
    return SumValues(shape, payloads, remaining, senders_);
  }
  if (shape.summing() == wire::Scheme::SUMMING_PAIRS) {
    THRESHER_ASSIGN_OR_RETURN(Message result, SumPairs(shape, step(), shard_size_, values_));
    selected_ = result.header.result().indices().count();
    return result;
  }
  if (!shape.picks() && !shape.dense()) {
    uint64_t survivors = 0;
    for (const Message& part : values_) survivors += part.header.values().survivors();
    selected_ = std::min(selected_, survivors);
  }
  return Message();
}

}  // namespace thresher
