// A worker's latest records: those that it has committed, and then those that it has yet to.
#pragma once

#include <cstdint>
#include <deque>

#include "common/invariant.h"
#include "common/wire/recorder.h"

namespace thresher {

class ResultLog {
 public:
  const Position& committed() const { return committed_; }
  // That of the arrays. At a replica's own pace, they lag until the end of its step.
  const Position& applied() const { return applied_; }
  void NoteApplied() { applied_ = committed_; }
  const Position& head() const { return records_.empty() ? committed_ : records_.back().after; }

  // Null unless it has the record of that round.
  const Record* Find(uint64_t round) const {
    if (records_.empty()) return nullptr;
    const uint64_t place = round - records_.front().before.round;
    return place < records_.size() ? &records_[place] : nullptr;
  }
  const Record* next() const { return Find(committed_.round); }

  void Append(Record record) {
    THRESHER_ASSERT(record.before == head());
    size_bytes_ += kOverheadBytes + record.bytes.size();
    records_.push_back(std::move(record));
  }

  // Commits the next. Then drops the oldest while there are more than `kept_bytes`, but never the
  // last two: another member may still need those.
  void Commit(uint64_t kept_bytes) {
    committed_ = next()->after;
    while (size_bytes_ > kept_bytes && committed_.round - records_.front().before.round > 2) {
      size_bytes_ -= kOverheadBytes + records_.front().bytes.size();
      records_.pop_front();
    }
  }

  // For a fixed job, whose workers keep no records. Its id is that of its one roster.
  void Pass(uint64_t roster, bool skipped, uint64_t optimizer_steps) {
    committed_ = committed_.After(roster, /*job_id=*/roster, skipped, optimizer_steps);
  }

  void Reset(const Position& position) {
    records_.clear();
    size_bytes_ = 0;
    applied_ = committed_ = position;
  }

 private:
  static constexpr uint64_t kOverheadBytes = 200;

  Position committed_;
  Position applied_;
  std::deque<Record> records_;
  uint64_t size_bytes_ = 0;
};

}  // namespace thresher
