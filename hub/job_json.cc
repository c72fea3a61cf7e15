#include "hub/job_json.h"

#include <algorithm>

#include "common/job/position.h"
#include "common/wire/message.h"

namespace thresher {
namespace {

using Json = nlohmann::ordered_json;

Json ToJson(const wire::MembershipStatus& membership) {
  return {{"members", std::vector(membership.members().begin(), membership.members().end())},
          {"min_workers", membership.min_workers()},
          {"joining", membership.joining()},
          {"joins", membership.joins()},
          {"drops", DropsOf(membership)},
          {"waiting_for", CleanReason(membership.waiting())}};
}

Json MembersOf(const wire::ShardStatus::Job& job) {
  const auto or_null = [](float figure) { return figure > 0 ? Json(figure) : Json(); };
  Json all = Json::array();
  for (const wire::MemberFigures& member : job.members()) {
    all.push_back({{"host", CleanReason(member.host())},
                   {"share", member.share()},
                   {"steps_per_second", or_null(member.steps_per_second())},
                   {"megabits", or_null(member.megabits())}});
  }
  return all;
}

Json ToJson(const wire::KeptFigures& kept) {
  return {{"step", kept.step()},
          {"finished", kept.finished()},
          {"size_bytes", kept.size_bytes()},
          {"error", CleanReason(kept.error())}};
}

}  // namespace

Json ToJson(const wire::ShardStatus::Job& job) {
  const auto list = [](const auto& all) { return std::vector(all.begin(), all.end()); };
  const wire::Waiting& waiting = job.waiting();
  return {{"name", CleanReason(job.name())},
          {"run", CleanReason(job.run())},
          {"started", job.started()},
          {"state", StateOf(job)},
          {"workers", job.world_size()},
          {"slices", std::max(1U, job.num_slices())},
          {"method", CleanReason(job.method())},
          {"step", job.step()},
          {"density", job.density()},
          {"target_density", job.target_density()},
          {"received_bytes", job.received_bytes()},
          {"sent_bytes", job.sent_bytes()},
          {"loads", list(job.loads())},
          {"ranks", MembersOf(job)},
          {"not_joined", list(waiting.absent())},
          {"late", list(waiting.late())},
          {"disconnected", list(waiting.disconnected())},
          {"unlisted", waiting.unlisted()},
          {"transferred_bytes", job.transferred_bytes()},
          {"elastic", job.has_membership() ? ToJson(job.membership()) : Json()},
          {"logged", ToJson(job.logged())},
          {"followers", job.followers()},
          {"kept", job.has_kept() ? ToJson(job.kept()) : Json()}};
}

Json ToJson(const google::protobuf::RepeatedPtrField<wire::Logged>& logged) {
  Json all = Json::object();
  for (const wire::Logged& each : logged) all[CleanReason(each.name())] = each.mean();
  return all;
}

const char* StateOf(const wire::ShardStatus::Job& job) {
  if (job.finished()) return "finished";
  if (job.deserted()) return "stopped";
  return job.started() && job.membership().waiting().empty() ? "running" : "waiting";
}

std::map<std::string, uint64_t> DropsOf(const wire::MembershipStatus& membership) {
  std::map<std::string, uint64_t> drops;
  for (int why = 0; why < std::min(membership.drops_size(), int{wire::Drop_ARRAYSIZE}); ++why) {
    if (membership.drops(why) > 0)
      drops[NameOf(static_cast<wire::Drop>(why))] = membership.drops(why);
  }
  return drops;
}

}  // namespace thresher
