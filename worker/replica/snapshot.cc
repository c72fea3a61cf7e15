#include "worker/replica/snapshot.h"

#include <algorithm>
#include <set>

#include "common/job/limits.h"
#include "worker/replica/model_tensors.h"

namespace thresher {

Payload PayloadOf(std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return {owner, {reinterpret_cast<const uint8_t*>(owner->data()), owner->size()}};
}

absl::string_view AsText(const Payload& payload) {
  return {reinterpret_cast<const char*>(payload.bytes().data()), payload.size()};
}

void Snapshot::ChooseTensors(const Config& config, const wire::SnapshotRequest& request,
                             std::span<const uint64_t> fingerprints,
                             absl::FunctionRef<bool(uint32_t)> has, wire::SnapshotHeader& header) {
  std::set<uint32_t> listed;
  uint64_t given_bytes = 0;
  for (const wire::TensorPrint& theirs : request.tensors()) {
    const uint32_t number = theirs.number();
    if (number >= std::min<size_t>(fingerprints.size(), NumUntrained(config))) continue;
    const bool has_one = theirs.fingerprint_if_any_case() == wire::TensorPrint::kFingerprint;
    if (has_one && theirs.fingerprint() == fingerprints[number]) continue;
    if (!listed.insert(number).second) continue;
    wire::TensorPrint& own = *header.add_tensors();
    own.set_number(number);
    own.set_fingerprint(fingerprints[number]);
    own.set_given(has(number) && (!request.limited() || given_bytes < kSnapshotTensorBytes));
    if (own.given()) given_bytes += Untrained(config, number).size_bytes();
  }
}

std::optional<Snapshot> Snapshot::Open(const Payload& bytes, uint32_t num_untrained) {
  Snapshot snapshot;
  SectionReader reader(bytes);
  if (!reader.ReadHeader(snapshot.header)) return std::nullopt;
  const std::optional<Payload> weights = reader.Next(snapshot.header.weights_bytes());
  if (!weights) return std::nullopt;
  snapshot.weights = *weights;
  for (const wire::TensorPrint& each : snapshot.header.tensors()) {
    if (each.number() >= num_untrained) return std::nullopt;
    if (!each.given()) continue;
    const std::optional<Payload> tensor = reader.Next(each.size_bytes());
    if (!tensor) return std::nullopt;
    snapshot.tensors[each.number()] = *tensor;
  }
  snapshot.program = PartOf(bytes, reader.offset(), bytes.size() - reader.offset());
  return snapshot;
}

ByteSource Snapshot::Lay(ByteSource::Reader read_weights) const {
  wire::SnapshotHeader sized = header;
  if (!read_weights) {
    sized.set_weights_bytes(weights.size());
    read_weights = ByteSource::ReaderOf(weights);
  }
  for (wire::TensorPrint& each : *sized.mutable_tensors()) {
    if (each.given()) each.set_size_bytes(tensors.at(each.number()).size());
  }
  ByteSource source;
  source.Append(SectionWriter(sized, 0).Finish());
  source.Append(sized.weights_bytes(), std::move(read_weights));
  for (const wire::TensorPrint& each : sized.tensors()) {
    if (each.given()) source.Append(tensors.at(each.number()));
  }
  source.Append(program);
  return source;
}

}  // namespace thresher
