// The rows of the job's data that the lead shard has dealt to this worker.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/range.h"
#include "worker/session/session.h"

namespace thresher {

// Rows in hand are lost if the worker dies, so it holds only as many as keep it from waiting: the
// amount doubles each time that it runs out. Does no I/O and reads no clock.
class RowLease {
 public:
  // `session` outlives this.
  RowLease(Session& session, uint32_t lead_shard) : session_(session), lead_shard_(lead_shard) {}

  // Up to `count` rows, or none if it must wait for them. `most_ahead` bounds those in hand.
  Range Draw(uint64_t count, uint64_t most_ahead);
  bool empty() const { return held_.empty(); }
  absl::Status Take(const wire::Rows& answer);
  // Sends the request that is due.
  void Tick(absl::Time now);
  absl::Status TimedOut(absl::Duration timeout) const;

  // As in Rows.
  uint64_t dealt() const { return session_.rows_dealt(); }
  void NoteDealt(uint64_t dealt) { session_.NoteRowsDealt(dealt); }
  // For a checkpoint's count. Drops the rows in hand that the checkpoint has had.
  void Resume(uint64_t dealt);

 private:
  void Ask(uint64_t count);

  Session& session_;
  const uint32_t lead_shard_;
  std::deque<Range> held_;
  uint64_t lease_ = 0;  // How many it asks for at a time.
  bool ran_out_ = false;
  uint64_t least_ = 0;  // No row before this is used.
  wire::Rows request_;
  std::optional<absl::Time> ask_at_;  // While the request is open.
};

}  // namespace thresher
