// The live view of `thresher status --watch`.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "cli/job_list.h"

namespace thresher::cli {

// Rates are taken between `before` and `now`, which lie `elapsed` apart.
std::string DrawJobs(const JobList& before, const JobList& now, absl::Duration elapsed);

// Lines for what the job has logged, for its end, and for what is kept of it. Each begins with
// `indent`.
std::string DrawProgress(const wire::ShardStatus::Job& job, absl::string_view indent);

// A line for each replica that the job's status has figures of, which begins with `indent`.
std::string DrawMembers(const wire::ShardStatus::Job& job, absl::string_view indent);

}  // namespace thresher::cli
