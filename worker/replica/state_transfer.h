// One attempt of a replica to get the job's state from its keeper or its members.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "worker/replica/progress_log.h"
#include "worker/replica/shared_weights.h"
#include "worker/replica/snapshot_fetch.h"
#include "worker/replica/staging.h"

namespace thresher {

// With updates the job goes on meanwhile. The transfer fetches the program's large state, then the
// shared weights, then a small snapshot of one step, and last the results up to that step.
//
// With gradients, results cannot stand in for the optimizer's steps. So there is one snapshot with
// everything, and the job waits from when that begins to arrive.
//
// A keeper gives all that it can, which spares the members' links. Its snapshot of a step is some
// seconds old, so that one is taken only if no member is there.
//
// It changes the replica only once it has all. Does no I/O and reads no clock.
class StateTransfer {
 public:
  enum class State : uint8_t {
    kFetchingSnapshot,
    kFetchingWeights,
    kFetchingResults,
    kVerifying,
    // The transfer ends in one of these.
    kDone,       // The worker has asked to join. The program's state is still to be loaded.
    kAbandoned,  // It has become needless, or its donor has died.
    kGarbled,
  };

  struct Snapshots {
    std::optional<Snapshot> bulk;
    Snapshot step;
  };

  // `worker` and `weights` outlive this. `request` is from ProgramState. `seed` differs
  // between attempts.
  StateTransfer(Worker& worker, SharedWeights& weights, const Log& log,
                wire::SnapshotRequest request, uint64_t seed);
  // A keeper can be left with rounds that the job has not gone on from. Its weights then fit no
  // member's step, so after a garbled attempt the next should do without it.
  absl::Status Begin(bool with_bulk, bool asks_keeper);

  State state() const { return state_; }
  // Sends the requests that are due, and acts on what has come. False means that it is waiting.
  absl::StatusOr<bool> Advance(absl::Time now);
  // When to advance again, if no message comes before.
  absl::Time next_tick() const { return fetch_.next_tick(); }

  // In kDone.
  Snapshots TakeSnapshots() { return std::move(snapshots_); }

 private:
  // Of what the state waits for.
  enum class News : uint8_t { kPending, kHere, kFailed, kGarbled };

  bool sends_gradients() const { return config_.spec.replication().sends_gradients(); }
  // Whether all who had the state that is being fetched have gone, so that nobody can give the
  // rest.
  bool HasGoneBack(const wire::RosterUpdate& update, absl::Time now);
  News Observe(absl::Time now);
  News ObserveSnapshot(absl::Time now);
  // With gradients: asks to join once the header is here. Returns false if that makes no sense.
  bool ClaimEarly(const Download& download);
  absl::Status GoOn(absl::Time now);
  void ReportProgress(absl::Time now, bool last);
  void AskFor(wire::Fetch::Item item);
  absl::Status TakeSnapshot(absl::Time now);
  // Asks to join at the snapshot's position.
  void Claim(const wire::SnapshotHeader& header);
  absl::Status End(State how);

  Worker& worker_;
  RosterClient& rosters_;
  SharedWeights& weights_;
  const Config& config_;
  const wire::SnapshotRequest request_;
  ProgressLog progress_;
  State state_ = State::kFetchingSnapshot;
  bool asks_keeper_ = true;
  bool began_with_own_ = false;  // Whether `staging_` began as a copy of this worker's weights.
  std::optional<Staging> staging_;
  SnapshotFetch fetch_;
  std::optional<Snapshot> opened_;  // From the fetch.
  Snapshots snapshots_;
  uint64_t fetched_bytes_ = 0;  // In earlier downloads.
  uint64_t furthest_step_ = 0;  // That the job has had, and when it last did.
  absl::Time furthest_at_;
  std::optional<Position> before_claim_;  // While it asks to join with a state that it still lacks.
};

}  // namespace thresher
