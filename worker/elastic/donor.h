// Answers the fetches of other workers and of followers.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/job/limits.h"
#include "kernels/vector_array.h"
#include "worker/elastic/byte_source.h"
#include "worker/elastic/result_log.h"

namespace thresher {

// A part of the arrays, of which there are at most two, has this many values of each.
inline constexpr uint64_t kPartValues = kFetchBytes / (2 * sizeof(float));

inline Range ValuesOfPart(uint64_t part, uint64_t num_values) {
  return {part * kPartValues, std::min(num_values, (part + 1) * kPartValues)};
}

// Records and arrays are given as they are at that moment. A snapshot is made by the program, and
// waits here until it has been fetched. Does no I/O and reads no clock.
class Donor {
 public:
  // Copies from an address in one of the arrays, wherever those are.
  using Reader = std::function<absl::Status(const void*, std::span<std::byte>)>;

  // `result_log` outlives this. A worker's snapshots are copies, and can be several times the size
  // of the model, so it keeps few at a time.
  explicit Donor(const ResultLog& result_log, int most_snapshots = 2)
      : result_log_(result_log), most_snapshots_(most_snapshots) {}

  // Arrays that hold the log's applied position, unless its history is 0. They outlive every call.
  void Lend(std::vector<VectorArray> arrays, uint64_t num_values, Reader read);

  // Nothing if the question has no answer. Fails only if the back end does.
  absl::StatusOr<std::optional<Message>> Answer(const Message& question, absl::Time now);
  // Forgets the snapshots that nobody has asked for of late.
  void Expire(absl::Time now);
  // Whether somebody may be following this worker's records.
  bool InDemand(absl::Time now) const;
  // Whether anybody has asked for anything of late.
  bool IsAsked(absl::Time now) const;

  struct Want {
    wire::Fetch::Item item = {};
    uint64_t least_step = 0;
    wire::SnapshotRequest request;
  };
  // The key of a snapshot that can be made now, or 0.
  uint64_t NextWanted() const;
  // Null unless that one can be.
  const Want* FindWant(uint64_t key) const;
  // With no bytes, the asker is sent to another donor.
  void Offer(uint64_t key, std::optional<ByteSource> bytes);

 private:
  struct Snapshot {
    std::optional<Want> want;  // Until Offer.
    std::optional<ByteSource> bytes;
    absl::Time asked_at;
    bool is_for_newcomer = false;
  };

  wire::Fetch::Verdict GiveFromLog(Message& answer) const;
  absl::StatusOr<wire::Fetch::Verdict> GiveArrays(Message& answer) const;
  wire::Fetch::Verdict GiveSnapshot(const Payload& note, Message& answer, absl::Time now);

  const ResultLog& result_log_;
  const int most_snapshots_;
  std::vector<VectorArray> arrays_;
  uint64_t num_values_ = 0;
  Reader read_;
  std::map<uint64_t, Snapshot> snapshots_;
  absl::Time asked_at_ = absl::InfinitePast();
  absl::Time demanded_at_ = absl::InfinitePast();
};

}  // namespace thresher
