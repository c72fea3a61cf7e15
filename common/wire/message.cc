#include "common/wire/message.h"

#include <algorithm>
#include <climits>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/faults.h"
#include "common/job/limits.h"
#include "common/text.h"

namespace thresher {

Message MakeRefusal(const absl::Status& error) {
  Message message;
  wire::Refusal& refusal = *message.header.mutable_refusal();
  refusal.set_code(static_cast<uint32_t>(error.code()));
  refusal.set_reason(CleanReason(error.message()));
  // A shard has no caller of its own: its arguments are messages, and its state is the job's.
  Fault fault = CauseOf(error);
  if (absl::IsInvalidArgument(error)) fault.cause = Cause::kProtocol;
  if (absl::IsFailedPrecondition(error)) fault.cause = Cause::kMismatch;
  *refusal.mutable_fault() = ToWire(AttachedFault(error).value_or(fault));
  return message;
}

absl::Status RefusalError(const wire::Refusal& refusal) {
  const bool known = refusal.code() > 0 &&
                     refusal.code() <= static_cast<uint32_t>(absl::StatusCode::kUnauthenticated);
  const auto code =
      known ? static_cast<absl::StatusCode>(refusal.code()) : absl::StatusCode::kUnknown;
  return Blame({code, CleanReason(refusal.reason())}, FromWire(refusal.fault()));
}

absl::Status DepartureError(uint32_t rank, const wire::Bye& bye) {
  if (bye.error().empty()) {
    return BlameRank(
        absl::AbortedError(absl::StrCat("rank ", rank,
                                        " has closed its client before this step; its program has "
                                        "ended early, or takes fewer steps than the others")),
        Cause::kRankClosed, rank);
  }
  const absl::Status error = absl::AbortedError(
      absl::StrCat("rank ", rank, " has failed (", CleanReason(bye.error()), ")"));
  // A rank that has given up because of another, or of a shard, is not the one at fault.
  const Fault first = FromWire(bye.fault());
  return first.rank || first.shard ? Blame(error, first)
                                   : BlameRank(error, Cause::kRankFailed, rank);
}

std::string CleanReason(absl::string_view text) {
  return ReplaceInvisible(text.substr(0, kMaxReasonBytes), [](absl::string_view) { return "?"; });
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
  std::ignore = message.SerializeWithCachedSizesToArray(bytes.data());
  return Payload(std::move(bytes));
}

bool Parse(const Payload& payload, google::protobuf::MessageLite& message) {
  return payload.size() <= INT_MAX &&
         message.ParseFromArray(payload.bytes().data(), static_cast<int>(payload.size()));
}

}  // namespace thresher
