#include "server/round/chunks.h"

#include <utility>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "common/wire/codec.h"

namespace thresher {

absl::Status ChunkSums::Add(uint32_t rank, const Message& chunk, const Budget& budget) {
  const uint32_t number = chunk.header.chunk().number();
  std::vector<Payload>& own = chunks_[rank];
  if (number < own.size()) return absl::OkStatus();
  if (number > own.size() || number >= kMaxChunks) {
    return BlameSender(Invalid("rank %d sent chunk %d after %d others, where the most are %d", rank,
                               number, own.size(), kMaxChunks),
                       rank);
  }
  THRESHER_ASSIGN_OR_RETURN(charges_.emplace_back(), budget.Take(chunk.payload.size()));
  own.push_back(chunk.payload);
  num_ready_ += number == num_summed_ ? 1 : 0;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Message>> ChunkSums::SumNext(const Senders& senders) {
  if (!senders.all_known() || num_ready_ == 0 || num_ready_ < senders.num_with_values()) {
    return std::nullopt;
  }
  const uint32_t number = num_summed_++;
  std::vector<Payload> parts;
  uint64_t size_bytes = 0;
  num_ready_ = 0;
  for (std::vector<Payload>& each : chunks_) {
    parts.push_back(number < each.size() ? std::exchange(each[number], {}) : Payload());
    if (size_bytes == 0) size_bytes = parts.back().size();
    num_ready_ += each.size() > num_summed_ ? 1U : 0U;
  }
  const uint64_t count = size_bytes / BlockBytes(shape_.wire()) * BlockValues(shape_.wire());
  values_summed_ += count;
  THRESHER_ASSIGN_OR_RETURN(Message means, SumValues(shape_, parts, count, senders));
  means.header.mutable_chunk()->set_number(number);
  return means;
}

absl::StatusOr<uint64_t> ChunkSums::Remaining(uint64_t selected) const {
  if (num_ready_ > 0) return Invalid("only some ranks sent chunk %d", num_summed_);
  if (values_summed_ > selected) {
    return Invalid("the chunks hold %d values, where %d are selected", values_summed_, selected);
  }
  return selected - values_summed_;
}

}  // namespace thresher
