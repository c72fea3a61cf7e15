#include "worker/elastic/donor.h"

#include <algorithm>

#include "common/job/limits.h"
#include "common/status.h"

namespace thresher {
namespace {

using Verdict = wire::Fetch::Verdict;

constexpr absl::Duration kMemory = absl::Seconds(15);
// A worker that waits for a snapshot asks again and again, unless it has died.
constexpr absl::Duration kWantMemory = absl::Seconds(3);
constexpr size_t kMostWants = 64;

Range PartAt(uint64_t offset, uint64_t size_bytes) {
  offset = std::min(offset, size_bytes);
  return {offset, std::min(size_bytes, offset + kFetchBytes)};
}

}  // namespace

void Donor::Lend(std::vector<VectorArray> arrays, uint64_t num_values, Reader read) {
  arrays_ = std::move(arrays);
  num_values_ = num_values;
  read_ = std::move(read);
}

absl::StatusOr<std::optional<Message>> Donor::Answer(const Message& question, absl::Time now) {
  Message answer;
  wire::Fetch& request = *answer.header.mutable_fetch() = question.header.fetch();
  Verdict verdict = wire::Fetch::VERDICT_GONE;
  asked_at_ = now;
  if (request.item() == wire::Fetch::ITEM_RECORDS || request.item() == wire::Fetch::ITEM_ARRAYS) {
    demanded_at_ = now;
  }
  switch (request.item()) {
    case wire::Fetch::ITEM_RECORDS: verdict = GiveFromLog(answer); break;
    case wire::Fetch::ITEM_ARRAYS: {
      THRESHER_ASSIGN_OR_RETURN(verdict, GiveArrays(answer));
      break;
    }
    case wire::Fetch::ITEM_BULK:
    case wire::Fetch::ITEM_STEP: verdict = GiveSnapshot(question.payload, answer, now); break;
    case wire::Fetch::ITEM_RELEASE: snapshots_.erase(request.key()); return std::nullopt;
    default: break;
  }
  request.set_verdict(verdict);
  return answer;
}

void Donor::Expire(absl::Time now) {
  std::erase_if(snapshots_, [&](const auto& each) {
    return now - each.second.asked_at > (each.second.want ? kWantMemory : kMemory);
  });
}

bool Donor::InDemand(absl::Time now) const { return now - demanded_at_ <= kMemory; }

bool Donor::IsAsked(absl::Time now) const { return now - asked_at_ <= kMemory; }

uint64_t Donor::NextWanted() const {
  const auto is_made = [](const auto& each) { return each.second.bytes.has_value(); };
  if (std::ranges::count_if(snapshots_, is_made) >= most_snapshots_) return 0;
  for (const auto& [key, snapshot] : snapshots_) {
    if (FindWant(key) != nullptr) return key;
  }
  return 0;
}

const Donor::Want* Donor::FindWant(uint64_t key) const {
  const auto found = snapshots_.find(key);
  if (found == snapshots_.end()) return nullptr;
  const std::optional<Want>& want = found->second.want;
  const Position& own = result_log_.applied();
  return want && own.history != 0 && want->least_step <= own.step ? &*want : nullptr;
}

void Donor::Offer(uint64_t key, std::optional<ByteSource> bytes) {
  const auto found = snapshots_.find(key);
  if (found == snapshots_.end()) return;
  found->second.want.reset();
  found->second.bytes = std::move(bytes);
}

Verdict Donor::GiveFromLog(Message& answer) const {
  const Position from = FromWire(answer.header.fetch().position());
  if (from == result_log_.head() || from.round > result_log_.head().round) {
    return wire::Fetch::VERDICT_NOT_YET;
  }
  const Record* first = result_log_.Find(from.round);
  if (first == nullptr || first->before != from) return wire::Fetch::VERDICT_GONE;
  return GiveRecords([&](uint64_t number) { return result_log_.Find(from.round + number); },
                     answer);
}

absl::StatusOr<Verdict> Donor::GiveArrays(Message& answer) const {
  wire::Fetch& request = *answer.header.mutable_fetch();
  if (arrays_.empty()) return wire::Fetch::VERDICT_GONE;
  if (request.key() > (num_values_ - 1) / kPartValues) return wire::Fetch::VERDICT_GONE;
  const Position& own = result_log_.applied();
  if (own.history == 0 || request.position().step() > own.step ||
      request.position().round() > own.round) {
    return wire::Fetch::VERDICT_NOT_YET;
  }
  const Range values = ValuesOfPart(request.key(), num_values_);
  std::vector<uint8_t> bytes;
  bytes.reserve(kFetchBytes);
  for (const VectorArray& array : arrays_) {
    const uint64_t size_bytes = values.size() * SizeOf(array.type);
    bytes.resize(bytes.size() + size_bytes);
    THRESHER_RETURN_IF_ERROR(
        read_(array.At(values.begin), std::as_writable_bytes(std::span(bytes).last(size_bytes))));
  }
  *request.mutable_position() = ToWire(own);
  answer.SetPayload(Payload(std::move(bytes)));
  return wire::Fetch::VERDICT_GIVEN;
}

Verdict Donor::GiveSnapshot(const Payload& note, Message& answer, absl::Time now) {
  wire::Fetch& request = *answer.header.mutable_fetch();
  if (!snapshots_.contains(request.key())) {
    if (request.offset() > 0 || request.key() == 0) return wire::Fetch::VERDICT_GONE;
    if (snapshots_.size() >= kMostWants) return wire::Fetch::VERDICT_NOT_YET;
    Want want = {request.item(), request.position().step(), {}};
    if (!Parse(note, want.request)) return wire::Fetch::VERDICT_GONE;
    // Only a newcomer asks for all at once, and it needs the records from the snapshot on.
    snapshots_[request.key()].is_for_newcomer = !want.request.limited();
    snapshots_[request.key()].want = std::move(want);
  }
  Snapshot& snapshot = snapshots_.at(request.key());
  snapshot.asked_at = now;
  if (snapshot.is_for_newcomer) demanded_at_ = now;
  if (snapshot.want) return wire::Fetch::VERDICT_NOT_YET;
  if (!snapshot.bytes) return wire::Fetch::VERDICT_GONE;
  const std::optional<Payload> part =
      snapshot.bytes->Read(PartAt(request.offset(), snapshot.bytes->size()));
  if (!part) return wire::Fetch::VERDICT_NOT_YET;
  request.set_size_bytes(snapshot.bytes->size());
  answer.SetPayload(*part);
  return wire::Fetch::VERDICT_GIVEN;
}

}  // namespace thresher
