// The sum over a shared selection with topology=servers: values to the shards, and means back.
#include <algorithm>

#include "common/status.h"
#include "common/wire/chunk_bytes.h"
#include "kernels/coding.h"
#include "worker/step/shared_selection.h"

namespace thresher {
namespace {

class ShardSum final : public SharedSelection {
 public:
  using SharedSelection::SharedSelection;

  absl::Status TakeChunk(Step& step, uint32_t shard, const Message& reply) override {
    Means& means = means_[shard];
    const uint32_t number = reply.header.chunk().number();
    if (number < means.num_chunks) return absl::OkStatus();
    if (number > means.num_chunks++ || means.missing_bytes() <= means.chunk_bytes) {
      return Invalid("chunk %d of the result is not due", number);
    }
    return Append(step, reply.payload, means.chunk_bytes, means);
  }

  absl::Status TakeResult(Step& step, uint32_t shard, const Message& reply) override {
    return Append(step, reply.payload, means_[shard].missing_bytes(), means_[shard]);
  }

  absl::StatusOr<uint64_t> Commit(Step& step) override {
    const std::vector<Means> means = std::exchange(means_, {});
    std::vector<Update> updates;
    for (uint32_t shard = 0; shard < means.size(); ++shard) {
      updates.push_back({&SelectionAt(shard), means[shard].sent.get(), means[shard].bytes.get()});
    }
    THRESHER_RETURN_IF_ERROR(step.Commit(updates, step.shape.wire()));
    return CountGrains();
  }

 private:
  // What a shard has sent back. Nothing is due before the values have gone.
  struct Means {
    uint64_t missing_bytes() const { return size_bytes - filled_bytes; }

    std::shared_ptr<uint8_t> sent;
    std::shared_ptr<uint8_t> bytes;
    uint64_t size_bytes = 0;
    uint64_t chunk_bytes = 0;
    uint64_t filled_bytes = 0;
    uint32_t num_chunks = 0;
  };

  struct Buffers {
    ByteRecycler values;
    ByteRecycler means;
  };

  static absl::Status Append(const Step& step, const Payload& part, uint64_t size_bytes,
                             Means& means) {
    if (part.size() != size_bytes) {
      return Invalid("the result has %d bytes, where the selection takes %d", part.size(),
                     size_bytes);
    }
    const WireType wire = step.shape.wire();
    if (!AreValid(wire, part.bytes().data(), size_bytes / BlockBytes(wire) * BlockValues(wire))) {
      return Invalid("the result holds Inf or NaN");
    }
    std::ranges::copy(part.bytes(), means.bytes.get() + means.filled_bytes);
    means.filled_bytes += size_bytes;
    return absl::OkStatus();
  }

  void BeginSum(Step& step) override {
    means_.assign(step.shape.num_shards(), {});
    buffers_.resize(step.shape.num_shards());
  }

  absl::Status Sum(Step& step) override {
    for (uint32_t shard = 0; shard < step.shape.num_shards(); ++shard) {
      if (step.mail.SentValues(shard) || !CanAnswer(step, shard)) continue;
      Message message = ValuesFor(step, shard);
      if (step.finite()) {
        THRESHER_ASSIGN_OR_RETURN(Payload rest, SendChunks(step, shard));
        message.SetPayload(std::move(rest));
      }
      step.mail.Send(shard, std::move(message));
    }
    return absl::OkStatus();
  }

  // Gathers the shard's values and sends all but their last part, which it returns.
  absl::StatusOr<Payload> SendChunks(Step& step, uint32_t shard) {
    const WireType wire = step.shape.wire();
    const uint64_t size_bytes = SizeOf(wire, ValuesAt(step, shard));
    const std::shared_ptr<uint8_t> values = buffers_[shard].values.Take(size_bytes);
    THRESHER_RETURN_IF_ERROR(
        step.backend->Gather(step.gradient, SelectionAt(shard), wire, values.get()));
    const uint64_t chunk_bytes = ChunkBytes(wire, size_bytes, step.chunk_bytes);
    means_[shard] = {values, buffers_[shard].means.Take(size_bytes), size_bytes, chunk_bytes};
    if (step.sits_out) return Payload();
    std::span<const uint8_t> rest(values.get(), size_bytes);
    for (uint32_t number = 0; rest.size() > chunk_bytes; rest = rest.subspan(chunk_bytes)) {
      Message chunk;
      chunk.header.mutable_chunk()->set_number(number++);
      chunk.SetPayload(Payload(values, rest.first(chunk_bytes)));
      step.mail.Send(shard, std::move(chunk));
    }
    return Payload(values, rest);
  }

  std::vector<Means> means_;
  std::vector<Buffers> buffers_;
};

}  // namespace

std::unique_ptr<Method> SumAtShards(std::unique_ptr<Picker> picker) {
  return std::make_unique<ShardSum>(std::move(picker));
}

}  // namespace thresher
