#include "server/elastic/roster_rounds.h"

#include "common/job/position.h"

namespace thresher {

void RosterRounds::Admit(Applicant applicant) {
  const uint64_t worker = applicant.incarnation;
  if (job_ && applicant.roster_id == job_->roster_id() && job_->Has(worker, applicant.rank)) {
    const absl::Status obstacle = job_->CheckReturn(applicant);
    return obstacle.ok() ? job_->Admit(applicant) : events_.Refuse(applicant.peer, obstacle);
  }
  StartIfWhole(applicants_.insert_or_assign(worker, std::move(applicant)).first->second);
}

bool RosterRounds::Handle(uint64_t worker, const PeerId& peer, const Message& message,
                          absl::Time now) {
  const wire::Header& header = message.header;
  if (job_ && job_->Handle(peer, message, now)) return true;
  const auto found = applicants_.find(worker);
  if (found == applicants_.end()) return false;
  const Applicant& applicant = found->second;
  if (applicant.peer != peer || RosterTag(applicant.roster_id) != header.roster()) return false;
  if (!header.has_query()) {
    // As in a lobby: the job must not start in the middle of messages that it has not asked for.
    applicants_.erase(found);
    return false;
  }
  Message reply;
  reply.header.set_roster(header.roster());
  reply.header.set_round(header.round());
  wire::Waiting& waiting = *reply.header.mutable_waiting();
  const std::vector<uint32_t> absent = Absent(applicant.roster_id, applicant.spec->world_size());
  waiting.mutable_absent()->Add(absent.begin(), absent.end());
  Abridge(waiting);
  events_.outbox->Send(peer, reply);
  return true;
}

void RosterRounds::TakeHeartbeat(const wire::Header& heartbeat) {
  if (job_) job_->TakeHeartbeat(heartbeat);
}

void RosterRounds::KeepOnly(uint64_t roster) {
  if (job_ && job_->roster_id() != roster) job_.reset();
}

void RosterRounds::Remove(uint64_t worker) {
  applicants_.erase(worker);
  if (job_ && job_->Has(worker)) job_.reset();
}

Job::Awaited RosterRounds::AwaitedBy(uint64_t roster, uint32_t size) const {
  return job_ && job_->roster_id() == roster ? job_->awaited()
                                             : Job::Awaited{0, Absent(roster, size)};
}

void RosterRounds::StartIfWhole(const Applicant& last) {
  const uint32_t size = last.spec->world_size();
  if (!Absent(last.roster_id, size).empty()) return;
  Roster roster = {last.roster_id, std::vector<Applicant>(size)};
  std::erase_if(applicants_, [&](const auto& entry) {
    const Applicant& applicant = entry.second;
    if (applicant.roster_id != roster.id || applicant.spec->world_size() != size) return false;
    roster.members[applicant.rank] = applicant;
    return true;
  });
  job_.emplace(id_, roster, budget_, events_, members_, followers_);
  for (const Applicant& member : roster.members) job_->Admit(member);
}

std::vector<uint32_t> RosterRounds::Absent(uint64_t roster, uint32_t size) const {
  std::vector<bool> present(size);
  for (const auto& [worker, applicant] : applicants_) {
    if (applicant.roster_id == roster && applicant.spec->world_size() == size) {
      present[applicant.rank] = true;
    }
  }
  std::vector<uint32_t> absent;
  for (uint32_t rank = 0; rank < size; ++rank) {
    if (!present[rank]) absent.push_back(rank);
  }
  return absent;
}

}  // namespace thresher
