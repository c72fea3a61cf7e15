#include "server/round/round_table.h"

#include "common/faults.h"
#include "common/invariant.h"
#include "common/status.h"

namespace thresher {

RoundTable::RoundTable(const JobContext& job, const Roster& roster) : job_(job) {
  for (const Applicant& applicant : roster.members) {
    places_.push_back({applicant.round});
    ++num_ranks_by_round_[applicant.round];
  }
}

absl::StatusOr<RoundTable::Effect> RoundTable::Add(uint32_t rank, const Message& message,
                                                   absl::Time now) {
  const uint64_t number = message.header.round();
  const uint64_t oldest = Advance(rank, number);
  if (number < oldest) return Effect::kStale;
  if (number - oldest > 1) {
    return BlameRank(Precondition("rank %d is in round %d while another rank is still in round %d",
                                  rank, number, oldest),
                     Cause::kProtocol, rank);
  }
  const uint64_t step = message.header.step();
  Round& round = rounds_.try_emplace(number, job_, step, now).first->second;
  THRESHER_ASSERT(rounds_.size() <= 2);
  // The round itself refuses a mix of collectives and exchanges, in plainer words.
  if (!message.header.has_collective() && !round.summary().collective) {
    THRESHER_RETURN_IF_ERROR(CheckStep(round, rank, step));
  }
  round.NoteTrainingStep(message.header.training_step());
  const size_t common_before = round.num_common();
  THRESHER_RETURN_IF_ERROR(round.Add(rank, message, now));
  if (round.num_common() == common_before) return Effect::kOwnReplies;
  return round.complete() ? Effect::kCompleted : Effect::kAllReplies;
}

std::optional<Message> RoundTable::NextReply(uint32_t rank) {
  Place& place = places_[rank];
  const Round* round = Find(place.round);
  if (round == nullptr) return std::nullopt;
  std::optional<Message> reply = round->NextReply(rank, place.cursor);
  if (reply) {
    reply->header.set_round(place.round);
    reply->header.set_step(round->step());
  }
  return reply;
}

const Round* RoundTable::Find(uint64_t number) const {
  const auto found = rounds_.find(number);
  return found == rounds_.end() ? nullptr : &found->second;
}

const Round* RoundTable::FirstOpen() const {
  for (const auto& [number, round] : rounds_) {
    if (!round.complete()) return &round;
  }
  return nullptr;
}

uint64_t RoundTable::Advance(uint32_t rank, uint64_t number) {
  Place& place = places_[rank];
  if (number > place.round) {
    if (--num_ranks_by_round_[place.round] == 0) num_ranks_by_round_.erase(place.round);
    ++num_ranks_by_round_[number];
    place = {number};
  }
  const uint64_t oldest = num_ranks_by_round_.begin()->first;
  rounds_.erase(rounds_.begin(), rounds_.lower_bound(oldest));
  return oldest;
}

absl::Status RoundTable::CheckStep(const Round& round, uint32_t rank, uint64_t step) const {
  if (round.step() == step) return absl::OkStatus();
  uint32_t other = 0;
  while (other + 1 < places_.size() && round.WaitsFor(other)) ++other;
  const absl::Status error = Precondition(
      "ranks disagree on the step: rank %d is at %d and rank %d at %d; load every rank's state "
      "from the same checkpoint",
      other, round.step(), rank, step);
  // The rank that is behind has most likely missed its checkpoint.
  return BlameRank(error, Cause::kMismatch, step < round.step() ? rank : other);
}

}  // namespace thresher
