#include "common/message.h"

#include <algorithm>
#include <climits>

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

void Abridge(wire::Waiting& waiting) {
  for (auto* ranks :
       {waiting.mutable_absent(), waiting.mutable_late(), waiting.mutable_disconnected()}) {
    const int listed = std::min(ranks->size(), kMaxListedRanks);
    waiting.set_unlisted(waiting.unlisted() + static_cast<uint32_t>(ranks->size() - listed));
    ranks->Truncate(listed);
  }
}

std::string DescribeAwaited(const wire::Waiting& waiting) {
  std::vector<std::string> groups;
  const auto add = [&](const auto& ranks, absl::string_view state) {
    if (ranks.empty()) return;
    groups.push_back(absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                                  absl::StrJoin(ranks, ", "), " (", state, ")"));
  };
  add(waiting.absent(), "not joined");
  add(waiting.late(), "connected, nothing sent");
  add(waiting.disconnected(), "disconnected");
  if (waiting.unlisted() > 0) groups.push_back(absl::StrCat("and ", waiting.unlisted(), " more"));
  return absl::StrJoin(groups, ", ");
}

Payload Serialise(const google::protobuf::MessageLite& message) {
  std::vector<uint8_t> bytes(message.ByteSizeLong());
  message.SerializeWithCachedSizesToArray(bytes.data());
  return Payload(std::move(bytes));
}

bool Parse(const Payload& payload, google::protobuf::MessageLite& message) {
  return payload.size() <= INT_MAX &&
         message.ParseFromArray(payload.bytes().data(), static_cast<int>(payload.size()));
}

}  // namespace thresher
