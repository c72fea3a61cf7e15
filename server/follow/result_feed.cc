#include "server/follow/result_feed.h"

#include <algorithm>

namespace thresher {
namespace {

// A new follower's first weights can be from some rounds ago.
constexpr size_t kUsualParts = 8;
constexpr uint64_t kLeastBytes = uint64_t{32} << 20;
constexpr size_t kMostParts = 1U << 14;

}  // namespace

void ResultFeed::Add(Record part, uint64_t num_values) {
  const auto follows = [&] { return parts_.back().after.history == part.before.history; };
  if (!parts_.empty() && !confirmed_ && !follows()) {
    size_bytes_ -= parts_.back().bytes.size();
    parts_.pop_back();
  }
  if (!parts_.empty() && !follows()) Clear();
  if (!parts_.empty()) part.before.trained = parts_.back().after.trained;
  // Followers must never take the memory that the job's rounds need.
  const uint64_t limit_bytes = budget_.job_limit_bytes() / 8;
  const uint64_t size = part.bytes.size();
  const uint64_t most_bytes =
      std::min(limit_bytes, std::max({kLeastBytes, num_values / 4, 3 * size}));
  while (!parts_.empty() && (size_bytes_ + size > most_bytes || parts_.size() == kMostParts)) {
    DropFirst();
  }
  absl::StatusOr<Payload> kept = budget_.Keep(size <= most_bytes ? part.bytes : Payload());
  // Without its bytes, a round still shows followers that the job has moved on.
  part.bytes = std::move(kept).value_or(Payload());
  size_bytes_ += part.bytes.size();
  parts_.push_back(std::move(part));
  confirmed_ = false;
}

void ResultFeed::Confirm(uint64_t history) {
  confirmed_ |= !parts_.empty() && parts_.back().after.history == history;
}

void ResultFeed::DropBefore(uint64_t round) {
  while (parts_.size() > kUsualParts && parts_.front().before.round < round) DropFirst();
}

void ResultFeed::Clear() {
  parts_.clear();
  size_bytes_ = 0;
}

std::optional<Position> ResultFeed::head() const {
  if (parts_.empty()) return std::nullopt;
  return confirmed_ ? parts_.back().after : parts_.back().before;
}

wire::Fetch::Verdict ResultFeed::Give(bool leads, Message& answer) const {
  const wire::Position& from = answer.header.fetch().position();
  const uint64_t first = parts_.empty() ? 0 : from.round() - parts_.front().before.round;
  if (first >= parts_.size() || parts_[first].before.history != from.history()) {
    return wire::Fetch::VERDICT_GONE;
  }
  const size_t end = parts_.size() - (leads && !confirmed_ ? 1 : 0);
  const auto nth = [&](uint64_t number) -> const Record* {
    const uint64_t place = first + number;
    return place < end && parts_[place].bytes.size() > 0 ? &parts_[place] : nullptr;
  };
  return GiveRecords(nth, answer);
}

void ResultFeed::DropFirst() {
  size_bytes_ -= parts_.front().bytes.size();
  parts_.pop_front();
}

}  // namespace thresher
