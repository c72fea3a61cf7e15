// Text as people and their editors write it.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace thresher {

inline absl::string_view WithoutByteOrderMark(absl::string_view text) {
  return absl::StripPrefix(text, "\xef\xbb\xbf");
}

// A file of under 2 GiB as UTF-8. It is that already, unless a byte-order mark says otherwise.
// Bytes that are no character become U+FFFD.
std::string DecodeFile(absl::string_view bytes);

// `text` with replace(bytes) for all that could steer a terminal or hide in a message: bytes that
// are not UTF-8, and characters that leave no mark, other than the plain space.
std::string ReplaceInvisible(absl::string_view text,
                             absl::FunctionRef<std::string(absl::string_view)> replace);

inline constexpr absl::string_view kUrlScheme = "thresher://";
// `text` with the keys of each URL in it left out. A user may have put one in the wrong option.
std::string WithoutUrlKeys(absl::string_view text);

}  // namespace thresher
