// The part of ReplicaMachine that makes snapshots for newcomers and followers.
#include "common/status.h"
#include "worker/replica/machine.h"
#include "worker/replica/model_tensors.h"

namespace thresher {

void ReplicaMachine::LendArrays() {
  Backend& backend = worker_.carried().backend();
  worker_.donor().Lend(weights_->arrays(), backend.num_grains() * backend.grain(),
                       std::bind_front(&Backend::Download, &backend));
}

bool ReplicaMachine::Serve() {
  Donor& donor = worker_.donor();
  const uint64_t key = donor.NextWanted();
  if (key == 0) return false;
  if (mark_.stale) {
    donor.Offer(key, std::nullopt);
    return true;
  }
  want_ = *donor.FindWant(key);  // A copy, since the worker goes on during Save.
  serving_ = key;
  has_saved_ = false;
  return true;
}

void ReplicaMachine::Save() {
  has_saved_ = true;
  saved_ = program_.Save(want_);
}

absl::Status ReplicaMachine::OfferSnapshot() {
  const uint64_t key = std::exchange(serving_, 0);
  absl::StatusOr<Snapshot> snapshot = std::exchange(saved_, Snapshot());
  absl::Status status = snapshot.ok() ? CompleteSnapshot(*snapshot) : snapshot.status();
  if (absl::IsCancelled(status)) return status;
  // A keeper asks again and again.
  if (!status.ok() && std::exchange(last_refusal_, status) != status) {
    log_.Warn(absl::StrFormat("job %s: cannot give a newcomer this worker's state: %s",
                              Quote(config_.job), status.message()));
  }
  worker_.donor().Offer(key, status.ok() ? std::optional(snapshot->Lay()) : std::nullopt);
  return absl::OkStatus();
}

absl::Status ReplicaMachine::CompleteSnapshot(Snapshot& snapshot) {
  wire::SnapshotHeader& header = snapshot.header;
  *header.mutable_position() = ToWire(worker_.result_log().applied());
  header.set_step(mark_.step);
  header.set_due(mark_.due);
  if (want_.request.program() && want_.item == wire::Fetch::ITEM_STEP) {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, weights_->FingerprintOfShared());
    header.set_fingerprint(fingerprint);
  }
  header.set_density(static_cast<float>(worker_.carried().progress().density));
  header.set_rows_dealt(worker_.rows().dealt());
  if (state_ == State::kEnding) header.set_final_weights(rosters_->status().final_weights());
  if (!want_.request.weights()) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(snapshot.weights, CopyWeights());
  return absl::OkStatus();
}

absl::StatusOr<Payload> ReplicaMachine::CopyWeights() {
  std::vector<uint8_t> bytes(weights_->size_bytes());
  if (sends_gradients()) {
    THRESHER_RETURN_IF_ERROR(weights_->Read(0, std::as_writable_bytes(std::span(bytes))));
    return Payload(std::move(bytes));
  }
  uint8_t* next = bytes.data();
  for (size_t tensor = 0; tensor < config_.layout.tensors().size(); ++tensor) {
    const Range range = config_.layout.RangeOf(tensor);
    if (range.empty()) continue;
    std::vector<float> values(range.size());
    THRESHER_RETURN_IF_ERROR(worker_.carried().backend().Download(
        weights_->sharing().shared + range.begin, std::as_writable_bytes(std::span(values))));
    ToOwnType(Trained(config_, tensor), values, next);
    next += Trained(config_, tensor).size_bytes();
  }
  return Payload(std::move(bytes));
}

}  // namespace thresher
