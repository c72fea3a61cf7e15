// The live view of `thresher status --watch`.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "cli/job_list.h"

namespace thresher::cli {

// Rates are taken between `before` and `now`, which lie `elapsed` apart.
std::string DrawJobs(const JobList& before, const JobList& now, absl::Duration elapsed);

// A line for each replica that the job's status has figures of, which begins with `indent`.
std::string DrawMembers(const wire::ShardStatus::Job& job, absl::string_view indent);

}  // namespace thresher::cli
