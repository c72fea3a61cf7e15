// Text as people and their editors write it.
#pragma once

#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace thresher {

inline absl::string_view WithoutByteOrderMark(absl::string_view text) {
  return absl::StripPrefix(text, "\xef\xbb\xbf");
}

}  // namespace thresher
