// The part of ReplicaLoop that makes the workers' own weights equal: at the start, and in a sync.
#include <algorithm>

#include "common/faults.h"
#include "common/status.h"
#include "worker/io/asides.h"
#include "worker/io/replica_loop.h"

namespace thresher {
namespace {

constexpr int kSparseRounds = 4;  // Of MergeRule::kSparse.
constexpr absl::Duration kProgressInterval = absl::Seconds(5);

// Logs how far a transfer has got, at its start, every few seconds, and at its end.
class ProgressLog {
 public:
  ProgressLog(const Log& log, std::string what, uint64_t size_bytes)
      : log_(log), what_(std::move(what)), size_bytes_(size_bytes) {}

  void Report(uint64_t done_bytes) {
    if (done_bytes < size_bytes_ && MonotonicNow() < next_) return;
    next_ = MonotonicNow() + kProgressInterval;
    log_.Info(absl::StrFormat("%s: %.1f of %.1f MB", what_, 1e-6 * static_cast<double>(done_bytes),
                              1e-6 * static_cast<double>(size_bytes_)));
  }

 private:
  const Log& log_;
  const std::string what_;
  const uint64_t size_bytes_;
  absl::Time next_ = absl::InfinitePast();
};

}  // namespace

absl::Status ReplicaLoop::Restart() {
  THRESHER_RETURN_IF_ERROR(CheckTraining());
  if (!at_rest_ || (step_ > 0 && !joiner_)) {
    return Precondition("a replica can restart only before its first step");
  }
  if (joiner_) return Check(joiner_->Settle());
  THRESHER_RETURN_IF_ERROR(Check(MergeWeights(MergeRule::kFirst)));
  return Check(WithWeights([](SharedWeights& weights) { return weights.Adopt(); }));
}

absl::Status ReplicaLoop::Sync(const SyncOptions& sync) {
  for (bool done = false; !done;) {
    THRESHER_RETURN_IF_ERROR(BeginSync(sync));
    THRESHER_ASSIGN_OR_RETURN(done, EndSync());
  }
  return absl::OkStatus();
}

absl::Status ReplicaLoop::BeginSync(const SyncOptions& sync) {
  THRESHER_RETURN_IF_ERROR(CheckTraining());
  if (joiner_ && joiner_->unsettled()) THRESHER_RETURN_IF_ERROR(Check(joiner_->Settle()));
  BeginTraining();
  if (!syncing_) syncing_ = Syncing{.options = sync, .step = step_};
  weights_->Hold(true);
  THRESHER_RETURN_IF_ERROR(Check(WaitForAll()));
  weights_->Hold(false);
  syncing_->begun = true;
  interrupted_ = syncing_->missed;
  if (interrupted_) return absl::OkStatus();

  const auto merge = static_cast<MergeRule>(all_.merge());
  const bool updates = !options().sends_gradients();
  if (updates && (stale_ || merge == MergeRule::kSparse)) {
    THRESHER_RETURN_IF_ERROR(Check(WithWeights([](SharedWeights& own) { return own.Revert(); })));
  }
  return Check(RunAsides([&] {
    THRESHER_RETURN_IF_ERROR(MergeWeights(merge));
    if (updates || !met_.stale()) return absl::OkStatus();
    return Blame(absl::DataLossError("the worker that took the most steps has died before it "
                                     "could give this one its weights"),
                 {Cause::kRankLost});
  }));
}

absl::StatusOr<bool> ReplicaLoop::EndSync() {
  THRESHER_RETURN_IF_ERROR(failure_);
  if (!syncing_ || !std::exchange(syncing_->begun, false)) {
    return Precondition("no sync has been begun");
  }
  const bool last = syncing_->options.last && !all_.trains_on();
  const bool merged = !interrupted_;
  if (joiner_ && !syncing_->missed) {
    // Nobody leaves the roster before all have their last part. If this is interrupted, one that
    // lacks a part can still fetch the weights from those who train on, but not after the end.
    THRESHER_RETURN_IF_ERROR(Check(RunAsides([&] { return Meet(driver_, {}).status(); })));
    const absl::StatusOr<bool> whole = joiner_->Holds(last ? !interrupted_ : merged);
    THRESHER_RETURN_IF_ERROR(Check(whole.status()));
    if (!*whole) return false;
  }
  if (!syncing_->missed) {
    const auto adopt = [](SharedWeights& weights) { return weights.Adopt(); };
    THRESHER_RETURN_IF_ERROR(Check(joiner_ && !last ? joiner_->AdoptSynced() : WithWeights(adopt)));
    jumped_ = false;
  }
  if (last || all_.asks_to_stop()) step_ = std::max(step_, all_.steps());
  unchecked_steps_ = 0;
  synced_at_ = step_;
  // One that has finished stays for the later syncs of those who have not.
  if (syncing_->options.last && !last) return false;
  syncing_.reset();
  at_rest_ = finished_ = last;
  return true;
}

absl::Status ReplicaLoop::Broadcast(std::span<std::byte> bytes) {
  THRESHER_RETURN_IF_ERROR(CheckAtRest());
  return RunAsides([&] { return CopyFrom(driver_, met_.first(), InPlace(bytes)); });
}

absl::Status ReplicaLoop::Average(std::span<float> values) {
  THRESHER_RETURN_IF_ERROR(CheckAtRest());
  if (!std::ranges::all_of(values, IsFinite)) return Invalid("the values hold Inf or NaN");
  return RunAsides([&] {
    return AverageStream(driver_, DType::kFloat32, /*abstains=*/false,
                         InPlace(std::as_writable_bytes(values)));
  });
}

absl::Status ReplicaLoop::WaitForAll() {
  const SyncOptions& sync = syncing_->options;
  const bool updates = !options().sends_gradients();
  if (joiner_) joiner_->Announce(/*waits=*/true, /*all_wait=*/false);
  while (due_ != 0 && !syncing_->missed) {
    THRESHER_RETURN_IF_ERROR(ResumeExchange());
    THRESHER_RETURN_IF_ERROR(AwaitExchangeOfSync());
  }
  bool finite = true;
  if (updates) {
    THRESHER_ASSIGN_OR_RETURN(finite, Absorb());
  }
  // The steps since the last exchange go out once. From then on this worker sends zeros, which do
  // not thin the mean of those who are still training.
  bool has_new_steps = updates && step_ % options().every() != 0 && step_ != synced_at_;
  for (int sparse_rounds = 0; !syncing_->missed;) {
    stale_ = !finite || jumped_ || HasFallenBehind();
    const bool flushes = std::exchange(has_new_steps, false) && !jumped_;
    wire::Standing own;
    own.set_finished(!flushes || sync.merge != MergeRule::kSparse);
    own.set_merge(static_cast<uint32_t>(sync.merge));
    own.set_trains_on(!sync.last);
    own.set_asks_to_stop(sync.asks_to_stop);
    const bool sends = flushes || (updates && sparse_rounds > 0 && !stale_);
    THRESHER_RETURN_IF_ERROR(StartExchange(std::move(own), /*idle=*/!sends));
    THRESHER_RETURN_IF_ERROR(AwaitExchangeOfSync());
    if (joiner_) THRESHER_RETURN_IF_ERROR(joiner_->Reconcile(all_));
    if (!all_.finished()) {
      ++syncing_->rounds_waited;
    } else if (!updates || all_.merge() != static_cast<uint32_t>(MergeRule::kSparse) ||
               sparse_rounds++ == kSparseRounds) {
      break;
    }
  }
  stale_ = !finite || jumped_ || HasFallenBehind();
  if (joiner_) joiner_->Announce(!syncing_->missed, !syncing_->missed);
  return absl::OkStatus();
}

absl::Status ReplicaLoop::AwaitExchangeOfSync() {
  // A newcomer that began from this step would not know of a sync that is not the last.
  const bool last = syncing_->options.last;
  const bool passed = options().sends_gradients() && syncing_->rounds_waited > 0;
  mark_ = {step_, due_, /*stale=*/!last || passed || step_ < all_.steps()};
  const bool had_jumped = std::exchange(jumped_, false);
  THRESHER_RETURN_IF_ERROR(AwaitExchange());
  syncing_->missed = !last && jumped_ && step_ >= syncing_->step;
  jumped_ |= had_jumped;
  return absl::OkStatus();
}

// Old weights pull the mean back by the progress that they lack, and leaving them out drops their
// unsent change. The two losses are level at about the time that an average value waits to be sent.
bool ReplicaLoop::HasFallenBehind() const {
  if (options().sends_gradients()) return syncing_->rounds_waited > 0;
  const uint64_t lag =
      std::min(syncing_->rounds_waited * options().every(), std::max(all_.steps(), step_) - step_);
  const double waiting_steps = options().every() / config().spec.density();
  return static_cast<double>(lag) > waiting_steps || 10 * lag > step_ - synced_at_ + lag;
}

absl::Status ReplicaLoop::MergeWeights(MergeRule merge) {
  wire::Standing own;
  own.set_stale(stale_);
  THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, WithWeights([](SharedWeights& weights) {
                              return weights.FingerprintOfWeights();
                            }));
  own.set_fingerprint(fingerprint);
  THRESHER_ASSIGN_OR_RETURN(met_, Meet(driver_, own));
  if (met_.num_strays() == 0) return absl::OkStatus();

