#include "worker/replica/staging.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "worker/elastic/donor.h"

namespace thresher {

Staging::Staging(const Config& config)
    : config_(config), weights_(config), rounds_((num_values_ + kPartValues - 1) / kPartValues) {
  Restart();
}

void Staging::StartFrom(const Position& position) {
  std::ranges::fill(rounds_, position.round);
  missing_.clear();
  latest_step_ = position.step;
  feed_.emplace(start_ = position);
}

void Staging::Advance(Fetcher& fetcher, uint64_t least_step) {
  if (feed_) {
    std::ranges::move(feed_->Advance(fetcher, config_.shape), std::back_inserter(records_));
    if (feed_->failed()) Restart();
  }
  asked_.remove_if([&](const std::shared_ptr<const Request>& request) {
    if (!request->open()) TakePart(*request);
    return !request->open();
  });
  for (; !missing_.empty() && (asked_.empty() || fetcher.HasRoom()); missing_.pop_front()) {
    wire::Fetch question;
    question.set_item(wire::Fetch::ITEM_ARRAYS);
    question.set_key(missing_.front());
    question.mutable_position()->set_step(feed_ ? start_.step : least_step);
    asked_.push_back(fetcher.Ask(std::move(question)));
  }
}

uint64_t Staging::done_bytes() const {
  const uint64_t parts = rounds_.size() - missing_.size() - asked_.size();
  return std::min(size_bytes(), BytesFor(parts * kPartValues));
}

bool Staging::HasRecordsUpTo(const Position& target) const {
  return feed_ && feed_->cursor().round >= target.round;
}

bool Staging::BringTo(const Position& target, uint64_t fingerprint) {
  Position reached = start_;
  for (const Record& record : records_) {
    if (reached.round == target.round) break;
    if (!Apply(record)) return false;
    reached = record.after;
  }
  return reached == target && weights_.Fingerprint() == fingerprint;
}

void Staging::Restart() {
  missing_.resize(rounds_.size());
  std::iota(missing_.begin(), missing_.end(), uint64_t{0});
  asked_.clear();
  latest_step_ = 0;
  feed_.reset();
  records_.clear();
}

void Staging::TakePart(const Request& request) {
  const uint64_t part = request.question.key();
  const Range values = ValuesOfPart(part, num_values_);
  const Position position = FromWire(request.answer.position());
  if (!request.given() || request.bytes.size() != BytesFor(values.size()) ||
      (feed_ && position.round < start_.round)) {
    return missing_.push_back(part);
  }
  if (!feed_) feed_.emplace(start_ = position);
  rounds_[part] = position.round;
  latest_step_ = std::max(latest_step_, position.step);
  for (const uint8_t* next = request.bytes.bytes().data(); const VectorArray& array : arrays()) {
    const uint64_t size_bytes = values.size() * SizeOf(array.type);
    std::memcpy(array.At(values.begin), next, size_bytes);
    next += size_bytes;
  }
}

bool Staging::Apply(const Record& record) {
  const absl::StatusOr<Results> results = Results::Open(record.bytes, config_.shape);
  if (!results.ok() || results->header.skipped()) return results.ok();
  const std::vector<Update> updates = results->Updates();
  for (uint64_t part = 0; part < rounds_.size(); ++part) {
    if (rounds_[part] > record.before.round) continue;
    weights_.Apply(updates, static_cast<int>(results->header.workers()),
                   results->header.replica_status(), ValuesOfPart(part, num_values_));
  }
  return true;
}

}  // namespace thresher
