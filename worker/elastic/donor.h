// Answers other workers' fetches.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/job/limits.h"
#include "kernels/backend.h"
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
  // `result_log` outlives this.
  explicit Donor(const ResultLog& result_log) : result_log_(result_log) {}

  // Arrays of the back end that hold the log's applied position. They outlive every call.
  void Lend(Backend& backend, std::vector<VectorArray> arrays);

  // Nothing if the question has no answer. Fails only if the back end does.
  absl::StatusOr<std::optional<Message>> Answer(const Message& question, absl::Time now);
  // Forgets the snapshots that nobody has asked for of late.
  void Expire(absl::Time now);
  // Whether somebody may be following this worker's records.
  bool InDemand(absl::Time now) const;

  struct Want {
    wire::Fetch::Item item = {};
    uint64_t least_step = 0;
    Payload note;
  };
  // The key of a snapshot that can be made now, or 0.
  uint64_t NextWanted() const;
  // Null unless that one can be.
  const Want* FindWant(uint64_t key) const;
  // With no bytes, the asker is sent to another donor.
  void Offer(uint64_t key, std::optional<Payload> bytes);

 private:
  struct Snapshot {
    std::optional<Want> want;  // Until Offer.
    std::optional<Payload> bytes;
    absl::Time asked_at;
  };

  wire::Fetch::Verdict GiveRecords(Message& answer) const;
  absl::StatusOr<wire::Fetch::Verdict> GiveArrays(Message& answer) const;
  wire::Fetch::Verdict GiveSnapshot(const Payload& note, Message& answer, absl::Time now);

  const ResultLog& result_log_;
  Backend* backend_ = nullptr;
  std::vector<VectorArray> arrays_;
  std::map<uint64_t, Snapshot> snapshots_;
  absl::Time asked_at_ = absl::InfinitePast();
};

}  // namespace thresher
