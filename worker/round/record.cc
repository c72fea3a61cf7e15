#include "worker/round/record.h"

#include "common/status.h"
#include "common/wire/codec.h"
#include "common/wire/index_messages.h"
#include "common/wire/sections.h"
#include "kernels/coding.h"

namespace thresher {
namespace {

absl::Status Damaged() { return absl::DataLossError("another worker's record is damaged"); }

absl::StatusOr<Selection> SelectionOf(const wire::RecordHeader::Part& part, const Payload& bytes,
                                      const JobShape& shape, uint32_t shard) {
  if (!shape.picks()) return Selection{shape.stripes(), shard};
  Message message;
  *message.header.mutable_selection()->mutable_indices() = part.indices();
  message.SetPayload(bytes);
  THRESHER_ASSIGN_OR_RETURN(CodedList list, ReadSelection(message, shape.ShardSize(shard)));
  return Selection{shape.stripes(), shard, std::move(list)};
}

}  // namespace

absl::StatusOr<Results> Results::Open(const Payload& bytes, const JobShape& shape) {
  Results results;
  const wire::RecordHeader& header = results.header;
  SectionReader reader(bytes);
  if (!reader.ReadHeader(results.header) ||
      static_cast<uint32_t>(header.parts_size()) != (header.skipped() ? 0 : shape.num_shards())) {
    return Damaged();
  }
  for (uint32_t shard = 0; const wire::RecordHeader::Part& part : header.parts()) {
    const std::optional<Payload> list = reader.Next(part.selection_bytes());
    const std::optional<Payload> means = reader.Next(part.means_bytes());
    if (!list || !means) return Damaged();
    THRESHER_ASSIGN_OR_RETURN(Selection selection, SelectionOf(part, *list, shape, shard++));
    const WireType wire = shape.wire();
    if (means->size() != SizeOf(wire, selection.size() * shape.grain()) ||
        !AreValid(wire, means->bytes().data(),
                  means->size() / BlockBytes(wire) * BlockValues(wire))) {
      return Damaged();
    }
    results.selections.push_back(std::move(selection));
    results.means.push_back(means->bytes().data());
  }
  results.record = Record::Of(header, PartOf(bytes, 0, reader.offset()));
  return results;
}

std::vector<Update> Results::Updates() const {
  std::vector<Update> updates(selections.size());
  for (size_t shard = 0; shard < updates.size(); ++shard) {
    updates[shard] = {.selection = &selections[shard], .means = means[shard]};
  }
  return updates;
}

absl::StatusOr<StepStats> Results::Commit(Step& step, const Gradient& sent) const {
  step.stats.skipped = header.skipped();
  step.stats.workers = static_cast<int>(header.workers());
  return step.Conclude([&]() -> absl::StatusOr<uint64_t> {
    // Nothing has changed since the values were sent, so gathering them again gives the same bytes.
    const WireType wire = step.shape.wire();
    std::vector<std::shared_ptr<uint8_t>> values;
    std::vector<Update> updates = Updates();
    uint64_t grains = 0;
    for (Update& update : updates) {
      const Selection& selection = *update.selection;
      values.push_back(AllocateBytes(SizeOf(wire, selection.size() * step.shape.grain())));
      THRESHER_RETURN_IF_ERROR(step.backend->Gather(sent, selection, wire, values.back().get()));
      update.sent = values.back().get();
      grains += selection.size();
    }
    THRESHER_RETURN_IF_ERROR(step.Commit(updates, wire));
    return grains;
  });
}

}  // namespace thresher
