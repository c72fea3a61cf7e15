// A copy of the job's shared weights, put together in host memory while the job goes on.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "worker/elastic/download.h"
#include "worker/replica/host_weights.h"

namespace thresher {

// Each part comes as it is in whatever round its donor has reached, and the records since then
// bring it up to date. A worker's own arrays are replaced only once the copy is whole, so it loses
// nothing if the donors die. Does no I/O and reads no clock.
class Staging {
 public:
  // `config` outlives this.
  explicit Staging(const Config& config);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  // As SharedWeights::arrays.
  std::span<const VectorArray> arrays() const { return weights_.arrays(); }
  // For arrays that the caller has filled as of `position`. Parts are then fetched only if no donor
  // has the records since.
  void StartFrom(const Position& position);

  // Takes no part from before `least_step`.
  void Advance(Fetcher& fetcher, uint64_t least_step);
  bool whole() const { return missing_.empty() && asked_.empty(); }
  uint64_t size_bytes() const { return weights_.size_bytes(); }
  uint64_t done_bytes() const;
  // No part is from a later step.
  uint64_t latest_step() const { return latest_step_; }
  // Whether a part is from after that position. Skipped rounds move that, and not its step.
  bool IsPast(const Position& target) const {
    return latest_step_ > target.step || start_.round > target.round;
  }
  bool HasRecordsUpTo(const Position& target) const;

  // Applies the records, once. Returns false unless that gives the position and the fingerprint.
  bool BringTo(const Position& target, uint64_t fingerprint);

 private:
  void Restart();
  void TakePart(const Request& request);
  bool Apply(const Record& record);
  uint64_t BytesFor(uint64_t count) const { return size_bytes() / num_values_ * count; }

  const Config& config_;
  HostWeights weights_;
  const uint64_t num_values_ = weights_.num_values();
  std::vector<uint64_t> rounds_;  // For each part, the first whose results it lacks.
  std::deque<uint64_t> missing_;
  std::list<std::shared_ptr<const Request>> asked_;
  uint64_t latest_step_ = 0;
  Position start_;                  // Of the first part.
  std::optional<RecordFeed> feed_;  // From there on.
  std::vector<Record> records_;
};

}  // namespace thresher
