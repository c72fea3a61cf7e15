#include "worker/replica/staging.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "worker/elastic/donor.h"

namespace thresher {
namespace {

constexpr uint64_t kAbsent = UINT64_MAX;
constexpr uint64_t kLeastPendingBytes = uint64_t{32} << 20;

}  // namespace

Staging::Staging(const Config& config, uint64_t kept_bytes)
    : config_(config),
      kept_bytes_(kept_bytes),
      weights_(config),
      rounds_((num_values_ + kPartValues - 1) / kPartValues) {
  Restart();
}

void Staging::StartFrom(const Position& position) {
  Restart(position.round);
  std::ranges::fill(rounds_, position.round);
  missing_.clear();
  log_.Reset(latest_ = position);
  feed_.emplace(position);
}

void Staging::Restart(uint64_t least_round) {
  std::ranges::fill(rounds_, kAbsent);
  histories_.clear();
  missing_.resize(rounds_.size());
  std::iota(missing_.begin(), missing_.end(), uint64_t{0});
  asked_.clear();
  least_round_ = least_round;
  feed_.reset();
  log_.Reset(latest_ = {});
  pending_bytes_ = 0;
}

void Staging::Advance(Fetcher& fetcher, const RecordFeed::Sources& sources, uint64_t least_step) {
  if (feed_) {
    for (Record& record : feed_->Advance(fetcher, config_.shape, sources)) {
      pending_bytes_ += record.bytes.size();
      log_.Append(std::move(record));
    }
  }
  asked_.remove_if([&](const std::shared_ptr<const Request>& request) {
    if (!request->open()) TakePart(*request);
    return !request->open();
  });
  if (!whole()) ApplyEarly();
  for (; !missing_.empty() && (asked_.empty() || fetcher.HasRoom()); missing_.pop_front()) {
    wire::Fetch question;
    question.set_item(wire::Fetch::ITEM_ARRAYS);
    question.set_key(missing_.front());
    question.set_worker(sources.keeper);
    question.mutable_position()->set_round(least_round_);
    if (!feed_ && sources.keeper == 0) question.mutable_position()->set_step(least_step);
    asked_.push_back(fetcher.Ask(std::move(question)));
  }
}

uint64_t Staging::done_bytes() const {
  const uint64_t parts = rounds_.size() - missing_.size() - asked_.size();
  return std::min(size_bytes(), BytesFor(parts * kPartValues));
}

bool Staging::ApplyUpTo(uint64_t round, absl::FunctionRef<void(const Results&)> on_each) {
  while (true) {
    const Position& own = log_.committed();
    if (const auto reached = histories_.extract(own.round);
        reached && reached.mapped() != own.history) {
      return false;
    }
    if (own.round >= round || log_.next() == nullptr) return true;
    const absl::StatusOr<Results> results = Results::Open(log_.next()->bytes, config_.shape);
    if (!results.ok()) return false;
    Apply(*results);
    on_each(*results);
    pending_bytes_ -= results->record.bytes.size();
    log_.Commit(kept_bytes_);
    log_.NoteApplied();
  }
}

bool Staging::BringTo(const Position& target, uint64_t fingerprint) {
  return ApplyUpTo(target.round, [](const Results&) {}) && log_.applied() == target &&
         weights_.Fingerprint() == fingerprint;
}

void Staging::TakePart(const Request& request) {
  const uint64_t part = request.question.key();
  const Range values = ValuesOfPart(part, num_values_);
  const Position position = FromWire(request.answer.position());
  if (!request.given() || request.bytes.size() != BytesFor(values.size()) ||
      position.round < log_.applied().round) {
    return missing_.push_back(part);
  }
  // Parts from two histories fit no records.
  uint64_t& history = histories_.try_emplace(position.round, position.history).first->second;
  if (history != position.history) history = 0;
  if (!feed_) {
    feed_.emplace(position);
    log_.Reset(position);
    least_round_ = position.round;
  }
  rounds_[part] = position.round;
  if (position.round >= latest_.round) latest_ = position;
  for (const uint8_t* next = request.bytes.bytes().data();
       const VectorArray& array : weights_.arrays()) {
    const uint64_t size_bytes = values.size() * SizeOf(array.type);
    std::memcpy(array.At(values.begin), next, size_bytes);
    next += size_bytes;
  }
}

// A record can go once no part that lacks it can still come.
void Staging::ApplyEarly() {
  if (pending_bytes_ < std::max(kLeastPendingBytes, num_values_ / 4)) return;
  uint64_t safe = least_round_;
  for (const auto& request : asked_) safe = std::min(safe, request->question.position().round());
  if (safe <= log_.applied().round) {
    if (safe == least_round_) least_round_ = latest_.round;
  } else if (!ApplyUpTo(safe, [](const Results&) {})) {
    Restart();
  }
}

void Staging::Apply(const Results& results) {
  const auto lacks_it = [&](uint64_t round) { return round <= results.record.before.round; };
  for (auto last = rounds_.begin(); last != rounds_.end();) {
    const auto first = std::find_if(last, rounds_.end(), lacks_it);
    last = std::find_if_not(first, rounds_.end(), lacks_it);
    const auto start_of = [&](auto part) {
      return std::min(num_values_, static_cast<uint64_t>(part - rounds_.begin()) * kPartValues);
    };
    if (first == last) return;
    weights_.Apply(results, {start_of(first), start_of(last)});
  }
}

}  // namespace thresher
