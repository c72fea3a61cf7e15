#include <unistd.h>

#include <cstdio>
#include <future>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/commands.h"
#include "cli/watch.h"
#include "common/net/clock.h"
#include "common/status.h"
#include "common/wire/message.h"
#include "hub/job_json.h"
#include "worker/io/inquirer.h"

namespace thresher::cli {
namespace {

using Json = nlohmann::ordered_json;

absl::StatusOr<wire::ShardStatus> Fetch(const Endpoint& endpoint, absl::Duration timeout) {
  return Inquirer(endpoint, timeout).ConnectAndAsk();
}

using Statuses = std::vector<absl::StatusOr<wire::ShardStatus>>;

// Side by side, so that shards that are down cost one timeout in all.
Statuses FetchAll(const std::vector<Endpoint>& shards, const CheckSettings& settings) {
  std::vector<std::future<absl::StatusOr<wire::ShardStatus>>> asked(shards.size());
  std::ranges::transform(shards, asked.begin(), [&](const Endpoint& shard) {
    return std::async(std::launch::async, Fetch, shard, absl::Seconds(settings.timeout_seconds));
  });
  Statuses statuses(shards.size());
  std::ranges::transform(asked, statuses.begin(), [](auto& answer) { return answer.get(); });
  return statuses;
}

JobList JobsOf(const wire::ShardStatus& status) {
  JobList list;
  list.Add(status);
  return list;
}

std::string DescribeMembership(const wire::ShardStatus::Job& job) {
  const wire::MembershipStatus& membership = job.membership();
  const auto or_none = [](const std::string& list) { return list.empty() ? "none" : list; };
  return absl::StrFormat(
      "members %s; %d joining; %d have joined; dropped: %s; %.1f MB transferred",
      or_none(absl::StrJoin(membership.members(), ", ")), membership.joining(), membership.joins(),
      or_none(absl::StrJoin(DropsOf(membership), ", ", absl::PairFormatter(" "))),
      1e-6 * static_cast<double>(job.transferred_bytes()));
}

void PrintJson(const std::string& address, const absl::StatusOr<wire::ShardStatus>& status) {
  Json line = {{"address", address}};
  if (status.ok()) {
    line["release"] = CleanReason(status->release());
    line["jobs"] = Json::array();
    for (const JobList list = JobsOf(*status); const auto& [key, job] : list.jobs())
      line["jobs"].push_back(ToJson(job));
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
  for (const JobList list = JobsOf(*status); const auto& [key, job] : list.jobs()) {
    const std::string awaited =
        DescribeAwaited(job.waiting()) + CleanReason(job.membership().waiting());
    absl::PrintF(
        "  %-24s %-16s %7d %-10s %9s %8s  %s\n", CleanReason(job.name()),
        job.run().empty() ? "-" : CleanReason(job.run()), job.world_size(),
        job.deserted() ? "-" : CleanReason(job.method()),
        job.started() ? absl::StrCat(job.step()) : "-",
        job.started() && !job.deserted() ? absl::StrFormat("%.3g%%", 100 * job.density()) : "-",
        awaited.empty() ? "-" : awaited);
    absl::PrintF("%s", DrawProgress(job, "    "));
    if (job.has_membership()) absl::PrintF("    %s\n", DescribeMembership(job));
    absl::PrintF("%s", DrawMembers(job, "    "));
  }
}

// Returns how many shards did not answer.
size_t PrintAll(const std::vector<Endpoint>& shards, const Statuses& statuses, bool json) {
  size_t num_failed = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    (json ? PrintJson : PrintTable)(shards[i].address.ToString(), statuses[i]);
    num_failed += statuses[i].ok() ? 0U : 1U;
  }
  return num_failed;
}

// Returns once nobody reads the output.
void Watch(const std::vector<Endpoint>& shards, const StatusSettings& settings) {
  const char* const fresh_page = isatty(STDOUT_FILENO) == 1 ? "\x1b[H\x1b[J" : "\n";
  JobList before;
  for (absl::Time last = MonotonicNow();;) {
    const absl::Time start = MonotonicNow();
    const Statuses statuses = FetchAll(shards, settings.check);
    JobList now;
    std::string faults;
    for (size_t i = 0; i < shards.size(); ++i) {
      statuses[i].ok() ? now.Add(*statuses[i])
                       : absl::StrAppend(&faults, shards[i].address.ToString(), ": ",
                                         statuses[i].status().message(), "\n");
    }
    if (settings.check.json) {
      PrintAll(shards, statuses, /*json=*/true);
    } else {
      const std::string page =
          absl::StrFormat("%s%s, %d shards\n%s%s", fresh_page,
                          absl::FormatTime("%T", absl::Now(), absl::LocalTimeZone()), shards.size(),
                          faults, DrawJobs(before, now, start - last));
      absl::PrintF("%s", page);  // In one piece, also where the output is unbuffered.
    }
    before = std::move(now);
    last = start;
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) return;
    absl::SleepFor(start + absl::Seconds(settings.interval_seconds) - MonotonicNow());
  }
}

}  // namespace

absl::Status ShowStatus(const StatusSettings& settings) {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Endpoint> shards, EndpointsOf(settings.check.access));
  if (settings.watch) {
    Watch(shards, settings);
    return absl::OkStatus();
  }
  const size_t num_failed = PrintAll(shards, FetchAll(shards, settings.check), settings.check.json);
  if (num_failed == 0) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("%d of %d shards did not answer", num_failed, shards.size()));
}

}  // namespace thresher::cli
