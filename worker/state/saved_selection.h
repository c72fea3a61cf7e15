// The selection for a replica's next exchange, as a checkpoint holds it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/job_spec.h"
#include "common/wire/coded_list.h"

namespace thresher {

// Takes a list for each shard. For no lists it gives no bytes.
std::string SaveSelection(std::span<const CodedList> lists, const JobShape& shape);

// Gives no lists if they are of no use to this job, as when it has other shards.
absl::StatusOr<std::vector<CodedList>> LoadSelection(const std::string& bytes,
                                                     const JobShape& shape);

}  // namespace thresher
