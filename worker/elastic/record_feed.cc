#include "worker/elastic/record_feed.h"

#include <algorithm>

#include "common/wire/sections.h"

namespace thresher {
namespace {

// Makes one record of the next part that each shard has given. It is empty if one has no more, or
// has the round of another roster.
Payload JoinParts(std::span<SectionReader> shards, uint32_t lead, const Position& before,
                  uint64_t job) {
  std::vector<wire::RecordHeader> headers(shards.size());
  std::vector<Payload> sections;
  uint64_t size_bytes = 0;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    wire::RecordHeader& own = headers[shard];
    if (!shards[shard].ReadHeader(own) || own.position().history() != before.history ||
        own.roster() != headers[0].roster()) {
      return {};
    }
    for (const wire::RecordHeader::Part& part : own.parts()) {
      for (const uint64_t size : {part.selection_bytes(), part.means_bytes()}) {
        const std::optional<Payload> section = shards[shard].Next(size);
        if (!section) return {};
        size_bytes += Padded(sections.emplace_back(*section).size());
      }
    }
  }
  wire::RecordHeader header = headers[lead];
  *header.mutable_position() = ToWire(before);
  header.set_job(job);
  header.set_skipped(std::ranges::any_of(headers, &wire::RecordHeader::skipped));
  header.clear_parts();
  if (header.skipped()) return SectionWriter(header, 0).Finish();
  for (const wire::RecordHeader& own : headers) header.mutable_parts()->MergeFrom(own.parts());
  SectionWriter writer(header, size_bytes);
  for (const Payload& section : sections) {
    writer.Append(section.bytes());
    writer.EndSection();
  }
  return std::move(writer).Finish();
}

}  // namespace

std::vector<Record> RecordFeed::Advance(Fetcher& fetcher, const JobShape& shape,
                                        const Sources& sources) {
  std::vector<Record> records;
  for (Download& download : downloads_) download.Advance(fetcher);
  if (const auto lost = std::ranges::find_if(downloads_, &Download::failed);
      lost != downloads_.end()) {
    // If the donor has only died on the way, another is asked.
    if (!lost->started()) TryNextSource();
    downloads_.clear();
  } else if (!downloads_.empty() && std::ranges::all_of(downloads_, &Download::whole)) {
    records = TakeDownloads(shape, cursor_.job != 0 ? cursor_.job : sources.job);
    records.empty() ? TryNextSource() : void(source_ = Source::kShards);
  }
  // The caller has yet to see whether it wants more than those.
  const bool undecided = sources.shards && !records.empty();
  if (downloads_.empty() && sources.wanted && !undecided) Ask(fetcher, shape, sources);
  return records;
}

void RecordFeed::Ask(Fetcher& fetcher, const JobShape& shape, const Sources& sources) {
  if (source_ == Source::kShards && !sources.shards) TryNextSource();
  if (source_ == Source::kKeeper && sources.keeper == 0) TryNextSource();
  if (source_ == Source::kWorkers && !sources.workers) TryNextSource();
  if (failed()) return;
  const bool of_shards = source_ == Source::kShards;
  wire::Fetch question;
  question.set_item(of_shards ? wire::Fetch::ITEM_RESULTS : wire::Fetch::ITEM_RECORDS);
  if (source_ != Source::kWorkers) question.set_worker(of_shards ? kTheShard : sources.keeper);
  *question.mutable_position() = ToWire(cursor_);
  for (uint32_t shard = 0; shard < (of_shards ? shape.num_shards() : 1); ++shard) {
    question.set_shard(shard);
    downloads_.emplace_back(question).Advance(fetcher);
  }
}

std::vector<Record> RecordFeed::TakeDownloads(const JobShape& shape, uint64_t job) {
  std::vector<Record> records;
  std::vector<Download> downloads = std::exchange(downloads_, {});
  if (source_ == Source::kShards) {
    std::vector<SectionReader> parts;
    parts.reserve(downloads.size());
    for (Download& download : downloads) parts.emplace_back(std::move(download).Finish());
    while (Take(JoinParts(parts, shape.lead_shard(), cursor_, job), shape, records) > 0) continue;
    return records;
  }
  const Payload batch = std::move(downloads[0]).Finish();
  for (uint64_t offset = 0, size = 1; offset < batch.size() && size > 0; offset += size) {
    size = Take(PartOf(batch, offset, batch.size() - offset), shape, records);
  }
  return records;
}

uint64_t RecordFeed::Take(const Payload& bytes, const JobShape& shape,
                          std::vector<Record>& records) {
  const absl::StatusOr<Results> results = Results::Open(bytes, shape);
  if (!results.ok() || results->record.before != cursor_) return 0;
  cursor_ = records.emplace_back(results->record).after;
  return results->record.bytes.size();
}

}  // namespace thresher
