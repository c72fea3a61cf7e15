// The sum over a shared selection with topology=servers: values to the shards, and means back.
#include "common/status.h"
#include "kernels/simd_passes.h"
#include "worker/methods/parts/shared_selection.h"

namespace thresher {
namespace {

class ShardSum final : public SharedSelection {
 public:
  using SharedSelection::SharedSelection;

  absl::Status TakeResult(Step& step, uint32_t shard, const Message& reply) override {
    const uint64_t count = CountAt(step, shard);
    const uint64_t size_bytes = count * SizeOf(step.shape.wire());
    if (reply.payload.size() != size_bytes) {
      return Invalid("the result has %d bytes, where the selection takes %d", reply.payload.size(),
                     size_bytes);
    }
    const bool finite = Dispatch(step.shape.wire(), [&]<typename W>(W) {
      return SimdPasses::Best().For<W>().all_finite(
          reinterpret_cast<const W*>(reply.payload.bytes().data()), count);
    });
    if (!finite) return Invalid("the result holds Inf or NaN");
    means_[shard] = reply.payload;
    return absl::OkStatus();
  }

  absl::StatusOr<uint64_t> Commit(Step& step) override {
    const std::vector<Payload> means = std::exchange(means_, {});
    std::vector<Update> updates;
    for (uint32_t shard = 0; shard < means.size(); ++shard) {
      updates.push_back({RunsAt(step, shard), means[shard].bytes().data()});
    }
    THRESHER_RETURN_IF_ERROR(step.backend->Commit(step.gradient, updates, step.shape.wire()));
    return Count(step);
  }

 private:
  void BeginSum(Step& step) override { means_.assign(step.shape.num_shards(), {}); }

  absl::Status Sum(Step& step) override {
    for (uint32_t shard = 0; shard < step.shape.num_shards(); ++shard) {
      if (step.mail.SentValues(shard) || !CanAnswer(step, shard)) continue;
      Message message = ValuesFor(step, shard);
      if (step.finite()) {
        std::vector<uint8_t> values(CountAt(step, shard) * SizeOf(step.shape.wire()));
        THRESHER_RETURN_IF_ERROR(step.backend->Gather(step.gradient, RunsAt(step, shard),
                                                      step.shape.wire(), values.data()));
        message.SetPayload(Payload(std::move(values)));
      }
      step.mail.Send(shard, std::move(message));
    }
    return absl::OkStatus();
  }

  std::vector<Payload> means_;
};

}  // namespace

std::unique_ptr<Method> SumAtShards(std::unique_ptr<Picker> picker) {
  return std::make_unique<ShardSum>(std::move(picker));
}

}  // namespace thresher
