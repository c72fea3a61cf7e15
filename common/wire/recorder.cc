#include "common/wire/recorder.h"

#include <algorithm>

#include "common/job/limits.h"
#include "common/range.h"
#include "common/wire/index_messages.h"
#include "common/wire/sections.h"

namespace thresher {
namespace {

// Each batch costs its asker a round trip.
constexpr uint64_t kBatchBytes = uint64_t{4} << 20;

}  // namespace

Record Record::Of(const wire::RecordHeader& header, Payload bytes) {
  const Position before = FromWire(header.position());
  const wire::ReplicaStatus& all = header.replica_status();
  return {before, before.After(header.roster(), header.job(), header.skipped(), all.steps()),
          std::move(bytes)};
}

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

Record Recorder::Finish(const Position& before, uint64_t roster, uint64_t job, uint32_t lead_shard,
                        uint32_t world_size) const {
  const wire::Result& lead = *parts_[lead_shard].result;
  wire::RecordHeader header;
  *header.mutable_position() = ToWire(before);
  header.set_roster(roster);
  header.set_job(job);
  header.set_skipped(
      std::ranges::any_of(parts_, [](const Part& p) { return p.result->skipped(); }));
  header.set_workers(world_size - std::min(world_size, lead.num_idle()));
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
  return Record::Of(header, std::move(writer).Finish());
}

wire::Fetch::Verdict GiveRecords(absl::FunctionRef<const Record*(uint64_t)> nth, Message& answer) {
  wire::Fetch& request = *answer.header.mutable_fetch();
  const uint64_t offset = std::min(request.offset(), UINT64_MAX - kFetchBytes);
  std::vector<uint8_t> bytes;
  uint64_t size_bytes = 0;
  uint64_t count = 0;
  for (; request.key() != 0 ? count < request.key() : size_bytes < kBatchBytes; ++count) {
    const Record* record = nth(count);
    if (record == nullptr) break;
    const std::span<const uint8_t> own = record->bytes.bytes();
    const Range part =
        Intersect({size_bytes, size_bytes + own.size()}, {offset, offset + kFetchBytes});
    if (!part.empty()) {
      const std::span<const uint8_t> taken = own.subspan(part.begin - size_bytes, part.size());
      bytes.insert(bytes.end(), taken.begin(), taken.end());
    }
    size_bytes += own.size();
  }
  if (count == 0 || count < request.key()) return wire::Fetch::VERDICT_GONE;
  request.set_key(count);
  request.set_size_bytes(size_bytes);
  answer.SetPayload(Payload(std::move(bytes)));
  return wire::Fetch::VERDICT_GIVEN;
}

}  // namespace thresher
