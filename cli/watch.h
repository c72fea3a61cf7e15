// The live view of `thresher status --watch`.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "cli/job_list.h"

namespace thresher::cli {

// Rates are taken between `before` and `now`, which lie `elapsed` apart.
std::string DrawJobs(const JobList& before, const JobList& now, absl::Duration elapsed);

}  // namespace thresher::cli
