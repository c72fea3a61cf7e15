// The part of ReplicaMachine that makes the workers' weights equal: at the start, and in a sync.
#include <algorithm>
#include <cstring>

#include "common/faults.h"
#include "common/status.h"
#include "worker/replica/machine.h"

namespace thresher {
namespace {

// That range of the weights' bytes.
ByteStream StreamOf(SharedWeights& weights, Range bytes) {
  const auto read = [&weights, bytes](uint64_t offset, std::span<std::byte> out) {
    return weights.Read(bytes.begin + offset, out);
  };
  const auto write = [&weights, bytes](uint64_t offset, std::span<const std::byte> part) {
    return weights.Write(bytes.begin + offset, part);
  };
  return {bytes.size(), read, write};
}

// One of the back end's arrays.
ByteStream StreamOf(Backend& backend, const VectorArray& array) {
  auto* const bytes = static_cast<std::byte*>(array.data);
  const auto read = [&backend, bytes](uint64_t offset, std::span<std::byte> out) {
    return backend.Download(bytes + offset, out);
  };
  const auto write = [&backend, bytes](uint64_t offset, std::span<const std::byte> part) {
    return backend.Upload(part, bytes + offset);
  };
  return {backend.num_grains() * backend.grain() * SizeOf(array.type), read, write};
}

}  // namespace

void ReplicaMachine::Broadcast(std::span<std::byte> bytes) {
  BeginCollective(Collective::Copy(compared_.first(), ByteStream::InPlace(bytes)));
}

void ReplicaMachine::Average(std::span<float> values) {
  if (!Admits(std::ranges::all_of(values, IsFinite) ? absl::OkStatus()
                                                    : Invalid("the values hold Inf or NaN")))
    return;
  BeginCollective(Collective::Mean(DType::kFloat32, /*abstains=*/false,
                                   ByteStream::InPlace(std::as_writable_bytes(values))));
}

void ReplicaMachine::BeginCollective(Collective collective) {
  absl::Status obstacle = failure_;
  if (rosters_ != nullptr && resting_ < State::kMerged) {
    obstacle.Update(Precondition("in an elastic job this is for within a sync, or after the end"));
  } else if (resting_ == State::kTraining) {
    obstacle.Update(
        Precondition("this is for before the first step, within a sync, or after the end"));
  }
  // The sync will be repeated, or has brought the program's state already.
  if (!Admits(obstacle) || (sync_ && (sync_->interrupted || sync_->missed))) return;
  collectives_.push_back(std::move(collective));
  call_ = &ReplicaMachine::RunCollectiveOfProgram;
}

absl::Status ReplicaMachine::RunCollectiveOfProgram() {
  return collectives_.empty() ? EndCall() : Enter(State::kMerging);
}

absl::Status ReplicaMachine::Compare() {
  wire::ReplicaStatus own;
  own.set_steps(step_);
  own.set_stale(change_ == Change::kNone && stale_);
  if (change_ == Change::kLoaded) {
    own.set_exchanges(worker_.carried().progress().step + 1);
    own.set_usual_change(watch_.changes().usual);
  } else {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, weights_->FingerprintOfWeights());
    own.set_fingerprint(fingerprint);
  }
  collectives_.push_back(Collective::Compare(own));
  return Enter(State::kComparing);
}

absl::StatusOr<bool> ReplicaMachine::AdvanceCollectives() {
  if (collectives_.empty()) {
    THRESHER_RETURN_IF_ERROR(Merged());
    return true;
  }
  Collective& collective = collectives_.front();
  const absl::StatusOr<bool> done = collective.Advance(worker_, now_);
  if (absl::IsAborted(done.status()) && rosters_ != nullptr && !worker_.ended()) {
    collectives_.clear();
    progress_.reset();
    // After the end there is no sync to repeat, so the caller gets the error.
    if (sync_ && sync_->stage != Sync::Stage::kClosed) sync_->interrupted = true;
    THRESHER_RETURN_IF_ERROR(sync_ ? Rest() : EndCall(done.status()));
    return true;
  }
  THRESHER_RETURN_IF_ERROR(done.status());
  if (progress_) progress_->Report(merged_bytes_ + collective.done_bytes(), merging_bytes_, now_);
  if (!*done) return false;
  merged_bytes_ += collective.done_bytes();
  if (state_ == State::kComparing) compared_ = collective.joint_status();
  collectives_.pop_front();
  if (state_ == State::kComparing) {
    THRESHER_RETURN_IF_ERROR(compared_.exchanges() > 0 ? CopyFurthestState() : MergeWeights());
  }
  return true;
}

