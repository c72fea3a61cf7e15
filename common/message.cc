#include "common/message.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/limits.h"

namespace thresher {

Message MakeRefusal(const absl::Status& error) {
  Message message;
  wire::Refusal& refusal = *message.header.mutable_refusal();
  refusal.set_code(static_cast<uint32_t>(error.code()));
  refusal.set_reason(CleanReason(error.message()));
  return message;
}

absl::Status RefusalError(const wire::Refusal& refusal) {
  const bool known = refusal.code() > 0 &&
                     refusal.code() <= static_cast<uint32_t>(absl::StatusCode::kUnauthenticated);
  return {known ? static_cast<absl::StatusCode>(refusal.code()) : absl::StatusCode::kUnknown,
          CleanReason(refusal.reason())};
}

std::string CleanReason(absl::string_view text) {
  std::string clean(text.substr(0, kMaxReasonBytes));
  std::replace_if(clean.begin(), clean.end(), std::not_fn(absl::ascii_isprint), '?');
  return clean;
}

std::string DescribeRanks(std::span<const uint32_t> ranks) {
  const std::span<const uint32_t> named = ranks.first(std::min<size_t>(ranks.size(), 16));
  std::string text = absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                                  absl::StrJoin(named.begin(), named.end(), ", "));
  if (named.size() < ranks.size()) {
    absl::StrAppend(&text, " and ", ranks.size() - named.size(), " more");
  }
  return text;
}

}  // namespace thresher
