// Gets one snapshot after another, each from whichever donor gives it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "worker/elastic/download.h"
#include "worker/replica/snapshot.h"

namespace thresher {

// A donor that refuses, dies or is too slow is replaced by the next. Does no I/O and reads no
// clock.
class SnapshotFetch {
 public:
  struct Donors {
    std::span<const uint64_t> all;
    uint64_t first = 0;  // If there is one, it is asked before the others.
    uint64_t least_step = 0;
  };

  // `fetcher` outlives this. `seed` differs between all who fetch.
  SnapshotFetch(Fetcher& fetcher, uint64_t seed) : fetcher_(fetcher), key_(seed) {}

  void Begin(wire::Fetch::Item item, const wire::SnapshotRequest& request);
  // From Begin until Take or Cancel.
  bool busy() const { return note_.has_value(); }
  wire::Fetch::Item item() const { return question_.item(); }

  void Advance(const Donors& donors, absl::Time now);
  absl::Time next_tick() const { return wake_at_; }
  // Null while no donor is being asked.
  const Download* download() const { return download_ ? &*download_ : nullptr; }
  uint64_t key() const { return key_; }  // Of the latest download.
  bool whole() const { return download_ && download_->whole(); }
  uint64_t num_failures() const { return num_failures_; }  // Since Begin.

  // Once it is whole. As Snapshot::Open.
  std::optional<Snapshot> Take(uint32_t num_untrained);
  // Lets the donor free its snapshot.
  void Cancel();

 private:
  void Release();

  Fetcher& fetcher_;
  uint64_t key_;
  wire::Fetch question_;
  std::optional<Payload> note_;
  std::optional<Download> download_;
  uint64_t num_failures_ = 0;
  uint64_t turn_ = 0;  // Among the donors.
  // How long a donor may take to answer. It does so only between its steps, however long those are.
  absl::Duration patience_ = absl::Seconds(5);
  absl::Time wake_at_ = absl::InfiniteFuture();
};

}  // namespace thresher
