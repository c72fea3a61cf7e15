// A shard's part of a job's latest results, for its followers.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "common/wire/recorder.h"
#include "server/budget.h"

namespace thresher {

// Followers fetch from it at their own speed, so a slow one never fills a queue. One that falls
// too far behind finds its results gone. Does no I/O and reads no clock.
class ResultFeed {
 public:
  explicit ResultFeed(Budget budget) : budget_(std::move(budget)) {}

  // Takes a round that has just been completed, in a job with that many values. Of its positions,
  // only the round, the history and the optimizer's steps are known.
  void Add(Record part, uint64_t num_values);
  // Says that a worker has reached that history. Until one has, the last round may yet be done
  // again by another roster, so the lead shard does not give it out.
  void Confirm(uint64_t history);
  // Drops what no follower needs, if all of them are at that round or later.
  void DropBefore(uint64_t round);
  void Clear();

  // After the last round that is confirmed.
  std::optional<Position> head() const;
  wire::Fetch::Verdict Give(bool leads, Message& answer) const;

 private:
  void DropFirst();

  const Budget budget_;
  std::deque<Record> parts_;  // Each follows the one before.
  uint64_t size_bytes_ = 0;
  bool confirmed_ = true;  // Of the last. All others are.
};

}  // namespace thresher