  const auto [rank, world_size] = driver_.With([](Worker& worker) {
    return std::pair(worker.place().rank, worker.place().shape.world_size());
  });
  const bool copies = merge == MergeRule::kFirst || world_size - met_.num_stale() < 2;
  const std::string what =
      copies
          ? absl::StrFormat("the weights differ, so rank %d is %s rank %d's", rank,
                            rank == met_.first() ? "sending" : "getting", met_.first())
          : absl::StrFormat("averaging the weights of %d workers", world_size - met_.num_stale());
  ProgressLog progress(log_, absl::StrCat("job ", Quote(config().job), ": ", what),
                       weights_->size_bytes());
  const auto stream_of = [&](Range bytes) {
    const auto read = [&, bytes](uint64_t offset, std::span<std::byte> out) {
      progress.Report(std::min(bytes.begin + offset, bytes.end - 1));
      return WithWeights([&](SharedWeights& all) { return all.Read(bytes.begin + offset, out); });
    };
    const auto write = [&, bytes](uint64_t offset, std::span<const std::byte> part) {
      progress.Report(std::min(bytes.begin + offset, bytes.end - 1));
      return WithWeights([&](SharedWeights& all) { return all.Write(bytes.begin + offset, part); });
    };
    return ByteStream{bytes.size(), read, write};
  };
  progress.Report(0);
  if (copies) {
    THRESHER_RETURN_IF_ERROR(
        CopyFrom(driver_, met_.first(), stream_of({0, weights_->size_bytes()})));
  } else {
    for (const auto& [dtype, bytes] : weights_->RunsOfOneType()) {
      THRESHER_RETURN_IF_ERROR(AverageStream(driver_, dtype, stale_, stream_of(bytes)));
    }
  }
  progress.Report(weights_->size_bytes());
  return absl::OkStatus();
}

absl::Status ReplicaLoop::CheckAtRest() const {
  if (!failure_.ok() || finished_ || (syncing_ && syncing_->begun)) return failure_;
  if (joiner_) return Precondition("in an elastic job this is for within a sync, or after the end");
  if (at_rest_) return absl::OkStatus();
  return Precondition("this is for before the first step, within a sync, or after the end");
}

absl::Status ReplicaLoop::RunAsides(absl::FunctionRef<absl::Status()> asides) {
  if (interrupted_ && !finished_) return absl::OkStatus();
  absl::Status status = asides();
  // After the end there is no sync to repeat, so the caller gets the error.
  interrupted_ = joiner_ && !finished_ && absl::IsAborted(status) &&
                 driver_.With([](Worker& worker) { return !worker.ended(); });
  return interrupted_ ? absl::OkStatus() : status;
}

}  // namespace thresher
