// The records that follow a position, for as long as there are any.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/elastic/download.h"
#include "worker/round/record.h"

namespace thresher {

class RecordFeed {
 public:
  // Each is asked if the one before lacks the next record.
  struct Sources {
    bool shards = false;  // They have results only for followers.
    uint64_t keeper = 0;
    bool workers = true;
    uint64_t job = 0;    // Its id, which the shards' results lack.
    bool wanted = true;  // If not, it only finishes what it has asked for.
  };

  explicit RecordFeed(const Position& from) : cursor_(from) {}

  // Returns those that have come since the last call.
  std::vector<Record> Advance(Fetcher& fetcher, const JobShape& shape, const Sources& sources);

  const Position& cursor() const { return cursor_; }
  // No source has kept the next one, or has ever been at the cursor.
  bool failed() const { return source_ == Source::kNone; }

 private:
  enum class Source : uint8_t { kShards, kKeeper, kWorkers, kNone };

  void Ask(Fetcher& fetcher, const JobShape& shape, const Sources& sources);
  std::vector<Record> TakeDownloads(const JobShape& shape, uint64_t job);
  // Returns the length of the record that `bytes` begin with, or 0 if that is not the next.
  uint64_t Take(const Payload& bytes, const JobShape& shape, std::vector<Record>& records);
  void TryNextSource() { source_ = static_cast<Source>(static_cast<int>(source_) + 1); }

  Position cursor_;
  Source source_ = Source::kShards;
  std::vector<Download> downloads_;  // One, or one from each shard.
};

}  // namespace thresher
