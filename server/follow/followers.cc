#include "server/follow/followers.h"

#include <algorithm>

#include "common/job/limits.h"
#include "common/status.h"

namespace thresher {
namespace {

// A keeper can be busy for some seconds with a large model.
constexpr absl::Duration kLongestSilence = absl::Seconds(20);

// A follower gets the model, and not the optimizer or whatever else a program hands to newcomers.
bool IsAboutModel(const Message& question) {
  wire::SnapshotRequest request;
  return Parse(question.payload, request) && !request.program();
}

}  // namespace

Followers::Followers(const Budget& budget, Outbox& outbox)
    : outbox_(outbox),
      fetch_share_(budget.ForAnotherJob()),
      fetch_limit_(2 * std::min(budget.job_limit_bytes() / 4, kMaxFetchBytesHeld)),
      feed_(budget.ForAnotherJob()) {}

bool Followers::Knows(uint64_t follower, const PeerId& peer) const {
  const auto found = followers_.find(follower);
  return found != followers_.end() && found->second.peer == peer;
}

const Followers::Keeper* Followers::KeeperOf(const std::shared_ptr<const wire::JobSpec>& spec) {
  return keeper_ && spec_seen_by_keeper_ == SpecOf(spec).hash ? &*keeper_ : nullptr;
}

absl::Status Followers::TakeFollow(const PeerId& peer, const Message& follow) {
  const uint64_t id = follow.header.follower();
  const wire::Follow& said = follow.header.follow();
  const bool is_keeper = keeper_ && keeper_->id == id;
  if (is_keeper && !said.has_keeper()) return Invalid("that follower is the job's keeper");
  if (!said.has_keeper() && !followers_.contains(id) && followers_.size() >= kMaxFollowers) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("a job has at most %d followers", kMaxFollowers));
  }
  followers_[id] = {
      peer, said.has_cursor() ? std::optional(said.cursor().round()) : std::nullopt, {}};
  if (!said.has_keeper()) return absl::OkStatus();
  if (!is_keeper) RemoveKeeper();
  keeper_ = {id, said.keeper()};
  spec_seen_by_keeper_ = said.spec();
  if (follow.payload.size() == 0) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(Payload spec, fetch_share_.Keep(follow.payload));
  kept_spec_ = Spec::Of(std::move(spec));
  return absl::OkStatus();
}

void Followers::Answer(const wire::Header& follow, const std::optional<FollowedJob>& job) {
  Message reply;
  wire::FollowUpdate& update = *reply.header.mutable_follow_update();
  const bool to_keeper = follow.follow().has_keeper();
  const Spec* spec = to_keeper ? nullptr : &kept_spec_;
  // A keeper may still be here from an elastic job of the same name. It must not see a fixed one.
  const bool is_fixed = job && !job->spec->has_elasticity();
  if (job && !(is_fixed && to_keeper)) {
    leads_ = true;
    update = job->update;
    const std::optional<Position> fed = feed_.head();
    if (fed && update.running() && fed->round > update.head().round()) {
      *update.mutable_head() = ToWire({.round = fed->round,
                                       .history = fed->history,
                                       .job = update.job(),
                                       .trained = fed->trained});
    }
    // Workers that the keeper refuses are about to leave, and may have another model.
    if (to_keeper || is_fixed || !keeper_ || keeper_->status.refusal().empty()) {
      spec = &SpecOf(job->spec);
      if (keeper_ && !is_fixed && keeper_->status.refusal().empty()) kept_spec_ = {};
    }
  }
  if (keeper_ && !to_keeper && !is_fixed) PointToKeeper(*spec, update);
  update.set_serial(follow.follow().serial());
  update.set_wants_spec(to_keeper && !job && kept_spec_.hash == 0);
  if (spec != nullptr) update.set_spec(spec->hash);
  if (spec != nullptr && spec->hash != follow.follow().spec()) {
    // A follower that does not read must not make the shard queue one copy after another.
    const absl::StatusOr<Charge> charge = fetch_limit_.Take(spec->bytes.size());
    if (charge.ok()) reply.SetPayload(spec->bytes.Holding(*charge));
  }
  Send(follow.follower(), reply, nullptr);
}

