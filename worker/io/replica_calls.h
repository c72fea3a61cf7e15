// Makes a replica's calls, alone or with the other ranks of its site.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "thresher/replica.h"
#include "worker/io/fork_guard.h"
#include "worker/io/site.h"
#include "worker/replica/holding.h"
#include "worker/replica/machine.h"

namespace thresher {

// What every rank knows of the replica, as of its last call.
struct ReplicaView {
  Replica::Outcome outcome = Replica::Outcome::kNothing;
  uint64_t step = 0;
  uint64_t skipped_steps = 0;
  absl::Duration rest;
  int workers = 0;
  int member = 0;
  std::optional<StepStats> stats;
  Traffic traffic;
  bool syncing = false;
  bool finished = false;
  bool job_has_finished = false;
  bool left_out = false;
  bool stop_requested = false;
  Sharing sharing;
  bool detached = false;
  Pace pace = Pace::kLockstep;
  double density = 0;
  int grain = 1;
  WireType wire = WireType::kFloat32;
};

// Does the work that the machine hands back. Of a site's ranks, only the first has one.
class MachineDriver : public ForkGuard {
 public:
  MachineDriver(std::unique_ptr<Worker> worker, std::unique_ptr<ReplicaMachine> machine)
      : ForkGuard(std::move(worker), "replica"), machine_(std::move(machine)) {}
  // An exchange in the background reads the machine's weights.
  ~MachineDriver() { Close(); }

  ReplicaMachine& machine() { return *machine_; }
  // Runs the call that the machine has begun. See Driver::Run.
  absl::Status Run(absl::FunctionRef<void()> at_end);
  // For what needs no other worker.
  template <typename Call>
  auto With(Call call) {
    return WithWorker([&](Worker&) { return call(); }, Stopwatch::kCopy);
  }
  ReplicaView View();

 private:
  const std::unique_ptr<ReplicaMachine> machine_;
};

class Replica::Impl {
 public:
  // What a rank brings to a call. An error refuses the call on all.
  struct Entry {
    absl::string_view name;
    absl::StatusOr<Packet> notes = Packet();
  };

  explicit Impl(ReplicaOptions options) : options_(std::move(options)) {}
  ~Impl() { Close(); }
  absl::Status Start(const std::vector<Weights>& weights);

  const ReplicaOptions& options() const { return options_; }
  const ReplicaView& view() const { return view_; }
  Site* site() { return site_.get(); }
  // These three are only for the first rank, within a call.
  MachineDriver& driver() { return *driver_; }
  ReplicaMachine& machine() { return driver_->machine(); }
  std::span<Packet> notes() { return notes_; }
  // For a site: where its whole tensors are.
  std::vector<Buffer> WholeBuffers(SiteAddress::Region region) { return whole_->Buffers(region); }

  // The first rank runs call(), and all then have its status, its `results` and its view.
  template <typename Call, typename... Results>
  absl::Status Together(Entry entry, Call call, Results&... results) {
    THRESHER_RETURN_IF_ERROR(CheckProcess());
    absl::Status status;
    if (site_ && !site_->is_first()) {
      THRESHER_ASSIGN_OR_RETURN(Packet reply, site_->Follow(entry.name, entry.notes));
      std::string progress;
      THRESHER_RETURN_IF_ERROR(reply.Take(status, view_, progress));
      if (!progress.empty()) progress_ = std::move(progress);
      return status.ok() ? reply.Take(results...) : status;
    }
    status = Meet(std::move(entry));
    if (status.ok()) status = call();
    if (driver_) view_ = driver_->View();
    if (site_)
      site_->Return(Packet::Of(status, view_,
                               std::exchange(has_progressed_, false) ? progress_ : "", results...));
    return status;
  }

  // Likewise, for a call that begin(machine) begins.
  template <typename Begin, typename... Results>
  absl::Status Run(Entry entry, Begin begin, Results&... results) {
    const auto run = [&] {
      begin(machine());
      return RunMachine();
    };
    return Together(std::move(entry), run, results...);
  }

  // Returns call(holding, sharing), for this rank's own values. It needs no other rank.
  template <typename Call>
  std::invoke_result_t<Call, Holding&, const Sharing&> Locally(Call call) {
    THRESHER_RETURN_IF_ERROR(CheckProcess());
    const auto run = [&] {
      if (!site_) return call(*holding_, view_.sharing);
      return site_->WithPart([&](Holding& holding, SitePart& part) {
        return call(holding, part.Localize(view_.sharing));
      });
    };
    return driver_ ? driver_->With(run) : run();
  }
  // Runs the call that the first rank's machine has begun.
  absl::Status RunMachine();
  // As ReplicaMachine::SaveState. It needs no other rank.
  absl::StatusOr<ReplicaState> SaveProgress();
  // Within the machine's LoadState.
  absl::Status LoadValues(const ReplicaState& state);

  void SetSamples(float samples);
  // Returns false if there are too many names.
  bool AddLogged(const std::string& name, double value);
  void NoteFailure(const std::string& reason);
  void Close();
  absl::Status CheckProcess() const;

 private:
  absl::Status Meet(Entry entry);
  absl::Status MakeDriver(const std::vector<Weights>& weights);

  const ReplicaOptions options_;
  const OwningProcess owner_;
  std::unique_ptr<Site> site_;
  std::unique_ptr<MachineDriver> driver_;
  SiteBackend* whole_ = nullptr;    // The worker's, in a site.
  std::optional<Holding> holding_;  // Unless the site has it.
  std::vector<Packet> notes_;       // Each rank's, for the present call.
  ReplicaView view_;
  // In a site: a ReplicaHeader as of the last call that the worker had a part in. So every rank can
  // save its state after another has failed.
  std::string progress_;
  bool has_progressed_ = false;  // Since the others were last sent that.
};

}  // namespace thresher
