// Tells the user how far a long transfer has got.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "common/log.h"

namespace thresher {

// Logs the first report, one every few seconds, and the one that says that all is done.
class ProgressLog {
 public:
  ProgressLog(Log log, std::string what) : log_(std::move(log)), what_(std::move(what)) {}

  void Report(uint64_t done_bytes, uint64_t size_bytes, absl::Time now, bool last = false) {
    if (size_bytes == 0 || (!last && now < next_)) return;
    next_ = now + absl::Seconds(5);
    log_.Info(absl::StrFormat("%s: %.1f of %.1f MB", what_, 1e-6 * static_cast<double>(done_bytes),
                              1e-6 * static_cast<double>(size_bytes)));
  }

 private:
  Log log_;
  std::string what_;
  absl::Time next_ = absl::InfinitePast();
};

}  // namespace thresher
