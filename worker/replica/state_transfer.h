// One attempt of a replica to get the job's state from its members.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "worker/replica/progress_log.h"
#include "worker/replica/snapshot.h"
#include "worker/replica/staging.h"

namespace thresher {

// With updates the job goes on meanwhile. The transfer fetches the program's large state, then the
// shared weights, then a small snapshot of one step, and last the results up to that step.
//
// With gradients, results cannot stand in for the optimizer's steps. So there is one snapshot with
// everything, and the job waits from when that begins to arrive.
//
// It changes the replica only once it has all. Does no I/O and reads no clock.
class StateTransfer {
 public:
  enum class State : uint8_t {
    kChoosingDonor,
    kAwaitingSnapshot,  // Until its first part is here.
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

  // `worker` and `weights` outlive this. `note` is from Handover::describe. `seed` differs
  // between attempts.
  StateTransfer(Worker& worker, SharedWeights& weights, const Log& log, Payload note,
                uint64_t seed);
  absl::Status Begin(bool with_bulk);

  State state() const { return state_; }
  // Sends the requests that are due, and acts on what has come. False means that it is waiting.
  absl::StatusOr<bool> Advance(absl::Time now);
  // When to advance again, if no message comes before.
  absl::Time next_tick() const { return wake_at_; }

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
  News ObserveDownload(absl::Time now);
  absl::Status GoOn(absl::Time now);
  void ReportProgress(absl::Time now, bool last);
  void AskFor(wire::Fetch::Item item);
  void StartDownload(absl::Time now);
  absl::Status TakeSnapshot(absl::Time now);
  // After the donor has refused, died or been too slow.
  absl::Status Retry(absl::Time now);
  // Lets the donor free its snapshot.
  void Release();
  // Asks to join at the snapshot's position.
  void Claim(const wire::SnapshotHeader& header);
  absl::Status End(State how);

  Worker& worker_;
  RosterClient& rosters_;
  SharedWeights& weights_;
  const Config& config_;
  const Payload note_;
  ProgressLog progress_;
  uint64_t key_;
  State state_ = State::kChoosingDonor;
  std::optional<Staging> staging_;
  wire::Fetch request_;
  std::optional<Download> download_;
  std::optional<Snapshot> opened_;  // From the download, as far as that has come.
  Snapshots snapshots_;
  uint64_t fetched_bytes_ = 0;  // In earlier downloads.
  uint64_t num_retries_ = 0;
  uint64_t furthest_step_ = 0;  // That the job has had, and when it last did.
  absl::Time furthest_at_;
  // How long a donor may take to answer. It does so only between its steps, however long those are.
  absl::Duration patience_ = absl::Seconds(5);
  absl::Time wake_at_ = absl::InfiniteFuture();
  std::optional<Position> before_claim_;  // While it asks to join with a state that it still lacks.
};

}  // namespace thresher
