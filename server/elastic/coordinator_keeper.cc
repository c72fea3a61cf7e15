// The part of Coordinator that deals with a job's keeper and its other followers.
#include <algorithm>

#include "common/job/limits.h"
#include "server/elastic/coordinator.h"

namespace thresher {
namespace {

// The end goes ahead without a keeper that has fetched nothing for this long.
constexpr absl::Duration kLongestStall = absl::Seconds(30);

}  // namespace

void Coordinator::TakeKeeper(uint64_t keeper, const wire::KeeperStatus& status) {
  if (status.fetched_bytes() != kept_.fetched_bytes()) keeper_stalled_ = absl::ZeroDuration();
  const bool news =
      keeper != keeper_ || FromWire(status.position()) != FromWire(kept_.position()) ||
      status.writing() != kept_.writing() || status.current() != kept_.current() ||
      status.refusal() != kept_.refusal() || status.final_weights() != kept_.final_weights();
  keeper_ = keeper;
  kept_ = status;
  if (!news) return;
  changed_ |= !running_;
  Settle();
}

void Coordinator::RemoveKeeper() {
  if (keeper_ != 0) TakeKeeper(0, {});
}

wire::FollowUpdate Coordinator::ForFollowers() const {
  const View view = Look();
  wire::FollowUpdate update;
  *update.mutable_head() = ToWire(view.head);
  update.set_job(running_ ? running_->job() : view.job);
  update.set_running(running_ || !view.done.empty());
  if (AreAllDone(view)) update.set_final_weights(view.final_weights);
  // Without a keeper, those who hold the final weights leave before anyone could fetch them.
  if (!view.done.empty() && (keeper_ == 0 || !AreAllDone(view))) return update;
  for (const uint64_t donor : view.done.empty() ? view.donors : view.done) {
    if (donor != keeper_ && update.donors_size() < kMaxListedRanks) update.add_donors(donor);
  }
  return update;
}

bool Coordinator::LacksKeeper() const {
  return keeper_ == 0 && std::ranges::any_of(candidates_, [](const auto& entry) {
           return entry.second.status.expects_keeper();
         });
}

// False if the chosen job has a live member. The keeper then sets its own job aside.
bool Coordinator::KeeperHasName(uint64_t chosen) const {
  if (kept_job() == 0 || running_) return false;
  return std::ranges::none_of(candidates_, [&](const auto& entry) {
    const bool is_live = members_.contains(entry.first) &&
                         entry.second.status.contact() == wire::MemberStatus::CONTACT_CURRENT;
    return is_live && chosen != 0 && entry.second.job() == chosen;
  });
}

bool Coordinator::KeeperHasEnd(const View& view) const {
  return kept_.final_weights() != 0 && kept_job() == view.job;
}

bool Coordinator::EndAwaitsKeeper(const View& view) const {
  if (keeper_stalled_ > kLongestStall) return false;
  return KeeperHasEnd(view) ? kept_.writing() : keeper_ != 0 || LacksKeeper();
}

bool Coordinator::KeeperRefuses() const {
  return !kept_.refusal().empty() && !running_ && members_.empty();
}

void Coordinator::OfferEnd(const Candidate& candidate, wire::RosterUpdate& update) const {
  if (LacksKeeper()) return update.set_waiting(Obstacle({}));
  // The shard that it has yet to reach may have a keeper.
  if (keeper_ == 0 && candidate.status.cut_off()) return update.set_waiting("all of its shards");
  const bool can_take =
      (candidate.job() == 0 || candidate.job() == kept_job()) &&
      (candidate.position().IsBehind(FromWire(kept_.position())) || candidate.status.fetching());
  if (!memory_.end || kept_.final_weights() != memory_.end->final_weights || !can_take) {
    return update.set_rejection(wire::RosterUpdate::REJECTION_FINISHED);
  }
  update.clear_running();
  *update.mutable_head() = kept_.position();
  update.add_donors(keeper_);
  update.set_keeper(keeper_);
}

}  // namespace thresher
