#include "server/budget.h"

#include "common/status.h"

namespace thresher {

Budget Budget::ForAnotherJob() const {
  Budget other(limit_bytes_);
  other.total_ = total_;
  return other;
}

absl::StatusOr<Charge> Budget::Take(uint64_t size_bytes) const {
  if (*own_ + size_bytes > limit_bytes_ / 2 || *total_ + size_bytes > limit_bytes_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "this job would hold %d bytes at this shard and all jobs %d, where max_buffered_bytes "
        "allows %d and %d; raise it, or use more shards or a lower density",
        *own_ + size_bytes, *total_ + size_bytes, limit_bytes_ / 2, limit_bytes_));
  }
  *own_ += size_bytes;
  *total_ += size_bytes;
  return Charge(nullptr, [own = own_, total = total_, size_bytes](const void*) {
    *own -= size_bytes;
    *total -= size_bytes;
  });
}

absl::StatusOr<Payload> Budget::Keep(const Payload& payload) const {
  if (payload.size() == 0) return payload;
  THRESHER_ASSIGN_OR_RETURN(Charge charge, Take(payload.size()));
  return payload.Holding(std::move(charge));
}

}  // namespace thresher
