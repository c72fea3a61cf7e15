// A keeper's logic for one job: follows it, has it stored, and gives it to others.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "common/log.h"
#include "hub/keeper/kept_state.h"
#include "worker/elastic/donor.h"
#include "worker/follow/subscription.h"
#include "worker/replica/snapshot_fetch.h"

namespace thresher {

// Where one job's state lasts. A state that it has been given must not change while it is busy().
class Disk {
 public:
  virtual ~Disk() = default;
  // Null if it has nothing.
  virtual absl::StatusOr<std::unique_ptr<KeptState>> Read() = 0;
  // What it had stays whole until this has succeeded.
  virtual void Write(const KeptState& state, KeptState::Changes changes) = 0;
  // Once for each Write, when that is over.
  virtual std::optional<absl::Status> TakeOutcome() = 0;
  // A copy of the weights, as SnapshotRequest has them. Null if there is no room for one.
  virtual ByteSource::Reader CopyWeights(const KeptState& state) = 0;
  virtual bool busy() = 0;
  // Keeps what it has under another name, which it returns, and then has nothing.
  virtual absl::StatusOr<std::string> SetAside() = 0;
};

// Every few seconds it takes a small snapshot from a worker, which has the step, the program's
// state and the buffers. It then applies the shards' results up to that snapshot. So its weights
// are always those of a step that the job can resume from, and have been checked against a
// worker's. Does no I/O and reads no clock.
class KeptJob {
 public:
  // `disk` outlives this. `id` is random.
  KeptJob(Subscription::Target target, uint64_t id, Disk& disk, Log log);

  Subscription& subscription() { return subscription_; }
  void Handle(uint32_t shard, const Message& message, absl::Time now);
  void Tick(absl::Time now);

  // Part of Tick: acts on a write that is over.
  void TakeOutcome(absl::Time now);

  bool loaded() const { return loaded_; }
  // Of what is on the disk. Its size is left out.
  wire::KeptFigures figures() const;
  // Whether it has a later state than the disk.
  bool unsaved() const { return claim_.current() && (writing_ || !write_error_.ok()); }
  // Has the disk write the state anew, without the results that have led to it. A later release
  // then need not apply those.
  void Tidy();

 private:
  // Measures what a snapshot costs its worker, to say when the next may be asked for.
  struct TimedFetch : SnapshotFetch {
    using SnapshotFetch::SnapshotFetch;
    void AdvanceAndTime(const Donors& donors, absl::Time now);
    // Once it is whole.
    absl::Duration Interval(absl::Time now) const;

    absl::Time asked_at;
    absl::Time started_at;  // When the snapshot began to arrive.
  };

  // Whether the job has had that round, and the keeper cannot get its results for now. A newcomer
  // must then ask the members.
  bool IsStuckAt(uint64_t round) const;
  void Load();
  void Adopt(std::unique_ptr<KeptState> state);
  // Loads the job, or makes way for another, as the lead shard's update calls for.
  void TakeUpdate(const wire::FollowUpdate& update, const wire::JobSpec* spec);
  // For the spec of the workers that are there now.
  void TakeSpec(const wire::JobSpec& spec);
  void MakeWayForLiveJob(const wire::JobSpec& spec);
  void Follow(const wire::FollowUpdate& update, absl::Time now);
  // Returns false if it has had to go back.
  bool FollowResults(const wire::FollowUpdate& update);
  void GoBack();
  // Returns whether it has the large part of the program's state that the next step needs.
  bool FetchBulk(const wire::FollowUpdate& update, absl::Time now);
  void AskForStep(const wire::FollowUpdate& update, absl::Time now);
  // Lists the untrained tensors, with those first that it wants most.
  void ListTensors(wire::SnapshotRequest& request) const;
  void TakeStep(absl::Time now);
  // Applies the results up to the position of `next_`. Returns false if it cannot, or not yet.
  bool BringWeightsTo(const Position& target, const wire::FollowUpdate& update);
  // Makes `next_` the state, if its results are here.
  void Commit(const wire::FollowUpdate& update, absl::Time now);
  void Write();
  // Nothing if the asker must turn to the workers.
  std::optional<ByteSource> SnapshotFor(const Donor::Want& want);
  void Serve(absl::Time now);
  // Whether a pull should wait for the next snapshot, which it then asks for. A large model's does
  // not, since the job moves on anyway while that is fetched.
  bool AwaitsFresher(absl::Time now);
  void Warn(const std::string& text);

  Disk& disk_;
  const Log log_;
  Subscription subscription_;
  // Apart, so that steps are stored while a large optimizer's state is on its way.
  TimedFetch step_fetch_;
  TimedFetch bulk_fetch_;
  bool loaded_ = false;
  absl::Status read_error_;
  uint64_t seen_spec_ = 0;  // The hash of the last one that TakeSpec has had.
  std::string last_warning_;

  std::unique_ptr<KeptState> state_;
  ResultLog log_of_gradients_;  // It has only the position.
  std::optional<Donor> donor_;
  // What it tells the lead shard. If that is not `current`, it is the disk's, and `state_` is being
  // fetched anew.
  wire::KeeperStatus claim_;
  wire::KeeperStatus stored_;

  std::optional<Snapshot> next_;
  std::optional<Snapshot> next_bulk_;
  bool has_bulk_ = false;
  uint64_t end_of_bulk_ = 0;  // The `final_weights` in the last bulk's header.
  // By tensor: how many snapshots in a row have had no room for it.
  std::map<uint32_t, uint32_t> left_out_;
  bool rewound_ = false;  // Since the last commit.
  absl::Time step_due_ = absl::InfinitePast();
  absl::Time step_allowed_ = absl::InfinitePast();  // If somebody waits for it.
  absl::Time committed_at_ = absl::InfinitePast();
  std::optional<absl::Time> pull_came_at_;
  absl::Time bulk_due_ = absl::InfinitePast();

  KeptState::Changes changes_;
  bool writing_ = false;
  bool is_tidy_ = false;
  absl::Status write_error_;
  absl::Time retry_at_;
};

}  // namespace thresher
