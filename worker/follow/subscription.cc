#include "worker/follow/subscription.h"

#include "common/status.h"

namespace thresher {
namespace {

constexpr absl::Duration kInterval = absl::Milliseconds(100);
// A shard's answers wait behind whatever is being fetched, which takes long on a slow link.
constexpr absl::Duration kLongestSilence = absl::Seconds(3);

}  // namespace

Subscription::Subscription(Target target, uint64_t id)
    : target_(std::move(target)),
      id_(id | 2),
      lead_(LeadShard(target_.job, target_.num_shards)),
      heard_at_(target_.num_shards, absl::InfinitePast()) {}

void Subscription::Post(uint32_t shard, Message message) {
  if (IsUp(shard)) Emit(shard, std::move(message));
}

bool Subscription::IsUp(uint32_t shard) const { return now_ - heard_at_[shard] <= kLongestSilence; }

std::optional<uint32_t> Subscription::FirstShardDown() const {
  for (uint32_t shard = 0; shard < target_.num_shards; ++shard) {
    if (!IsUp(shard)) return shard;
  }
  return std::nullopt;
}

absl::Status Subscription::Handle(uint32_t shard, const Message& message, absl::Time now) {
  const wire::Header& header = message.header;
  if (header.has_refusal()) return RefusalError(header.refusal());
  now_ = now;
  if (!IsUp(shard)) fetcher_.Resend(shard);
  heard_at_[shard] = now;
  if (header.has_fetch()) fetcher_.TakeAnswer(message, now);
  if (!header.has_follow_update() || shard != lead_) return absl::OkStatus();
  update_ = header.follow_update();
  if (message.payload.size() == 0) return absl::OkStatus();
  if (!Parse(message.payload, spec_))
    return absl::DataLossError("the job's description is damaged");
  spec_hash_ = update_.spec();
  return absl::OkStatus();
}

void Subscription::Tick(wire::Follow own, absl::FunctionRef<Payload()> payload, absl::Time now) {
  now_ = now;
  // With a keeper as the only donor, it is asked by name.
  fetcher_.Tick(donors(), update_.kept() && !donors().empty() ? donors()[0] : 0, now);
  if (now < next_follow_) return;
  next_follow_ = now + kInterval;
  own.set_serial(++serial_);
  Message follow;
  *follow.header.mutable_follow() = std::move(own);
  for (uint32_t shard = 0; shard < target_.num_shards; ++shard) {
    const bool with_spec = shard == lead_ && update_.wants_spec();
    follow.SetPayload(with_spec ? payload() : Payload());
    Emit(shard, follow);
  }
  update_.clear_wants_spec();
}

uint64_t Subscription::Hurry() {
  next_follow_ = absl::InfinitePast();
  return serial_ + 1;
}

void Subscription::Leave() {
  Message bye;
  bye.header.mutable_bye();
  for (uint32_t shard = 0; shard < target_.num_shards; ++shard) Post(shard, bye);
}

std::span<const uint64_t> Subscription::donors() const {
  if (update() == nullptr) return {};
  return {update_.donors().data(), static_cast<size_t>(update_.donors_size())};
}

const wire::JobSpec* Subscription::spec() const {
  return update() != nullptr && spec_hash_ != 0 && spec_hash_ == update_.spec() ? &spec_ : nullptr;
}

bool Subscription::IsAhead(const Staging& copy) const {
  const Position& own = copy.log().head();
  return own.history != 0 && update_.head().round() > own.round;
}

bool Subscription::HasLost(const Staging& copy) const {
  const Position& own = copy.log().head();
  const wire::Position& head = update_.head();
  if (own.history == 0) return false;
  const bool is_level = head.round() == own.round || update_.final_weights() != 0;
  return copy.stranded() || (is_level && !IsAhead(copy) && head.history() != own.history) ||
         (own.job != 0 && update_.job() != 0 && own.job != update_.job());
}

void Subscription::Feed(Staging& copy) {
  if (donors().empty()) return;
  // The workers of a fixed job keep no records.
  copy.Advance(fetcher_, {.shards = true,
                          .keeper = update_.kept() ? donors()[0] : 0,
                          .workers = !update_.kept() && spec_.has_elasticity(),
                          .job = update_.job(),
                          .wanted = IsAhead(copy)});
}

void Subscription::Restart(Staging& copy) const {
  const bool same_job = copy.log().head().job == update_.job();
  copy.Restart(same_job ? std::min(copy.log().head().round + 1, update_.head().round()) : 0);
}

void Subscription::Emit(uint32_t shard, Message message) {
  message.header.set_job(target_.job);
  message.header.set_run(target_.run);
  message.header.set_client(target_.client);
  message.header.set_follower(id_);
  outbox_.push_back({shard, std::move(message)});
}

}  // namespace thresher
