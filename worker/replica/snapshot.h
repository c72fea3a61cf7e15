// What a member's program, or a keeper, has given at one moment.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "worker/config.h"
#include "worker/elastic/byte_source.h"

namespace thresher {

Payload PayloadOf(std::string bytes);
absl::string_view AsText(const Payload& payload);

struct Snapshot {
  // Lists in `header` the tensors that `request` asks for and that differ, and marks those that are
  // to be given. `fingerprints` has the giver's own, and `has` says which it can give.
  static void ChooseTensors(const Config& config, const wire::SnapshotRequest& request,
                            std::span<const uint64_t> fingerprints,
                            absl::FunctionRef<bool(uint32_t)> has, wire::SnapshotHeader& header);
  // Nothing if the bytes are damaged, or are not for that many untrained tensors.
  static std::optional<Snapshot> Open(const Payload& bytes, uint32_t num_untrained);

  // The bytes that Open takes. `read_weights` stands in for `weights`, if the header has their
  // size.
  ByteSource Lay(ByteSource::Reader read_weights = nullptr) const;

  wire::SnapshotHeader header;
  Payload weights;
  std::map<uint32_t, Payload> tensors;  // Those that are given, by their numbers.
  Payload program;
};

}  // namespace thresher
