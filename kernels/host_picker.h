// The part of a back end that makes picks of candidates which are in host memory.
#pragma once

#include <utility>

#include "common/status.h"
#include "kernels/backend.h"
#include "kernels/merge.h"
#include "kernels/top.h"

namespace thresher {

class HostPicker : public Backend {
 public:
  using Backend::Backend;

  absl::Status KeepLargest(const Gradient& gradient, Range range, uint64_t count) final {
    if (found_.size() < count) {
      THRESHER_ASSIGN_OR_RETURN(found_, Top(*this, gradient, range, count));
    }
    found_.KeepLargest(count);
    return absl::OkStatus();
  }

  absl::StatusOr<CandidateSummary> Summarise() final { return thresher::Summarise(found_); }

  absl::StatusOr<std::vector<CodedList>> Deal(const Dealing& dealing) final {
    return thresher::Deal(std::exchange(found_, {}), dealing);
  }

  absl::StatusOr<Candidates> TakeCandidates() final { return std::exchange(found_, {}); }

  absl::Status Merge(const Pairs& a, const Pairs& b, Pairs& sum) final {
    thresher::Merge(a, b, sum);
    return absl::OkStatus();
  }

 protected:
  // For FinishScan to fill.
  Candidates& found() { return found_; }

 private:
  Candidates found_;
};

}  // namespace thresher
