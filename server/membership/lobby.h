// Where the workers of a job wait until all ranks are present and agree.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/membership/applicant.h"
#include "server/membership/departures.h"
#include "server/membership/membership.h"
#include "server/shard_events.h"
#include "thresher/errors.h"

namespace thresher {

// A conflict is judged only after this long. By then the connections of an earlier launch are seen
// to be dead, and ranks launched together have arrived, so that all of them hear the reason.
inline constexpr absl::Duration kConflictGrace = absl::Milliseconds(500);

// Every rank of one run, in rank order.
struct Roster {
  const wire::JobSpec& spec() const { return *members[0].spec; }
  // Whether the run had begun before, so that this shard has lost its state for it.
  bool WasUnderWay() const {
    return std::ranges::none_of(members, [](const Applicant& one) { return one.roster_id == 0; });
  }

  uint64_t id = 0;
  std::vector<Applicant> members;
};

// Does no I/O and reads no clock.
class Lobby {
 public:
  explicit Lobby(ShardEvents events) : events_(events) {}

  void Add(Applicant applicant);
  // Refuses one who was not added, and remembers that for the other ranks.
  void TurnAway(const Applicant& applicant, const absl::Status& reason);
  void Remove(const PeerId& peer, const wire::Bye& bye, absl::Time now);
  // For one who is to say Hello again.
  void Forget(const PeerId& peer);
  void DropDisconnected(absl::Time now);

  // Returns false if the heartbeat is from no applicant.
  bool TakeHeartbeat(const wire::Header& heartbeat, absl::Time now);
  // Forgets the silent, and refuses those whose wait has become hopeless. `running` says that an
  // earlier run of this name still has workers here.
  void Age(absl::Duration elapsed, bool running, absl::Time now);

  bool empty() const { return applicants_.empty(); }
  // That of the first applicant, or 0.
  uint32_t world_size() const { return empty() ? 0 : applicants_[0].spec->world_size(); }
  // Whether `other` has the same spec, and a rank that this one lacks.
  bool Lacks(const Lobby& other) const;
  // For a lobby that is not empty.
  void Describe(wire::ShardStatus::Job& status) const;

  // Refuses those who cannot start, and hands over the roster once it is whole.
  // holder_heard_at(rank) says when a connected worker with that rank, in a running job of this
  // name, was last heard.
  std::optional<Roster> Settle(absl::FunctionRef<absl::Time(uint32_t)> holder_heard_at,
                               absl::Time now);

  bool Has(const PeerId& peer) const;
  wire::Waiting WaitingFor(const PeerId& peer) const;

  // An empty lobby is kept for a while after a failure, to tell latecomers of it.
  bool Expired(absl::Time now) const;
  absl::Time failed_at() const { return failed_at_; }

 private:
  // By rank.
  std::vector<bool> Present(uint32_t world_size) const;
  // Which absent rank is at fault, if the survivors of a run can go on no further.
  Fault FaultOfAbsent(const wire::Waiting& waiting) const;
  void NoteArrival(const Applicant& applicant);
  // For one who is no longer among the applicants.
  void NoteDeparture(const Applicant& leaver, const absl::Status& reason);
  void NoteFailure(std::string note, absl::Time now);
  void ForgetFailures();
  void DropLost(absl::FunctionRef<bool(const Applicant&)> lost, absl::Time now);
  absl::Status Disagreement() const;
  // Of a rank that someone else has come to claim.
  void DropSilentHolders(absl::Time now);
  // Returns whether a duplicate remains, not yet judged.
  bool RefuseDuplicates(absl::FunctionRef<absl::Time(uint32_t)> holder_heard_at, absl::Time now);
  std::optional<Roster> FormRoster();
  void RefuseWhere(absl::FunctionRef<absl::Status(const Applicant&)> verdict);

  ShardEvents events_;
  std::vector<Applicant> applicants_;  // In order of arrival. Equal specs are one object.
  Departures departures_;
  // Why the survivors of a run were refused. Others here may be of a new launch, and so are told of
  // it but left to wait.
  Fault loss_;
  std::set<uint32_t> closed_ranks_;  // Survivors that have since left in good order.
  std::string last_failure_;
  absl::Time failed_at_ = absl::InfinitePast();
};

}  // namespace thresher
