// What all replicas do together outside their steps: compare, copy or average.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/worker.h"

namespace thresher {

// Bytes that are moved a part at a time, from the left. Each function takes the part's offset.
struct ByteStream {
  // Reads and writes those bytes, which outlive the stream.
  static ByteStream InPlace(std::span<std::byte> bytes);

  uint64_t size_bytes = 0;
  std::function<absl::Status(uint64_t, std::span<std::byte>)> read;
  std::function<absl::Status(uint64_t, std::span<const std::byte>)> write;
};

// One such operation, which takes as many rounds as its bytes need. Every rank makes the same ones.
// Does no I/O and reads no clock.
class Collective {
 public:
  static Collective Compare(const wire::ReplicaStatus& own);
  // Reads at `source`, and writes at all the others.
  static Collective Copy(uint32_t source, ByteStream bytes);
  // Writes the mean of what the ranks read. One that abstains reads nothing. `samples` and
  // `skipped` weigh this rank, as in the message.
  static Collective Mean(DType dtype, bool abstains, ByteStream bytes, float samples = 0,
                         float skipped = 0);

  // Takes the results of a round that is complete, and starts the next. Returns whether all is
  // done. In an elastic job it fails with Aborted, and does not end the worker, if the roster
  // changes.
  absl::StatusOr<bool> Advance(Worker& worker, absl::Time now);

  uint64_t done_bytes() const { return done_bytes_; }
  // After Compare: how all the ranks stand.
  const wire::ReplicaStatus& joint_status() const { return joint_status_; }

 private:
  Collective(wire::Collective::Purpose purpose, ByteStream bytes) : bytes_(std::move(bytes)) {
    header_.set_purpose(purpose);
  }

  bool is(wire::Collective::Purpose purpose) const { return header_.purpose() == purpose; }
  absl::Status StartRound(Worker& worker, absl::Time now);
  absl::Status TakeResults(Worker& worker, absl::Time now);

  wire::Collective header_;
  ByteStream bytes_;
  bool gives_ = false;
  std::vector<Range> parts_;  // For each shard, while a round is under way.
  uint64_t done_bytes_ = 0;
  uint64_t round_bytes_ = kCollectiveBytes;   // What a shard takes in a round. All ranks agree.
  uint64_t wished_bytes_ = kCollectiveBytes;  // What this rank's last round suggests.
  absl::Time round_began_;
  wire::ReplicaStatus joint_status_;
};

}  // namespace thresher
