#include "server/round/chunks.h"

#include <utility>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "common/wire/codec.h"

namespace thresher {

absl::StatusOr<std::optional<Message>> ChunkSums::Add(uint32_t rank, const Message& chunk,
                                                      const Senders& senders,
                                                      const Budget& budget) {
  const uint32_t number = chunk.header.chunk().number();
  std::vector<Payload>& own = chunks_[rank];
  if (number < own.size()) return std::nullopt;
  if (number > own.size() || number >= kMaxChunks) {
    return BlameSender(Invalid("rank %d sent chunk %d after %d others, where the most are %d", rank,
                               number, own.size(), kMaxChunks),
                       rank);
  }
  THRESHER_ASSIGN_OR_RETURN(charges_.emplace_back(), budget.Take(chunk.payload.size()));
  own.push_back(chunk.payload);
  if (number > num_summed_ || ++num_ready_ < chunks_.size()) return std::nullopt;

  std::vector<Payload> parts;
  num_ready_ = 0;
  ++num_summed_;
  for (std::vector<Payload>& each : chunks_) {
    parts.push_back(std::exchange(each[number], {}));
    num_ready_ += each.size() > num_summed_ ? 1U : 0U;
  }
  const uint64_t count = parts[0].size() / BlockBytes(shape_.wire()) * BlockValues(shape_.wire());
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