void Followers::PointToKeeper(const Spec& spec, wire::FollowUpdate& update) const {
  const wire::KeeperStatus& kept = keeper_->status;
  update.set_kept(true);
  update.clear_donors();
  const bool has_spec = &spec == &kept_spec_ || spec_seen_by_keeper_ == spec.hash;
  if (kept.current() && has_spec) update.add_donors(keeper_->id);
  if (!update.running() && kept.position().round() >= update.head().round()) {
    *update.mutable_head() = kept.position();
    update.set_job(kept.position().job());
  }
  update.set_final_weights(kept.final_weights());
}

void Followers::Remove(uint64_t follower) {
  followers_.erase(follower);
  if (keeper_ && keeper_->id == follower) {
    keeper_.reset();
    kept_spec_ = {};
  }
  if (followers_.empty()) feed_.Clear();
}

void Followers::RemoveKeeper() {
  if (keeper_) Remove(keeper_->id);
}

void Followers::Age(absl::Duration elapsed) {
  uint64_t needed = UINT64_MAX;
  for (auto next = followers_.begin(); next != followers_.end();) {
    auto& [id, follower] = *next++;
    follower.silence += elapsed;
    const bool quiet = follower.silence > kLongestHeartbeatGap;
    if (follower.silence > kLongestSilence || (quiet && !outbox_.IsConnected(follower.peer))) {
      Remove(uint64_t{id});
    } else {
      needed = std::min(needed, follower.round.value_or(needed));
    }
  }
  feed_.DropBefore(needed);
}

// What does not fit is dropped, and the asker tries again more slowly.
uint64_t Followers::PassOn(uint64_t sender, const Message& request, Membership* workers) {
  const wire::Fetch& given = request.header.fetch();
  const bool is_question = given.verdict() == wire::Fetch::VERDICT_ASKED;
  const bool to_shard = given.worker() == kTheShard;
  const bool only_follows = followers_.contains(sender) && (!keeper_ || keeper_->id != sender);
  if (is_question ? only_follows && !IsAboutModel(request) : to_shard || only_follows) return 0;
  Message passed;
  wire::Fetch& fetch = *passed.header.mutable_fetch() = given;
  if (to_shard) {
    fetch.set_verdict(feed_.Give(leads_, passed));
  } else {
    fetch.set_worker(sender);
    passed.SetPayload(request.payload);
  }
  const uint64_t size_bytes = kFetchOverheadBytes + given.ByteSizeLong() + passed.payload.size();
  const absl::StatusOr<Charge> allowed = fetch_limit_.Take(size_bytes);
  const absl::StatusOr<Charge> charge = allowed.ok() ? fetch_share_.Take(size_bytes) : allowed;
  if (!charge.ok()) return 0;
  passed.SetPayload(passed.payload.Holding(*allowed).Holding(*charge));
  if (Send(to_shard ? sender : given.worker(), passed, workers)) {
    return to_shard ? 0 : request.payload.size();
  }
  if (!is_question) return 0;
  Message bounced;
  *bounced.header.mutable_fetch() = given;
  bounced.header.mutable_fetch()->set_verdict(wire::Fetch::VERDICT_ABSENT);
  Send(sender, bounced, workers);
  return 0;
}

Followers::Spec Followers::Spec::Of(Payload bytes) {
  const uint64_t hash = HashText({bytes.bytes().begin(), bytes.bytes().end()});
  return {hash | 1, std::move(bytes)};
}

const Followers::Spec& Followers::SpecOf(const std::shared_ptr<const wire::JobSpec>& spec) {
  if (live_source_.lock() != spec) live_spec_ = Spec::Of(Serialise(*spec));
  live_source_ = spec;
  return live_spec_;
}

// A follower cannot get a worker's messages by taking its number.
bool Followers::Send(uint64_t receiver, const Message& message, Membership* workers) {
  if (workers != nullptr && workers->Knows(receiver)) return workers->Send(receiver, message);
  const auto found = followers_.find(receiver);
  return found != followers_.end() && outbox_.Send(found->second.peer, message);
}

}  // namespace thresher
