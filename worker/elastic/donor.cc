#include "worker/elastic/donor.h"

#include <algorithm>

#include "common/job/limits.h"
#include "common/status.h"
#include "worker/round/sections.h"

namespace thresher {
namespace {

using Verdict = wire::Fetch::Verdict;

constexpr absl::Duration kMemory = absl::Seconds(15);
// A worker that waits for a snapshot asks again and again, unless it has died.
constexpr absl::Duration kWantMemory = absl::Seconds(3);
constexpr uint64_t kBatchBytes = uint64_t{1} << 20;
// A snapshot can be several times the size of the model.
constexpr int kMostSnapshots = 2;
constexpr size_t kMostWants = 64;

Range PartAt(uint64_t offset, uint64_t size_bytes) {
  offset = std::min(offset, size_bytes);
  return {offset, std::min(size_bytes, offset + kFetchBytes)};
}

}  // namespace

void Donor::Lend(Backend& backend, std::vector<VectorArray> arrays) {
  backend_ = &backend;
  arrays_ = std::move(arrays);
}

absl::StatusOr<std::optional<Message>> Donor::Answer(const Message& question, absl::Time now) {
  Message answer;
  wire::Fetch& request = *answer.header.mutable_fetch() = question.header.fetch();
  Verdict verdict = wire::Fetch::VERDICT_GONE;
  asked_at_ = now;
  switch (request.item()) {
    case wire::Fetch::ITEM_RECORDS: verdict = GiveRecords(answer); break;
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

bool Donor::InDemand(absl::Time now) const { return now - asked_at_ <= kMemory; }

uint64_t Donor::NextWanted() const {
  const auto is_made = [](const auto& each) { return each.second.bytes.has_value(); };
  if (std::ranges::count_if(snapshots_, is_made) >= kMostSnapshots) return 0;
  for (const auto& [key, snapshot] : snapshots_) {
    if (FindWant(key) != nullptr) return key;
  }
  return 0;
}

const Donor::Want* Donor::FindWant(uint64_t key) const {
  const auto found = snapshots_.find(key);
  if (found == snapshots_.end()) return nullptr;
  const std::optional<Want>& want = found->second.want;
  return want && want->least_step <= result_log_.applied().step ? &*want : nullptr;
}

void Donor::Offer(uint64_t key, std::optional<Payload> bytes) {
  const auto found = snapshots_.find(key);
  if (found == snapshots_.end()) return;
  found->second.want.reset();
  found->second.bytes = std::move(bytes);
}

Verdict Donor::GiveRecords(Message& answer) const {
  wire::Fetch& request = *answer.header.mutable_fetch();
  const Position from = FromWire(request.position());
  if (from == result_log_.head() || from.round > result_log_.head().round) {
    return wire::Fetch::VERDICT_NOT_YET;
  }
  const Record* first = result_log_.Find(from.round);
  if (first == nullptr || first->before != from) return wire::Fetch::VERDICT_GONE;
  const Range window = PartAt(request.offset(), UINT64_MAX - kFetchBytes);
  std::vector<uint8_t> bytes;
  uint64_t size_bytes = 0;
  uint64_t count = 0;
  for (; request.key() != 0 ? count < request.key() : size_bytes < kBatchBytes; ++count) {
    const Record* record = result_log_.Find(from.round + count);
    if (record == nullptr) break;
    const std::span<const uint8_t> own = record->bytes.bytes();
    const Range part = Intersect({size_bytes, size_bytes + own.size()}, window);
    if (!part.empty())
      std::ranges::copy(own.subspan(part.begin - size_bytes, part.size()),
                        std::back_inserter(bytes));
    size_bytes += own.size();
  }
  if (count < request.key()) return wire::Fetch::VERDICT_GONE;
  request.set_key(count);
  request.set_size_bytes(size_bytes);
  answer.SetPayload(Payload(std::move(bytes)));
  return wire::Fetch::VERDICT_GIVEN;
}

absl::StatusOr<Verdict> Donor::GiveArrays(Message& answer) const {
  wire::Fetch& request = *answer.header.mutable_fetch();
  if (arrays_.empty()) return wire::Fetch::VERDICT_GONE;
  const uint64_t num_values = backend_->num_grains() * backend_->grain();
  if (request.key() > (num_values - 1) / kPartValues) return wire::Fetch::VERDICT_GONE;
  if (request.position().step() > result_log_.applied().step) return wire::Fetch::VERDICT_NOT_YET;
  const Range values = ValuesOfPart(request.key(), num_values);
  std::vector<uint8_t> bytes;
  bytes.reserve(kFetchBytes);
  for (const VectorArray& array : arrays_) {
    const uint64_t size_bytes = values.size() * SizeOf(array.type);
    bytes.resize(bytes.size() + size_bytes);
    THRESHER_RETURN_IF_ERROR(backend_->Download(
        array.At(values.begin), std::as_writable_bytes(std::span(bytes).last(size_bytes))));
  }
  *request.mutable_position() = ToWire(result_log_.applied());
  answer.SetPayload(Payload(std::move(bytes)));
  return wire::Fetch::VERDICT_GIVEN;
}

Verdict Donor::GiveSnapshot(const Payload& note, Message& answer, absl::Time now) {
  wire::Fetch& request = *answer.header.mutable_fetch();
  if (!snapshots_.contains(request.key())) {
    if (request.offset() > 0 || request.key() == 0) return wire::Fetch::VERDICT_GONE;
    if (snapshots_.size() >= kMostWants) return wire::Fetch::VERDICT_NOT_YET;
    snapshots_[request.key()].want = Want{request.item(), request.position().step(), note};
  }
  Snapshot& snapshot = snapshots_.at(request.key());
  snapshot.asked_at = now;
  if (snapshot.want) return wire::Fetch::VERDICT_NOT_YET;
  if (!snapshot.bytes) return wire::Fetch::VERDICT_GONE;
  const Range part = PartAt(request.offset(), snapshot.bytes->size());
  request.set_size_bytes(snapshot.bytes->size());
  answer.SetPayload(PartOf(*snapshot.bytes, part.begin, part.size()));
  return wire::Fetch::VERDICT_GIVEN;
}

}  // namespace thresher
