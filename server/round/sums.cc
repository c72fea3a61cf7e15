#include "server/round/sums.h"

#include <cmath>

#include "common/faults.h"
#include "common/status.h"
#include "common/wire/codec.h"
#include "common/wire/index_messages.h"
#include "kernels/mean.h"
#include "kernels/merge.h"
#include "kernels/top.h"
#include "server/round/fold.h"

namespace thresher {
namespace {

// The mean of independent changes is shorter than each by the square root of their number. Changes
// that lag get less of that back, since a longer step would make training swing.
float MostGain(float stretch, size_t workers, float lag) {
  return stretch * (1 + (std::sqrt(static_cast<float>(workers)) - 1) / (1 + lag * lag));
}

}  // namespace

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
    if (values[rank].size() != size_bytes) {
      return BlameSender(Invalid("rank %d sent %d bytes of values, where the selection takes %d",
                                 rank, values[rank].size(), size_bytes),
                         rank);
    }
    if (senders.idle.empty() || !senders.idle[rank]) inputs.push_back(values[rank].bytes().data());
  }
  const std::shared_ptr<uint8_t> means = AllocateBytes(size_bytes);
  const float most_gain = MostGain(shape.stretch(), inputs.size(), senders.lag);
  const bool finite = most_gain > 0 ? LengthenedMean(inputs, count, wire, most_gain, means.get())
                                    : Mean(inputs, count, wire, means.get());
  if (!finite) {
    return Invalid("a rank sent Inf or NaN without saying so");
  }
  Message result;
  result.SetPayload(Payload(means, {means.get(), size_bytes}));
  return result;
}

}  // namespace thresher
