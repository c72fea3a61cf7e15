// A shard with a keeper and a page beside it, each if it is asked for.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "thresher/server.h"

namespace thresher {

struct KeepOptions {
  std::string directory = {};  // Empty for no keeper.
  uint64_t limit_bytes = 0;    // 0 is half of that file system.
};

class Hub {
 public:
  // Locks the keeper's directory, so that its other files can be read and written before Start.
  static absl::StatusOr<std::unique_ptr<Hub>> Open(const KeepOptions& options, bool has_page);
  ~Hub();

  absl::Status Start(const ServerOptions& options);
  const Server& server() const;
  // After Start, and only with a keeper and `has_page`. Returns host:port as bound.
  absl::StatusOr<std::string> ServePage(const std::string& listen);
  // Call it every few seconds.
  void SaveHistory();

 private:
  struct Parts;
  explicit Hub(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace thresher
