#include "worker/elastic/download.h"

#include <algorithm>

#include "common/job/limits.h"
#include "worker/round/sections.h"

namespace thresher {
namespace {

// An item's size is only another worker's word.
constexpr uint64_t kMostReserved = uint64_t{4} << 30;

}  // namespace

void Download::Advance(Fetcher& fetcher) {
  for (; !failed_ && !parts_.empty() && !parts_.front()->open(); parts_.pop_front()) {
    Take(*parts_.front());
  }
  while (!failed_ && asked_bytes_ < size_bytes_.value_or(1) &&
         (parts_.empty() || fetcher.HasRoom())) {
    question_.set_offset(std::exchange(asked_bytes_, asked_bytes_ + kFetchBytes));
    parts_.push_back(fetcher.Ask(question_, std::exchange(note_, {})));
  }
}

void Download::Take(const Request& part) {
  if (part.given() && !started()) {
    size_bytes_ = part.answer.size_bytes();
    bytes_.reserve(std::min(*size_bytes_, kMostReserved));
    question_.set_worker(part.answer.worker());
    question_.set_key(part.answer.key());
  }
  failed_ =
      !part.given() || part.bytes.size() != std::min(kFetchBytes, *size_bytes_ - bytes_.size());
  if (!failed_) bytes_.insert(bytes_.end(), part.bytes.bytes().begin(), part.bytes.bytes().end());
}

std::vector<Record> RecordFeed::Advance(Fetcher& fetcher, const JobShape& shape) {
  std::vector<Record> records;
  if (download_) {
    download_->Advance(fetcher);
    if (!download_->failed() && !download_->whole()) return records;
    // If the donor has only died on the way, another is asked.
    failed_ = !download_->started();
    if (!download_->failed()) records = Split(std::move(*download_).Finish(), shape);
    download_.reset();
  }
  if (failed_) return records;
  wire::Fetch question;
  question.set_item(wire::Fetch::ITEM_RECORDS);
  *question.mutable_position() = ToWire(cursor_);
  download_.emplace(std::move(question)).Advance(fetcher);
  return records;
}

std::vector<Record> RecordFeed::Split(const Payload& batch, const JobShape& shape) {
  std::vector<Record> records;
  for (uint64_t offset = 0; offset < batch.size(); offset += records.back().bytes.size()) {
    const auto results = Results::Open(PartOf(batch, offset, batch.size() - offset), shape);
    if (!results.ok() || results->record.before != cursor_) {
      failed_ = true;
      break;
    }
    cursor_ = records.emplace_back(results->record).after;
  }
  return records;
}

}  // namespace thresher
