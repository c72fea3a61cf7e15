// A copy of the job's shared weights, put together in host memory while the job goes on.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/elastic/record_feed.h"
#include "worker/elastic/result_log.h"
#include "worker/replica/host_weights.h"

namespace thresher {

// Each part comes as it is in whatever round its donor has reached, and the records since then
// bring it up to date. A newcomer's own arrays are replaced only once the copy is whole, so it
// loses nothing if the donors die. A follower goes on applying records to it. Does no I/O and reads
// no clock.
class Staging {
 public:
  // `config` outlives this. It keeps that much of the records that it has applied.
  explicit Staging(const Config& config, uint64_t kept_bytes = 0);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  HostWeights& weights() { return weights_; }
  const HostWeights& weights() const { return weights_; }
  // For arrays that the caller has filled as of `position`.
  void StartFrom(const Position& position);
  // Fetches all parts anew, from that round or a later one.
  void Restart(uint64_t least_round = 0);

  // Parts come from the keeper if there is one, and otherwise from no step before `least_step`.
  void Advance(Fetcher& fetcher, const RecordFeed::Sources& sources, uint64_t least_step = 0);
  // Nobody has the next record, so only Restart helps.
  bool stranded() const { return feed_ && feed_->failed(); }
  bool whole() const { return missing_.empty() && asked_.empty(); }
  // Whether all of the arrays are at the log's applied position.
  bool level() const { return whole() && latest_.round <= log_.applied().round; }
  // Its history is 0 until the first part has come.
  const ResultLog& log() const { return log_; }
  uint64_t size_bytes() const { return weights_.size_bytes(); }
  uint64_t done_bytes() const;
  // Of the records that it has yet to apply.
  uint64_t pending_bytes() const { return pending_bytes_; }
  // No part is from a later step.
  uint64_t latest_step() const { return latest_.step; }
  // Whether a part is from after that position.
  bool IsPast(const Position& target) const { return latest_.round > target.round; }
  bool HasRecordsUpTo(const Position& target) const {
    return feed_ && log_.head().round >= target.round;
  }

  // Once it is whole: applies the records before that round. Returns false, and needs a Restart, if
  // they do not fit its parts.
  bool ApplyUpTo(uint64_t round, absl::FunctionRef<void(const Results&)> on_each);
  // Likewise, and returns whether that has given the position and the fingerprint.
  bool BringTo(const Position& target, uint64_t fingerprint);

 private:
  void TakePart(const Request& request);
  // Bounds the records that pile up during a long transfer.
  void ApplyEarly();
  void Apply(const Results& results);
  uint64_t BytesFor(uint64_t count) const { return size_bytes() / num_values_ * count; }

  const Config& config_;
  const uint64_t kept_bytes_;
  HostWeights weights_;
  const uint64_t num_values_ = weights_.num_values();
  // For each part, the first round whose results it lacks, or kAbsent.
  std::vector<uint64_t> rounds_;
  std::map<uint64_t, uint64_t> histories_;  // By round, of the parts that the log has yet to reach.
  std::deque<uint64_t> missing_;
  std::list<std::shared_ptr<const Request>> asked_;
  uint64_t least_round_ = 0;  // For the parts that are still to be asked for.
  Position latest_;
  std::optional<RecordFeed> feed_;  // From the first part's position on.
  ResultLog log_;
  uint64_t pending_bytes_ = 0;
};

}  // namespace thresher
