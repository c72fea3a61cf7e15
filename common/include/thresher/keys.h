// Keys for encrypted connections. docs/reference/security.md says how they are used.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace thresher {

// Both as text, which any option that takes a key accepts in place of a file's path.
struct KeyPair {
  static absl::StatusOr<KeyPair> Generate();

  std::string public_key;
  std::string secret_key;
};

}  // namespace thresher
