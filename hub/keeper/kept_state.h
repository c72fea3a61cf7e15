// All that a keeper has of a job, as of one step.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "worker/replica/model_tensors.h"
#include "worker/replica/snapshot.h"
#include "worker/replica/staging.h"

namespace thresher {

struct KeptState {
  // What has come since the state was last written.
  struct Changes {
    bool all = true;
    std::vector<Record> records = {};
    std::set<uint32_t> tensors = {};
    bool bulk = false;
  };

  explicit KeptState(Config own);
  KeptState(const KeptState&) = delete;
  KeptState& operator=(const KeptState&) = delete;

  // The same state for a job with the same model and other options. The momentum is lost if those
  // keep it in another form.
  std::unique_ptr<KeptState> ForOptions(Config other) const;

  Position position() const { return FromWire(header.position()); }
  bool Has(uint32_t tensor) const { return tensors.contains(tensor); }

  const Config config;
  std::optional<Staging> staging;  // With updates. Its applied position is the header's.
  Payload weights;                 // With gradients.
  // It lists every untrained tensor, with the fingerprint of the bytes in `tensors`. One that is
  // not here yet has the job's fingerprint, and is not `given`.
  wire::SnapshotHeader header;
  std::map<uint32_t, Payload> tensors;
  Payload program;
  Payload bulk;
};

}  // namespace thresher
