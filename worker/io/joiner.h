// Keeps a replica in an elastic job: gets it a seat and the job's state, and gives that to others.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "thresher/replica_state.h"
#include "worker/io/catch_up.h"

namespace thresher {

// Where a training loop stands: the step that it is in, and `due` as it was when that began.
struct LoopMark {
  uint64_t step = 0;
  uint64_t due = 0;
  bool stale = false;  // Its weights or schedule are behind the job's, and of no use to others.
};

// Every slice of a worker makes the same calls.
class Joiner {
 public:
  // `driver` and `weights` outlive this.
  Joiner(Driver& driver, SharedWeights& weights, Handover handover, Log log);

  // Where this gives a mark, the replica's state has been replaced by the job's, as of that mark.
  using Jump = absl::StatusOr<std::optional<LoopMark>>;

  // Offers the weights as they are, and returns with a seat.
  Jump Enter();
  // Waits until the sealed step has its results. After a jump, a step with a gradient is still
  // open.
  Jump AwaitResults(const LoopMark& mark);
  // Between exchanges: makes a snapshot that is wanted, unless that would take a word with other
  // slices.
  absl::Status ServeIfAlone(const LoopMark& mark);

  // A roster can change between two slices' rounds, so that their results differ in who has
  // waits for a sync. This makes `all` the same on every slice.
  absl::Status Reconcile(wire::Standing& all) const;
  // Tells the lead shard whether this worker waits for a sync, and whether all members do. While
  // they do, it seats no newcomer.
  void Announce(bool waits, bool all_wait);
  // After a sync, which no record holds: makes the weights the shared ones, at a position that
  // those who have missed the sync can reach only by fetching them.
  absl::Status AdoptSynced();
  // Whether something holds on every slice.
  absl::StatusOr<bool> Holds(bool here) const;

  // ---- Before the first step.

  // Whether the state that it has got from the job is at least that far.
  bool Supersedes(uint64_t step) const;
  // For a state that has been set aside for that reason.
  absl::Status NoteSuperseded();
  // Under the driver's lock, for one that has been loaded.
  void NoteLoaded(Worker& worker, const ReplicaState& state);
  // Deals with weights that the program has changed since: puts the job's back if those are
  // trained, and otherwise offers them.
  absl::Status Settle();
  bool unsettled() const { return superseded_ || loaded_; }
  // Frees what Settle needs.
  void BeginTraining() { arrival_.reset(); }

  int workers() const { return workers_; }
  int member() const { return member_; }

 private:
  enum class Wait : uint8_t { kDone, kAdrift };

  bool sends_gradients() const { return config_.spec.replication().sends_gradients(); }
  Jump TakeSeat(LoopMark mark);
  absl::StatusOr<bool> IsBehind();
  Jump TryToCatchUp();
  // Serves the others until done(worker) holds on all slices, or one has no way to a seat.
  absl::StatusOr<Wait> Await(const LoopMark& mark, absl::FunctionRef<bool(Worker&)> done);
  absl::Status Serve(uint64_t key, const LoopMark& mark);
  absl::StatusOr<Payload> MakeSnapshot(const Donor::Want& want, const LoopMark& mark);
  // Sets the weights and the program's state from `arrival_`.
  absl::Status Restore();
  absl::StatusOr<uint64_t> Fingerprint();
  // Of what a checkpoint must hold beside the replica's state, and joining can replace.
  absl::StatusOr<uint64_t> HashOfResumed();
  absl::Status CheckAllIsLoaded(uint64_t step);
  // Bids with the weights as they are. `place` gives their position from a hash of the site's
  // state.
  absl::Status Offer(absl::FunctionRef<Position(uint64_t)> place);

  Driver& driver_;
  SharedWeights& weights_;
  const Handover handover_;
  const Log log_;
  const Config& config_;
  const Site site_;
  std::optional<CatchUp::Arrival> arrival_;
  uint64_t fingerprint_ = 0;       // Of the weights, as they were last offered or set.
  std::optional<uint64_t> taken_;  // HashOfResumed, if Enter has changed it.
  bool superseded_ = false;
  std::optional<std::pair<uint64_t, uint64_t>> loaded_;  // Its exchanges and its steps.
  int num_garbled_ = 0;
  int workers_ = 0;
  int member_ = 0;
};

}  // namespace thresher
