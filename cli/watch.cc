#include "cli/watch.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/wire/message.h"

namespace thresher::cli {
namespace {

using Job = wire::ShardStatus::Job;

constexpr size_t kWidestBars = 48;

std::string BytesPerSecond(double rate) {
  constexpr std::array kUnits = {"B/s", "kB/s", "MB/s", "GB/s"};
  size_t unit = 0;
  for (; rate >= 999.5 && unit + 1 < kUnits.size(); ++unit) rate /= 1000;
  return absl::StrFormat("%.3g %s", rate, kUnits[unit]);
}

std::string DrawLoads(const Job& job) {
  constexpr std::array kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const std::vector<double> loads(job.loads().begin(), job.loads().end());
  const double heaviest = std::max(1.0, std::ranges::max(loads));
  const double mean = std::reduce(loads.begin(), loads.end()) / static_cast<double>(loads.size());
  const size_t width = (loads.size() + kWidestBars - 1) / kWidestBars;
  std::string bars;
  for (size_t first = 0; first < loads.size(); first += width) {
    const auto group = std::span(loads).subspan(first, std::min(width, loads.size() - first));
    bars += kBars[static_cast<size_t>(7 * std::ranges::max(group) / heaviest)];
  }
  return absl::StrFormat("  loads    %s  heaviest %.2f times the mean\n", bars,
                         mean > 0 ? heaviest / mean : 1);
}

std::string DrawRates(const Job& before, const Job& now, double seconds) {
  // A shard that has restarted counts from 0 again.
  const auto rate = [&](uint64_t (Job::*field)() const) {
    return static_cast<double>((now.*field)() - std::min((now.*field)(), (before.*field)())) /
           seconds;
  };
  const double up = rate(&Job::received_bytes);
  const double down = rate(&Job::sent_bytes);
  const double dense =
      8 * rate(&Job::step) * static_cast<double>(now.shard_size()) * now.world_size();
  const std::string saving =
      dense > 0 && up > 0 ? absl::StrFormat(", 1/%.3g of dense fp32", dense / (up + down)) : "";
  return absl::StrFormat("  pace     %.3g steps/s\n  traffic  %s up, %s down%s\n", rate(&Job::step),
                         BytesPerSecond(up), BytesPerSecond(down), saving);
}

}  // namespace

std::string DrawProgress(const Job& job, absl::string_view indent) {
  std::string text;
  const auto number = [](std::string* out, const wire::Logged& each) {
    absl::StrAppendFormat(out, "%s %.4g", CleanReason(each.name()), each.mean());
  };
  if (!job.logged().empty())
    absl::StrAppend(&text, indent, absl::StrJoin(job.logged(), ", ", number), "\n");
  if (job.finished() || job.deserted()) {
    absl::StrAppend(
        &text, indent,
        job.finished() ? "it has finished\n" : "it has no workers, and resumes with the next\n");
  }
  if (!job.has_kept()) return text;
  const wire::KeptFigures& kept = job.kept();
  absl::StrAppendFormat(&text, "%skept at step %d, in %.1f MB%s%s\n", indent, kept.step(),
                        1e-6 * static_cast<double>(kept.size_bytes()),
                        kept.error().empty() ? "" : "; ", CleanReason(kept.error()));
  return text;
}

std::string DrawMembers(const Job& job, absl::string_view indent) {
  std::string text;
  for (int rank = 0; const wire::MemberFigures& member : job.members()) {
    absl::StrAppendFormat(&text, "%srank %-3d %-20s %3.0f%% of the work", indent, rank++,
                          CleanReason(member.host()), 100 * member.share());
    if (member.steps_per_second() > 0) {
      absl::StrAppendFormat(&text, ", %.3g steps/s", member.steps_per_second());
    }
    if (member.megabits() > 0) absl::StrAppendFormat(&text, ", %.0f Mbit/s", member.megabits());
    text += '\n';
  }
  return text;
}

std::string DrawJobs(const JobList& before, const JobList& now, absl::Duration elapsed) {
  std::string text = now.jobs().empty() ? "\nno jobs\n" : "";
  for (const auto& [key, job] : now.jobs()) {
    if (job.deserted()) {
      absl::StrAppendFormat(&text, "\n%s  step %d\n%s", CleanReason(job.name()), job.step(),
                            DrawProgress(job, "  "));
      continue;
    }
    absl::StrAppendFormat(&text, "\n%s  %s, %d workers%s, %s\n", CleanReason(job.name()),
                          CleanReason(job.method()), job.world_size(),
                          job.num_slices() > 1 ? absl::StrCat(" of ", job.num_slices()) : "",
                          job.started() ? absl::StrCat("step ", job.step()) : "not started");
    if (job.step() > 0) {
      absl::StrAppendFormat(&text, "  density  %.3g%%, for a target of %.3g%%\n",
                            100 * job.density(), 100 * job.target_density());
    }
    if (const auto old = before.jobs().find(key); old != before.jobs().end() && job.started()) {
      text += DrawRates(old->second, job, absl::ToDoubleSeconds(elapsed));
    }
    if (!job.loads().empty()) text += DrawLoads(job);
    text += DrawProgress(job, "  ") + DrawMembers(job, "  ");
    if (const std::string awaited = DescribeAwaited(job.waiting()); !awaited.empty()) {
      absl::StrAppend(&text, "  awaits   ", awaited, "\n");
    }
  }
  return text;
}

}  // namespace thresher::cli