absl::Status ReplicaMachine::MergeWeights() {
  THRESHER_RETURN_IF_ERROR(Enter(State::kMerging));
  if (sends_gradients() && compared_.stale()) {
    return Blame(absl::DataLossError("the worker that took the most steps has died before it "
                                     "could give this one its weights"),
                 {Cause::kRankLost});
  }
  if (compared_.num_strays() == 0) return absl::OkStatus();
  const uint32_t rank = worker_.place().rank;
  const uint32_t fresh = worker_.place().shape.world_size() - compared_.num_stale();
  std::string what = absl::StrFormat("averaging the weights of %d workers", fresh);
  if (change_ != Change::kNone || joint_.merge() == static_cast<uint32_t>(MergeRule::kFirst) ||
      fresh < 2) {
    what = absl::StrFormat("the weights differ, so rank %d is %s rank %d's", rank,
                           rank == compared_.first() ? "sending" : "getting", compared_.first());
    collectives_.push_back(
        Collective::Copy(compared_.first(), StreamOf(*weights_, {0, weights_->size_bytes()})));
  } else {
    for (const auto& [dtype, bytes] : weights_->RunsOfOneType()) {
      collectives_.push_back(
          Collective::Mean(dtype, stale_, StreamOf(*weights_, bytes), samples_, ShareSkipped()));
    }
  }
  LogProgress(what, weights_->size_bytes());
  return absl::OkStatus();
}

absl::Status ReplicaMachine::CopyFurthestState() {
  THRESHER_RETURN_IF_ERROR(Enter(State::kMerging));
  if (compared_.num_stale() == 0) return absl::OkStatus();
  if (sends_gradients()) {
    return Blame(
        Precondition(
            "%d of the workers have not loaded the checkpoint of step %d that rank "
            "%d has, and this one is at step %d; with gradients, all must load the same step",
            compared_.num_stale(), compared_.steps(), compared_.first(), step_),
        {Cause::kMismatch});
  }
  Backend& backend = worker_.carried().backend();
  uint64_t size_bytes = 0;
  for (const VectorArray& array : weights_->arrays()) {
    const ByteStream stream = StreamOf(backend, array);
    size_bytes += stream.size_bytes;
    collectives_.push_back(Collective::Copy(compared_.first(), stream));
  }
  LogProgress(absl::StrFormat("the workers have loaded different steps, so all go on from step %d "
                              "with rank %d's shared weights",
                              compared_.steps(), compared_.first()),
              size_bytes);
  return absl::OkStatus();
}

void ReplicaMachine::LogProgress(const std::string& what, uint64_t size_bytes) {
  progress_.emplace(log_, absl::StrCat("job ", Quote(config_.job), ": ", what));
  merged_bytes_ = 0;
  merging_bytes_ = size_bytes;
}

absl::Status ReplicaMachine::Merged() {
  if (progress_) progress_->Report(merging_bytes_, merging_bytes_, now_, /*last=*/true);
  progress_.reset();
  THRESHER_RETURN_IF_ERROR(Rest());
  if (call_ == &ReplicaMachine::RunCollectiveOfProgram) return absl::OkStatus();
  const Change change = std::exchange(change_, Change::kNone);
  if (change == Change::kNone) return absl::OkStatus();
  if (compared_.exchanges() == 0) {
    THRESHER_RETURN_IF_ERROR(weights_->Adopt());
  } else if (compared_.num_stale() > 0) {
    THRESHER_RETURN_IF_ERROR(GoOnFromFurthest(change));
  }
  worker_.NoteNewWeights(compared_.steps());
  return absl::OkStatus();
}

absl::Status ReplicaMachine::GoOnFromFurthest(Change change) {
  // Partitions from different steps do not fit together, so every rank starts from a new plan.
  CarriedState& carried = worker_.carried();
  const bool behind =
      change != Change::kLoaded || carried.progress().step + 1 < compared_.exchanges();
  ClientState fresh = WithoutOwner(carried.SaveProgress());
  fresh.step = compared_.exchanges() - 1;
  fresh.method.clear();
  carried.LoadProgress(fresh);
  if (!behind) return absl::OkStatus();
  if (!pacer_) step_ = compared_.steps();  // Otherwise it skips there, and its schedule with it.
  watch_.changes() = {.usual = compared_.usual_change()};
  due_ = 0;
  outcome_ = Replica::Outcome::kMoved;
  return weights_->Revert();
}

}  // namespace thresher
