#include "worker/replica/snapshot_fetch.h"

#include <algorithm>

#include "common/hash.h"

namespace thresher {
namespace {

// Donors that refuse are asked in turn, with this pause.
constexpr absl::Duration kPause = absl::Milliseconds(50);

}  // namespace

void SnapshotFetch::Begin(wire::Fetch::Item item, const wire::SnapshotRequest& request) {
  Cancel();
  question_.set_item(item);
  note_ = Serialise(request);
  num_failures_ = 0;
  patience_ = std::max(absl::Seconds(5), patience_ * 0.9);
}

void SnapshotFetch::Advance(const Donors& donors, absl::Time now) {
  if (!note_) return;
  if (!download_) {
    if (now >= wake_at_) wake_at_ = absl::InfiniteFuture();
    const bool takes_first = donors.first != 0 && num_failures_ == 0;
    if (wake_at_ != absl::InfiniteFuture() || (donors.all.empty() && !takes_first)) return;
    question_.set_worker(takes_first ? donors.first : donors.all[turn_ % donors.all.size()]);
    question_.set_key((key_ = Mix(key_ + 1)) | 1);
    question_.mutable_position()->set_step(donors.least_step);
    download_.emplace(question_, *note_);
    wake_at_ = now + patience_;
  }
  download_->Advance(fetcher_);
  if (download_->started()) wake_at_ = absl::InfiniteFuture();
  if (!download_->failed() && now < wake_at_) return;
  if (now >= wake_at_) patience_ *= 2;
  Release();
  ++num_failures_;
  ++turn_;
  wake_at_ = now + kPause;
}

std::optional<Snapshot> SnapshotFetch::Take(uint32_t num_untrained) {
  const Payload bytes = download_ ? std::move(*download_).Finish() : Payload();
  Cancel();
  return Snapshot::Open(bytes, num_untrained);
}

void SnapshotFetch::Cancel() {
  Release();
  note_.reset();
  wake_at_ = absl::InfiniteFuture();
}

void SnapshotFetch::Release() {
  if (!download_) return;
  download_.reset();
  wire::Fetch release = question_;
  release.set_item(wire::Fetch::ITEM_RELEASE);
  fetcher_.Tell(release);
}

}  // namespace thresher
