#include "worker/replica/program_state.h"

#include "common/status.h"

namespace thresher {

absl::StatusOr<wire::SnapshotRequest> ProgramState::Request() const {
  wire::SnapshotRequest request;
  request.set_program(true);
  if (handover_.describe) {
    THRESHER_ASSIGN_OR_RETURN(*request.mutable_note(), handover_.describe());
  }
  THRESHER_ASSIGN_OR_RETURN(const std::vector<uint64_t> fingerprints, Fingerprints());
  for (uint32_t number = 0; const uint64_t fingerprint : fingerprints) {
    wire::TensorPrint& own = *request.add_tensors();
    own.set_number(number++);
    own.set_fingerprint(fingerprint);
  }
  return request;
}

absl::StatusOr<uint64_t> ProgramState::HashOfStart() const {
  THRESHER_ASSIGN_OR_RETURN(const wire::SnapshotRequest request, Request());
  uint64_t hash = HashText(request.note());
  for (const wire::TensorPrint& each : request.tensors()) hash = Mix(hash ^ each.fingerprint());
  return hash;
}

absl::StatusOr<uint64_t> ProgramState::HashOfStep() const {
  if (!handover_.save) return 0;
  THRESHER_ASSIGN_OR_RETURN(const std::string state, handover_.save(Handover::Part::kStep, ""));
  return HashText(state);
}

absl::StatusOr<Snapshot> ProgramState::Save(const Donor::Want& want) const {
  Snapshot snapshot;
  if (!want.request.tensors().empty()) {
    THRESHER_ASSIGN_OR_RETURN(const std::vector<uint64_t> fingerprints, Fingerprints());
    Snapshot::ChooseTensors(
        config_, want.request, fingerprints, [](uint32_t) { return true; }, snapshot.header);
  }
  for (const wire::TensorPrint& each : snapshot.header.tensors()) {
    if (!each.given()) continue;
    THRESHER_ASSIGN_OR_RETURN(std::string bytes, model_.read(each.number()));
    snapshot.tensors[each.number()] = PayloadOf(std::move(bytes));
  }
  if (want.request.program() && handover_.save) {
    THRESHER_ASSIGN_OR_RETURN(std::string bytes,
                              handover_.save(PartOf(want.item), want.request.note()));
    snapshot.program = PayloadOf(std::move(bytes));
  }
  return snapshot;
}

absl::Status ProgramState::Load(wire::Fetch::Item item, const Snapshot& snapshot) const {
  for (const auto& [number, bytes] : snapshot.tensors) {
    THRESHER_RETURN_IF_ERROR(model_.write(number, AsText(bytes)));
  }
  return handover_.load ? handover_.load(PartOf(item), AsText(snapshot.program)) : absl::OkStatus();
}

Handover::Part ProgramState::PartOf(wire::Fetch::Item item) const {
  if (config_.spec.replication().sends_gradients()) return Handover::Part::kWhole;
  return item == wire::Fetch::ITEM_BULK ? Handover::Part::kBulk : Handover::Part::kStep;
}

absl::StatusOr<std::vector<uint64_t>> ProgramState::Fingerprints() const {
  if (model_.untrained.empty()) return std::vector<uint64_t>();
  THRESHER_ASSIGN_OR_RETURN(std::vector<uint64_t> fingerprints, model_.fingerprints());
  if (fingerprints.size() == model_.untrained.size()) return fingerprints;
  return Invalid("model.fingerprints gave %d, for %d untrained tensors", fingerprints.size(),
                 model_.untrained.size());
}

}  // namespace thresher
