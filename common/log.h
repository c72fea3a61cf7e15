// Logging through spdlog, without its headers in every file.
#pragma once

#include <memory>

#include "absl/strings/string_view.h"

namespace spdlog {
class logger;
}

namespace thresher {

// Writes to standard error. For shards inside a program whose own output matters more.
std::shared_ptr<spdlog::logger> WarningsOnlyLogger();

// Thread-safe.
class Log {
 public:
  // With no `logger`, writes to standard error.
  explicit Log(std::shared_ptr<spdlog::logger> logger);

  void Info(absl::string_view text) const;
  void Warn(absl::string_view text) const;

 private:
  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace thresher
