#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/inquiry.h"
#include "common/message.h"
#include "common/status.h"

namespace thresher::cli {
namespace {

using Json = nlohmann::ordered_json;

absl::StatusOr<wire::ShardStatus> Fetch(const Endpoint& endpoint, absl::Duration timeout) {
  Inquirer inquirer(endpoint, timeout);
  const LinkStage stage = inquirer.Connect();
  if (stage != LinkStage::kUp) return absl::UnavailableError(endpoint.Diagnose(stage));
  return inquirer.Ask();
}

Json ToJson(const wire::ShardStatus::Job& job) {
  const auto ranks = [](const auto& list) { return std::vector(list.begin(), list.end()); };
  const wire::Waiting& waiting = job.waiting();
  return {{"name", CleanReason(job.name())},
          {"run", CleanReason(job.run())},
          {"started", job.started()},
          {"workers", job.world_size()},
          {"method", CleanReason(job.method())},
          {"step", job.step()},
          {"density", job.density()},
          {"not_joined", ranks(waiting.absent())},
          {"late", ranks(waiting.late())},
          {"disconnected", ranks(waiting.disconnected())},
          {"unlisted", waiting.unlisted()}};
}

void PrintJson(const std::string& address, const absl::StatusOr<wire::ShardStatus>& status) {
  Json line = {{"address", address}};
  if (status.ok()) {
    line["release"] = CleanReason(status->release());
    line["jobs"] = Json::array();
    for (const wire::ShardStatus::Job& job : status->jobs()) line["jobs"].push_back(ToJson(job));
  } else {
    line["error"] = std::string(status.status().message());
  }
  absl::PrintF("%s\n", line.dump());
}

void PrintTable(const std::string& address, const absl::StatusOr<wire::ShardStatus>& status) {
  if (!status.ok()) {
    absl::PrintF("%s: %s\n", address, status.status().message());
    return;
  }
  absl::PrintF("%s: thresher %s%s\n", address, CleanReason(status->release()),
               status->jobs().empty() ? ", no jobs" : "");
  if (status->jobs().empty()) return;
  absl::PrintF("  %-24s %-16s %7s %-10s %9s %8s  %s\n", "job", "run", "workers", "method", "step",
               "density", "waiting for");
  for (const wire::ShardStatus::Job& job : status->jobs()) {
    const std::string awaited = DescribeAwaited(job.waiting());
    absl::PrintF("  %-24s %-16s %7d %-10s %9s %8s  %s\n", CleanReason(job.name()),
                 job.run().empty() ? "-" : CleanReason(job.run()), job.world_size(),
                 CleanReason(job.method()), job.started() ? absl::StrCat(job.step()) : "-",
                 job.started() ? absl::StrFormat("%.3g%%", 100 * job.density()) : "-",
                 awaited.empty() ? "-" : awaited);
  }
}

}  // namespace

absl::Status ShowStatus(const CheckSettings& settings) {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Endpoint> shards, EndpointsOf(settings.access));
  size_t num_failed = 0;
  for (const Endpoint& shard : shards) {
    const absl::StatusOr<wire::ShardStatus> status =
        Fetch(shard, absl::Seconds(settings.timeout_seconds));
    (settings.json ? PrintJson : PrintTable)(shard.address.ToString(), status);
    num_failed += status.ok() ? 0U : 1U;
  }
  if (num_failed == 0) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("%d of %d shards did not answer", num_failed, shards.size()));
}

}  // namespace thresher::cli
