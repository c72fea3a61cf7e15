#include "common/status.h"

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "common/text.h"

namespace thresher {

absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  absl::Status wider(status.code(), absl::StrCat(context, ": ", status.message()));
  status.ForEachPayload(
      [&](absl::string_view type, const absl::Cord& payload) { wider.SetPayload(type, payload); });
  return wider;
}

std::string Quote(absl::string_view text) {
  const std::string escaped =
      absl::StrReplaceAll(WithoutUrlKeys(text), {{"\\", "\\\\"}, {"'", "\\'"}});
  return absl::StrCat("'", ReplaceInvisible(escaped, absl::CHexEscape), "'");
}

}  // namespace thresher
