// What a member's program has given at one moment, for a worker that is catching up.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "common/status.h"
#include "worker/replica/shared_weights.h"
#include "worker/round/sections.h"

namespace thresher {

struct Snapshot {
  // Takes `header.weights_bytes()` from `weights`.
  static absl::StatusOr<Payload> Make(const wire::SnapshotHeader& header, SharedWeights& weights,
                                      absl::string_view program) {
    SectionWriter writer(header, Padded(header.weights_bytes()) + program.size());
    THRESHER_RETURN_IF_ERROR(
        weights.Read(0, std::as_writable_bytes(writer.Extend(header.weights_bytes()))));
    writer.EndSection();
    writer.Append({reinterpret_cast<const uint8_t*>(program.data()), program.size()});
    return std::move(writer).Finish();
  }

  // Nothing if the bytes are damaged.
  static std::optional<Snapshot> Open(const Payload& bytes) {
    Snapshot snapshot;
    SectionReader reader(bytes);
    if (!reader.ReadHeader(snapshot.header)) return std::nullopt;
    const std::optional<Payload> weights = reader.Next(snapshot.header.weights_bytes());
    if (!weights) return std::nullopt;
    snapshot.weights = *weights;
    snapshot.program = PartOf(bytes, reader.offset(), bytes.size() - reader.offset());
    return snapshot;
  }

  wire::SnapshotHeader header;
  Payload weights;  // Only if the job sends gradients.
  Payload program;
};

}  // namespace thresher
