// Deals the rows of a job's data to its workers, so that no two get the same.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "common/job/limits.h"
#include "common/wire/message.h"

namespace thresher {

// It only counts. Workers turn the numbers into rows, and tell a restarted shard the count.
class Dealer {
 public:
  uint64_t dealt() const { return dealt_; }
  void NoteDealt(uint64_t dealt) { dealt_ = std::max(dealt_, dealt); }

  // Returns the answer.
  Message Deal(uint64_t worker, const wire::Rows& request) {
    NoteDealt(request.dealt());
    wire::Rows& last = last_dealt_[worker];
    if (request.serial() > last.serial()) {
      last.set_serial(request.serial());
      last.set_count(std::min(request.count(), kMaxRowsAtOnce));
      last.set_dealt(dealt_);
      dealt_ += last.count();
    }
    Message answer;
    *answer.header.mutable_rows() = last;
    return answer;
  }

  void Forget(uint64_t worker) { last_dealt_.erase(worker); }

 private:
  uint64_t dealt_ = 0;
  absl::flat_hash_map<uint64_t, wire::Rows> last_dealt_;  // By worker.
};

}  // namespace thresher
