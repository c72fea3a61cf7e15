// A worker that has said Hello.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/wire/message.h"
#include "server/budget.h"
#include "server/shard_events.h"

namespace thresher {

struct Applicant {
  // Checks all that can be checked without the other ranks.
  static absl::StatusOr<Applicant> FromHello(PeerId peer, const Message& hello,
                                             const Budget& budget, absl::Time now);

  // Fails unless `shard` is `known_as`: the job's `servers` then lists this shard twice.
  absl::Status CheckShard(uint32_t known_as) const;

  PeerId peer;
  uint32_t rank = 0;
  uint32_t shard = 0;
  uint64_t incarnation = 0;
  uint64_t roster_id = 0;
  uint64_t round = 0;
  uint32_t resending = 0;
  uint64_t rows_dealt = 0;
  std::string host = {};
  std::shared_ptr<const wire::JobSpec> spec;
  absl::Time arrived;
  absl::Time heard_at;
  // The time since it arrived, and since it was last heard, counted only while the shard ran.
  absl::Duration waited = {};
  absl::Duration silence = {};
};

}  // namespace thresher
