#include "worker/elastic/download.h"

#include <algorithm>

#include "common/job/limits.h"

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

}  // namespace thresher
