#include "worker/round/record.h"

#include "common/status.h"
#include "common/wire/codec.h"
#include "common/wire/index_messages.h"
#include "kernels/coding.h"
#include "worker/round/sections.h"

namespace thresher {
namespace {

absl::Status Damaged() { return absl::DataLossError("another worker's record is damaged"); }

Record RecordOf(const wire::RecordHeader& header, Payload bytes) {
  const Position before = FromWire(header.position());
  const wire::ReplicaStatus& all = header.replica_status();
  return {before, before.After(header.roster(), header.job(), header.skipped(), all.steps()),
          std::move(bytes)};
}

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

Recorder::Recorder(uint32_t num_shards, std::span<const CodedList> early) : parts_(num_shards) {
  for (size_t shard = 0; shard < early.size(); ++shard) {
    WriteSelection(early[shard], parts_[shard].selection.emplace());
  }
}

void Recorder::Note(uint32_t shard, const Message& reply) {
  Part& part = parts_[shard];
  const wire::Header& header = reply.header;
  if (part.result) return;
  if (header.has_selection() && !part.selection) part.selection = reply;
  if (header.has_result()) part.result = header.result();
  if (header.has_result() || (header.has_chunk() && header.chunk().number() == part.means.size())) {
    part.means.push_back(reply.payload);
  }
}

Record Recorder::Finish(const Position& before, uint64_t roster, uint64_t job,
                        const JobShape& shape) const {
  const wire::Result& lead = *parts_[shape.lead_shard()].result;
  wire::RecordHeader header;
  *header.mutable_position() = ToWire(before);
  header.set_roster(roster);
  header.set_job(job);
  header.set_skipped(
      std::ranges::any_of(parts_, [](const Part& p) { return p.result->skipped(); }));
  header.set_workers(shape.world_size() - std::min(shape.world_size(), lead.num_idle()));
  if (lead.has_replica_status()) *header.mutable_replica_status() = lead.replica_status();
  const std::span<const Part> kept = header.skipped() ? std::span<const Part>() : parts_;
  uint64_t size_bytes = 0;
  for (const Part& part : kept) {
    wire::RecordHeader::Part& entry = *header.add_parts();
    if (part.selection) {
      *entry.mutable_indices() = part.selection->header.selection().indices();
      entry.set_selection_bytes(part.selection->payload.size());
    }
    for (const Payload& means : part.means)
      entry.set_means_bytes(entry.means_bytes() + means.size());
    size_bytes += Padded(entry.selection_bytes()) + Padded(entry.means_bytes());
  }
  SectionWriter writer(header, size_bytes);
  for (const Part& part : kept) {
    if (part.selection) writer.Append(part.selection->payload.bytes());
    writer.EndSection();
    for (const Payload& means : part.means) writer.Append(means.bytes());
    writer.EndSection();
  }
  return RecordOf(header, std::move(writer).Finish());
}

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
  results.record = RecordOf(header, PartOf(bytes, 0, reader.offset()));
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
