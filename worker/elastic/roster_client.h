// A worker's part in an elastic job, apart from its rounds: it asks to join each roster, fetches
// the results that it lacks for that, and keeps those that others may lack.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/log.h"
#include "worker/elastic/record_feed.h"
#include "worker/elastic/result_log.h"
#include "worker/session/session.h"

namespace thresher {

// The error for a worker that has come after the end.
absl::Status JobHasFinished(uint64_t step);

// It begins by standing by. Does no I/O and reads no clock.
class RosterClient {
 public:
  // All that is given by reference outlives this.
  RosterClient(const Config& config, uint64_t worker, ResultLog& result_log,
               std::vector<Outgoing>& outbox, Log log);

  Session& session() { return session_; }
  const Session& session() const { return session_; }
  Fetcher& fetcher() { return fetcher_; }
  const ResultLog& result_log() const { return result_log_; }

  // Takes a message that belongs to no roster. Returns whether it shows a transfer going on.
  absl::StatusOr<bool> Handle(uint32_t shard, const Message& message, absl::Time now);
  // Call it after each other call, and by next_tick().
  void Tick(absl::Time now);
  absl::Time next_tick() const { return std::min(next_status_, fetcher_.next_tick()); }

  // ---- Its roster.

  // Null unless it is in one.
  const wire::Roster* roster() const {
    return is(wire::MemberStatus::STATE_IN_ROSTER) ? &roster_ : nullptr;
  }
  uint32_t rank() const { return rank_; }
  // In its last roster.
  uint32_t member() const { return std::max(1U, status_.member()) - 1; }
  int workers() const { return roster_.members_size(); }

  // Leaves its roster, and does not ask for another.
  void StandBy();
  enum class Terms : uint8_t {
    kNear,      // It fetches the last results, if it lacks them.
    kCaughtUp,  // It fetches all that it lacks, and takes those rounds while the others wait.
    kAnywhere,  // It passes over what it lacks.
  };
  // Leaves a roster that it is in. From then on it asks to join every new one.
  void AskToJoin(Terms terms);
  // It cannot get into a roster without another call of AskToJoin, or another position.
  bool adrift() const { return is(wire::MemberStatus::STATE_STANDING_BY) || stranded_; }
  // By the last update: whether Terms::kNear would get it into a roster.
  bool IsNearHead() const;
  // Whether that position is of another job than the one that has trained this worker's weights.
  bool IsForeign(const wire::Position& position) const;
  // By the last update: whether the job has gone on from another position than this worker's.
  bool IsOvertaken() const;
  // Whether the lead shard has recorded the job's end, with this worker's final weights.
  bool job_has_ended() const { return job_has_ended_; }
  // Null until one has come since the last change of its state.
  const wire::RosterUpdate* update() const { return informed_ ? &update_ : nullptr; }
  // For the flags of the status. The change is sent at once.
  wire::MemberStatus& Amend();
  const wire::MemberStatus& status() const { return status_; }
  void SetTrainingStep(uint64_t step) { status_.set_training_step(step); }

  // ---- Its position.

  void Append(Record record) { result_log_.Append(std::move(record)); }
  // `in_demand` is as in Donor.
  void Commit(double threshold, bool in_demand);
  // Forgets its records, and stands by.
  void Reposition(const Position& position);
  void MovePastSync();

  // What it is waiting for, while it is in no roster.
  Session::Delay Explain() const;

 private:
  bool is(wire::MemberStatus::State state) const { return status_.state() == state; }
  void SetState(wire::MemberStatus::State state);
  absl::Status TakeUpdate(const wire::RosterUpdate& update);
  absl::Status JoinRoster(const wire::Roster& roster);
  absl::Status ExplainRejection(const wire::RosterUpdate& update) const;
  // As users count steps.
  uint64_t step() const;
  void NoteLapse();
  void CastOut(wire::Drop why);
  void WarnIfForsaken(const wire::Roster& roster);
  // Fetches what it lacks, or finds that it cannot.
  void Mend();
  std::optional<uint32_t> FirstShardDown() const;

  const Config& config_;
  const uint64_t worker_;
  const Log log_;
  Session session_;
  ResultLog& result_log_;
  Fetcher fetcher_{session_, config_.shape.num_shards()};
  wire::MemberStatus status_;
  Terms terms_ = Terms::kNear;
  wire::RosterUpdate update_;
  bool informed_ = false;
  wire::Roster roster_;
  std::vector<uint64_t> taken_;  // The rosters that it has joined in this epoch.
  uint32_t rank_ = 0;
  std::optional<RecordFeed> feed_;
  std::optional<Position> dead_end_;  // From where no donor had the records.
  bool stranded_ = false;
  bool cast_out_ = false;       // Since it was last in a roster.
  uint64_t furthest_step_ = 0;  // That it has heard of in that time.
  bool introduced_ = false;     // The lead shard has been told the last roster.
  bool job_has_ended_ = false;
  absl::Time ticked_ = absl::InfiniteFuture();
  absl::Time next_status_ = absl::InfinitePast();
  absl::Time next_query_ = absl::InfinitePast();
};

}  // namespace thresher
