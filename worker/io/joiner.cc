#include "worker/io/joiner.h"

#include "worker/elastic/sections.h"

namespace thresher {
namespace {

// A copy is also garbled if the job's members change their minds about who is furthest.
constexpr int kMostGarbled = 5;

absl::string_view AsText(const Payload& payload) {
  return {reinterpret_cast<const char*>(payload.bytes().data()), payload.size()};
}

absl::StatusOr<std::string> NoteOf(const Handover& handover) {
  return handover.describe ? handover.describe() : std::string();
}

}  // namespace

Joiner::Joiner(Driver& driver, SharedWeights& weights, Handover handover, Log log)
    : driver_(driver),
      weights_(weights),
      handover_(std::move(handover)),
      log_(std::move(log)),
      config_(driver.worker().config()),
      site_(config_, handover_) {}

Joiner::Jump Joiner::Enter() {
  driver_.With([&](Worker& worker) {
    const std::vector<float*> arrays = weights_.arrays();
    worker.attendance()->donor().Lend(worker.carried().backend(), {arrays.begin(), arrays.end()});
    return true;
  });
  THRESHER_RETURN_IF_ERROR(Offer([](uint64_t hash) { return Position{.history = hash}; }));
  THRESHER_ASSIGN_OR_RETURN(const uint64_t own, HashOfResumed());
  THRESHER_ASSIGN_OR_RETURN(const std::optional<LoopMark> jump, TakeSeat({}));
  THRESHER_ASSIGN_OR_RETURN(const uint64_t taken, jump ? HashOfResumed() : own);
  if (taken != own) taken_ = taken;
  return jump;
}

Joiner::Jump Joiner::AwaitResults(const LoopMark& mark) {
  bool started = false;
  const auto has_results = [&](Worker& worker) {
    if (!std::exchange(started, true)) worker.Start(MonotonicNow()).IgnoreError();
    return !worker.waiting();
  };
  while (true) {
    THRESHER_ASSIGN_OR_RETURN(const Wait wait, Await(mark, has_results));
    if (wait == Wait::kDone) return std::nullopt;
    Jump jump = TakeSeat(mark);
    if (!jump.ok() || *jump) return jump;
  }
}

absl::Status Joiner::ServeIfAlone(const LoopMark& mark) {
  if (site_.size() > 1 || !driver_.snapshot_wanted()) return absl::OkStatus();
  return Serve(driver_.With([](Worker& w) { return w.attendance()->donor().NextWanted(); }), mark);
}

bool Joiner::Supersedes(uint64_t step) const {
  return arrival_ && arrival_->step.header.step() >= std::max<uint64_t>(1, step);
}

absl::Status Joiner::NoteSuperseded() {
  superseded_ = true;
  return site_.size() == 1 ? Restore() : absl::OkStatus();
}

void Joiner::NoteLoaded(Worker& worker, const ReplicaState& state) {
  arrival_.reset();
  superseded_ = false;
  // With gradients the weights are in the model's own checkpoint, which may be loaded later.
  loaded_.emplace(state.exchange.step, state.step);
  worker.Reposition(
      Position::Loaded(state.exchange.step, weights_.fingerprint() ^ Mix(state.step)));
  worker.attendance()->Amend().set_fetching(sends_gradients());
  worker.attendance()->AskForSeat(Attendance::Terms::kNear);
}

absl::Status Joiner::Settle() {
  if (const auto loaded = std::exchange(loaded_, std::nullopt)) {
    THRESHER_RETURN_IF_ERROR(site_.Sum(CheckAllIsLoaded(loaded->second)).status());
    if (!sends_gradients()) return absl::OkStatus();
    const auto [exchanges, steps] = *loaded;
    return Offer([&, at = exchanges, step = steps](uint64_t hash) {
      return Position::Loaded(at, hash ^ Mix(step));
    });
  }
  const absl::StatusOr<uint64_t> fingerprint = Fingerprint();
  THRESHER_ASSIGN_OR_RETURN(
      const auto changed,
      site_.Sum(fingerprint.status(),
                std::exchange(superseded_, false) || fingerprint.value_or(0) != fingerprint_));
  if (changed[0] == 0) return absl::OkStatus();
  if (Supersedes(0)) return Restore();
  return Offer([](uint64_t hash) { return Position::Loaded(0, hash); });
}

Joiner::Jump Joiner::TakeSeat(LoopMark mark) {
  const auto set_joining = [&](bool joining) {
    return driver_.With([&](Worker& worker) {
      worker.SetJoining(joining, MonotonicNow());
      return true;
    });
  };
  const auto is_seated = [](Worker& worker) { return worker.attendance()->roster() != nullptr; };
  set_joining(true);
  bool jumped = false;
  for (Wait wait = Wait::kAdrift; wait != Wait::kDone;) {
    THRESHER_ASSIGN_OR_RETURN(const bool behind, IsBehind());
    if (behind) {
      THRESHER_ASSIGN_OR_RETURN(const std::optional<LoopMark> jump, TryToCatchUp());
      if (!jump) continue;
      mark = *jump;
      jumped = true;
    } else {
      driver_.With([](Worker& worker) {
        worker.attendance()->AskForSeat(Attendance::Terms::kNear);
        return true;
      });
    }
    THRESHER_ASSIGN_OR_RETURN(wait, Await(mark, is_seated));
  }
  set_joining(false);
  return jumped ? std::optional(mark) : std::nullopt;
}

absl::StatusOr<bool> Joiner::IsBehind() {
  bool standing_by = false;
  while (true) {
    bool informed = false;
    bool behind = false;
    const absl::Status status = driver_.RunUntil([&](Worker& worker) {
      Attendance& attendance = *worker.attendance();
      if (!std::exchange(standing_by, true)) attendance.StandBy();
      informed = attendance.notice() != nullptr;
      behind = informed && !attendance.IsNearHead();
      return informed;
    });
    THRESHER_ASSIGN_OR_RETURN(const auto sums, site_.Sum(status, !informed, behind));
    if (sums[0] == 0) return sums[1] > 0;
  }
}

Joiner::Jump Joiner::TryToCatchUp() {
  THRESHER_ASSIGN_OR_RETURN(const std::string note, NoteOf(handover_));
  CatchUp catch_up(driver_, weights_, site_, log_,
                   Payload(std::vector<uint8_t>(note.begin(), note.end())));
  THRESHER_ASSIGN_OR_RETURN(auto arrival, catch_up.Run(/*with_bulk=*/handover_.load != nullptr));
  if (catch_up.garbled() && ++num_garbled_ == kMostGarbled) {
    return Blame(absl::DataLossError("the state that this worker gets from the others does not fit "
                                     "together; give every worker the same release"),
                 {Cause::kMismatch});
  }
  if (!arrival) return std::nullopt;
  num_garbled_ = 0;
  arrival_ = std::move(arrival);
  THRESHER_RETURN_IF_ERROR(site_.Sum(Restore()).status());
  const wire::SnapshotHeader& header = arrival_->step.header;
  driver_.With([&](Worker& worker) {
    wire::Bid& bid = worker.attendance()->Amend();
    bid.set_fetching(false);
    bid.set_founded(bid.founded() || header.step() > 0);
    return true;
  });
  return LoopMark{header.step(), header.due()};
}

absl::StatusOr<Joiner::Wait> Joiner::Await(const LoopMark& mark,
                                           absl::FunctionRef<bool(Worker&)> done) {
  while (true) {
    bool is_done = false;
    bool adrift = false;
    uint64_t wanted = 0;
    int workers = 0;
    uint32_t member = 0;
    const absl::Status status = driver_.RunUntil([&](Worker& worker) {
      Attendance& attendance = *worker.attendance();
      is_done = done(worker);
      // With results in hand it may go on, unless the other slices need it to stop.
      adrift = attendance.adrift() && (!is_done || site_.size() > 1) && !attendance.bid().over();
      wanted = attendance.donor().NextWanted();
      workers = attendance.workers();
      member = attendance.member();
      return is_done || adrift || (wanted != 0 && site_.size() == 1);
    });
    THRESHER_ASSIGN_OR_RETURN(
        const auto sums,
        site_.Sum(status, !is_done, adrift, site_.First(wanted),
                  site_.First(static_cast<uint64_t>(workers)), site_.First(member)));
    const auto [num_busy, num_adrift, key, first_workers, first_member] = sums;
    if (num_adrift > 0 && num_busy > 0) return Wait::kAdrift;
    if (key != 0 && num_adrift == 0) THRESHER_RETURN_IF_ERROR(Serve(key, mark));
    if (num_busy > 0) continue;
    workers_ = static_cast<int>(first_workers);
    member_ = static_cast<int>(first_member);
    return Wait::kDone;
  }
}

absl::Status Joiner::Serve(uint64_t key, const LoopMark& mark) {
  const std::optional<Donor::Want> want = driver_.With([&](Worker& worker) {
    const Donor::Want* found = worker.attendance()->donor().FindWant(key);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  });
  THRESHER_ASSIGN_OR_RETURN(const auto lacking, site_.Sum(absl::OkStatus(), !want));
  if (lacking[0] > 0) return absl::OkStatus();
  std::optional<Payload> offered;
  if (!mark.stale) {
    absl::StatusOr<Payload> snapshot = MakeSnapshot(*want, mark);
    if (absl::IsCancelled(snapshot.status())) return snapshot.status();
    if (snapshot.ok()) {
      offered = *std::move(snapshot);
    } else {
      log_.Warn(absl::StrFormat("job %s: cannot give a newcomer this worker's state: %s",
                                Quote(config_.job), snapshot.status().message()));
    }
  }
  driver_.With([&](Worker& worker) {
    worker.attendance()->donor().Offer(key, std::move(offered));
    return true;
  });
  return absl::OkStatus();
}

absl::StatusOr<Payload> Joiner::MakeSnapshot(const Donor::Want& want, const LoopMark& mark) {
  using enum Handover::Part;
  const Handover::Part part = want.item == wire::Errand::ITEM_BULK ? kBulk : kStep;
  std::string program;
  if (handover_.save) {
    THRESHER_ASSIGN_OR_RETURN(program,
                              handover_.save(sends_gradients() ? kWhole : part, AsText(want.note)));
  }
  return driver_.With([&](Worker& worker) -> absl::StatusOr<Payload> {
    wire::SnapshotHeader header;
    *header.mutable_position() = ToWire(worker.attendance()->journal().committed());
    header.set_step(mark.step);
    header.set_due(mark.due);
    header.set_fingerprint(weights_.fingerprint());
    header.set_weights_bytes(sends_gradients() ? weights_.size_bytes() : 0);
    SectionWriter writer(header, Padded(header.weights_bytes()) + program.size());
    if (sends_gradients()) {
      THRESHER_RETURN_IF_ERROR(
          weights_.Read(0, std::as_writable_bytes(writer.Extend(header.weights_bytes()))));
    }
    writer.EndSection();
    writer.Append({reinterpret_cast<const uint8_t*>(program.data()), program.size()});
    return std::move(writer).Finish();
  });
}

absl::Status Joiner::Restore() {
  using enum Handover::Part;
  THRESHER_RETURN_IF_ERROR(driver_.With([&](Worker&) {
    return sends_gradients() ? weights_.Write(0, std::as_bytes(arrival_->step.weights.bytes()))
                             : weights_.Revert();
  }));
  THRESHER_ASSIGN_OR_RETURN(fingerprint_, Fingerprint());
  if (!handover_.load) return absl::OkStatus();
  if (arrival_->bulk)
    THRESHER_RETURN_IF_ERROR(handover_.load(kBulk, AsText(arrival_->bulk->program)));
  return handover_.load(sends_gradients() ? kWhole : kStep, AsText(arrival_->step.program));
}

absl::StatusOr<uint64_t> Joiner::HashOfResumed() {
  if (sends_gradients()) return Fingerprint();
  if (!handover_.save) return 0;
  THRESHER_ASSIGN_OR_RETURN(const std::string state, handover_.save(Handover::Part::kStep, ""));
  return HashText(state);
}

absl::Status Joiner::CheckAllIsLoaded(uint64_t step) {
  if (!taken_ || step == 0) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(const uint64_t now, HashOfResumed());
  if (now != taken_) return absl::OkStatus();
  return Precondition(
      "the replica's state of step %d has been loaded, but %s still what this worker got from the "
      "others when it joined; load all of a checkpoint after the replica is made",
      step, sends_gradients() ? "the weights are" : "the schedule and other state are");
}

absl::Status Joiner::Reconcile(wire::Standing& all) const {
  THRESHER_ASSIGN_OR_RETURN(const uint64_t steps, site_.Max(all.steps()));
  THRESHER_ASSIGN_OR_RETURN(const uint64_t merge, site_.Max(all.merge()));
  THRESHER_ASSIGN_OR_RETURN(const auto sums,
                            site_.Sum(absl::OkStatus(), !all.finished(), all.trains_on()));
  all.set_steps(steps);
  all.set_merge(static_cast<uint32_t>(merge));
  all.set_finished(sums[0] == 0);
  all.set_trains_on(sums[1] > 0);
  return absl::OkStatus();
}

void Joiner::Announce(bool waits, bool all_wait) {
  driver_.With([&](Worker& worker) {
    worker.attendance()->Amend().set_finishing(waits);
    worker.attendance()->Amend().set_over(all_wait);
    return true;
  });
}

absl::Status Joiner::AdoptSynced() {
  Announce(/*waits=*/false, /*all_wait=*/false);
  return driver_.With([&](Worker& worker) {
    THRESHER_RETURN_IF_ERROR(weights_.Adopt());
    Attendance& attendance = *worker.attendance();
    const Position before = attendance.journal().committed();
    worker.Reposition(before.After(/*roster=*/0, /*skipped=*/false));
    attendance.AskForSeat(Attendance::Terms::kNear);
    return absl::OkStatus();
  });
}

absl::StatusOr<bool> Joiner::Holds(bool here) const {
  THRESHER_ASSIGN_OR_RETURN(const auto sums, site_.Sum(absl::OkStatus(), !here));
  return sums[0] == 0;
}

absl::StatusOr<uint64_t> Joiner::Fingerprint() {
  return driver_.With([&](Worker&) { return weights_.FingerprintOfWeights(); });
}

absl::Status Joiner::Offer(absl::FunctionRef<Position(uint64_t)> place) {
  const absl::StatusOr<std::string> note = NoteOf(handover_);
  const absl::StatusOr<uint64_t> fingerprint = note.ok() ? Fingerprint() : note.status();
  fingerprint_ = fingerprint.value_or(0);
  THRESHER_ASSIGN_OR_RETURN(const auto hash,
                            site_.Sum(fingerprint.status(), Mix(Mix(fingerprint_ + config_.slice) ^
                                                                HashText(note.value_or("")))));
  arrival_.reset();
  return driver_.With([&](Worker& worker) {
    THRESHER_RETURN_IF_ERROR(weights_.Adopt());
    Attendance& attendance = *worker.attendance();
    const bool member = attendance.bid().founded();
    worker.Reposition(place(hash[0]));
    attendance.Amend().set_fetching(false);
    if (member) attendance.AskForSeat(Attendance::Terms::kNear);
    return absl::OkStatus();
  });
}

}  // namespace thresher
