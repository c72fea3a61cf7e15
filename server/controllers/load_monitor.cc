#include "server/controllers/load_monitor.h"

#include <algorithm>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "common/values.h"

namespace thresher {
namespace {

bool IsConsistent(const wire::LoadReport& report, uint64_t partition_size) {
  const auto& keys = report.magnitudes();
  const auto& positions = report.positions();
  return report.load() <= partition_size && report.candidates() <= partition_size &&
         report.nonzero_candidates() <= report.candidates() &&
         keys.size() <= int{kMaxReportQuantiles} && positions.size() <= int{kMaxReportQuantiles} &&
         static_cast<uint64_t>(keys.size()) <= report.candidates() &&
         std::all_of(keys.begin(), keys.end(), [](uint32_t key) { return key <= kLargestKey; }) &&
         positions.empty() == (report.nonzero_candidates() == 0) &&
         std::is_sorted(positions.begin(), positions.end()) &&
         (positions.empty() || *positions.rbegin() < partition_size);
}

}  // namespace

LoadMonitor::LoadMonitor(const JobShape& shape, uint64_t step) : shape_(shape), step_(step) {
  loads_.reports.resize(shape.world_size());
}

absl::Status LoadMonitor::Add(uint32_t rank, const wire::LoadReport& report) {
  const Assignment assignment = FromWire(report.assignment());
  THRESHER_RETURN_IF_ERROR(Validate(assignment, shape_.num_grains()));
  if (!IsConsistent(report, assignment.partition.size())) {
    return Invalid("its load report does not fit a partition of %d values",
                   assignment.partition.size());
  }
  loads_.reports[shape_.OwnedPartition(rank, step_)] = report;
  return absl::OkStatus();
}

absl::StatusOr<Loads> LoadMonitor::Finish() && {
  const uint32_t n = shape_.world_size();
  Plan& plan = loads_.plan;
  plan = {loads_.reports[0].assignment().threshold(), {0}};
  if (!shape_.partitioned()) plan.bounds.push_back(shape_.num_grains());
  for (uint32_t p = 0; p < n; ++p) {
    const Assignment echoed = FromWire(loads_.reports[p].assignment());
    if (shape_.partitioned()) {
      plan.bounds.push_back(p + 1 == n ? shape_.num_grains() : echoed.partition.end);
    }
    const Assignment expected = plan.ForPartition(p);
    if (echoed != expected) {
      const uint32_t rank = (p + n - shape_.OwnedPartition(0, step_)) % n;
      const absl::Status error = Precondition(
          "ranks disagree on the plan: rank %d has threshold %g and partition [%d, %d), where the "
          "others imply %g and [%d, %d); load every rank's state from the same checkpoint",
          rank, echoed.threshold, echoed.partition.begin, echoed.partition.end, expected.threshold,
          expected.partition.begin, expected.partition.end);
      return BlameRank(error, Cause::kMismatch, rank);
    }
  }
  return std::move(loads_);
}

}  // namespace thresher
