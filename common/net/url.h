// The shards and the keys in one value: thresher://KEYS@host:port,host:port. It holds a secret, and
// no error repeats any of it.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace thresher {

// How a client reaches its shards. The fields are as the options of the same names.
struct Access {
  // Takes a URL as it was pasted: with quotes, blanks, line breaks or the whole `export` line.
  static absl::StatusOr<Access> FromUrl(absl::string_view url);
  absl::StatusOr<std::string> ToUrl() const;

  std::string servers;
  std::string key;
  std::string server_keys;
};

// The same as `parts`, unless `url` is given. Fails if both are.
absl::StatusOr<Access> ResolveAccess(const std::string& url, Access parts);

}  // namespace thresher
