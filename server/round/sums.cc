#include "server/round/sums.h"

#include "common/faults.h"
#include "common/status.h"
#include "common/wire/codec.h"
#include "common/wire/index_messages.h"
#include "kernels/mean.h"
#include "kernels/merge.h"
#include "kernels/top.h"
#include "server/round/fold.h"

namespace thresher {

absl::StatusOr<Message> SumPairs(const JobShape& shape, uint64_t step, uint64_t shard_size,
                                 std::span<const Message> values) {
  std::vector<Pairs> lists;
  for (const Message& part : values) {
    absl::StatusOr<Pairs> pairs =
        ReadPairs(part.header.values().indices(), part.payload, shard_size, shape.wire());
    if (!pairs.ok()) {
      return WithContext(BlameSender(pairs.status(), lists.size()),
                         absl::StrCat("bad pairs from rank ", lists.size()));
    }
    lists.push_back(*std::move(pairs));
  }
  Pairs sums = FoldInPairs(std::move(lists), Merge);
  Pairs means =
      TakeLargest(shape.CountIn(BlockSize(shape.num_grains(), shape.num_shards()), step), sums);
  for (float& value : means.values) value /= static_cast<float>(shape.world_size());
  Message result;
  result.SetPayload(WritePairs(means, shard_size, shape.wire(),
                               *result.header.mutable_result()->mutable_indices()));
  return result;
}

absl::StatusOr<Message> SumValues(const JobShape& shape, std::span<const Payload> values,
                                  uint64_t count, const Senders& senders) {
  const WireType wire = shape.wire();
  const uint64_t size_bytes = SizeOf(wire, count);
  std::vector<const void*> inputs;
  for (size_t rank = 0; rank < values.size(); ++rank) {
    if (senders.SitsOut(rank)) continue;
    if (values[rank].size() != size_bytes) {
      return BlameSender(Invalid("rank %d sent %d bytes of values, where the selection takes %d",
                                 rank, values[rank].size(), size_bytes),
                         rank);
    }
    if (senders.Counts(rank)) inputs.push_back(values[rank].bytes().data());
  }
  const std::shared_ptr<uint8_t> means = AllocateBytes(size_bytes);
  if (!WeightedMean(inputs, senders.terms(), count, wire, senders.most_gain(), means.get())) {
    return Invalid("a rank sent Inf or NaN without saying so");
  }
  Message result;
  result.SetPayload(Payload(means, {means.get(), size_bytes}));
  return result;
}

}  // namespace thresher
