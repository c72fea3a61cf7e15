// Shorthand for making and passing on errors.
#pragma once

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#define THRESHER_RETURN_IF_ERROR(expression)                    \
  do {                                                          \
    if (absl::Status returned = (expression); !returned.ok()) { \
      return returned;                                          \
    }                                                           \
  } while (false)

#define THRESHER_JOIN_EXPANDED(a, b) a##b
#define THRESHER_JOIN(a, b) THRESHER_JOIN_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define THRESHER_ASSIGN_OR_RETURN(target, expression)      \
  auto THRESHER_JOIN(status_or_, __LINE__) = (expression); \
  if (!THRESHER_JOIN(status_or_, __LINE__).ok()) {         \
    return THRESHER_JOIN(status_or_, __LINE__).status();   \
  }                                                        \
  target = *std::move(THRESHER_JOIN(status_or_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace thresher {

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

template <typename... Args>
absl::Status Precondition(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::FailedPreconditionError(absl::StrFormat(format, args...));
}

// Puts "`context`: " before the message of an error, and keeps its cause.
absl::Status WithContext(const absl::Status& status, absl::string_view context);

// Text from a user or a peer, quoted and safe to print. Letters of any script stay as they are, and
// a URL loses its keys.
std::string Quote(absl::string_view text);

}  // namespace thresher
