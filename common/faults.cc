#include "common/faults.h"

#include <string>
#include <utility>

#include "absl/strings/cord.h"

namespace thresher {
namespace {

constexpr absl::string_view kPayloadType = "type.googleapis.com/thresher.wire.Fault";

// Null for a number that stands for no cause.
const char* FindName(Cause cause) {
  switch (cause) {
    case Cause::kUnknown: return "unknown";
    case Cause::kInvalidArgument: return "invalid_argument";
    case Cause::kMisuse: return "misuse";
    case Cause::kInterrupted: return "interrupted";
    case Cause::kSystem: return "system";
    case Cause::kBadState: return "bad_state";
    case Cause::kRankAbsent: return "rank_absent";
    case Cause::kRankLate: return "rank_late";
    case Cause::kRankLost: return "rank_lost";
    case Cause::kRankFailed: return "rank_failed";
    case Cause::kRankClosed: return "rank_closed";
    case Cause::kRankTaken: return "rank_taken";
    case Cause::kRankRestarted: return "rank_restarted";
    case Cause::kMismatch: return "mismatch";
    case Cause::kShardUnreachable: return "shard_unreachable";
    case Cause::kShardSlow: return "shard_slow";
    case Cause::kKeyRefused: return "key_refused";
    case Cause::kLimit: return "limit";
    case Cause::kProtocol: return "protocol";
    case Cause::kJobFinished: return "job_finished";
    case Cause::kNoSuchJob: return "no_such_job";
  }
  return nullptr;
}

Cause CauseOfCode(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kOk: return Cause::kUnknown;
    case absl::StatusCode::kInvalidArgument: return Cause::kInvalidArgument;
    case absl::StatusCode::kFailedPrecondition: return Cause::kMisuse;
    case absl::StatusCode::kCancelled: return Cause::kInterrupted;
    case absl::StatusCode::kDataLoss: return Cause::kBadState;
    case absl::StatusCode::kResourceExhausted: return Cause::kLimit;
    default: return Cause::kSystem;
  }
}

}  // namespace

Fault CauseOf(const absl::Status& status) {
  return AttachedFault(status).value_or(Fault{CauseOfCode(status.code())});
}

const char* NameOf(Cause cause) {
  const char* name = FindName(cause);
  return name != nullptr ? name : FindName(Cause::kUnknown);
}

absl::Status Blame(absl::Status error, const Fault& fault) {
  if (!error.ok()) error.SetPayload(kPayloadType, absl::Cord(ToWire(fault).SerializeAsString()));
  return error;
}

absl::Status BlameRank(absl::Status error, Cause cause, uint32_t rank) {
  return Blame(std::move(error), {cause, static_cast<int>(rank)});
}

absl::Status BlameSender(absl::Status error, size_t rank) {
  if (!absl::IsInvalidArgument(error)) return error;
  return BlameRank(std::move(error), Cause::kProtocol, static_cast<uint32_t>(rank));
}

std::optional<Fault> AttachedFault(const absl::Status& error) {
  const auto payload = error.GetPayload(kPayloadType);
  wire::Fault fault;
  if (!payload || !fault.ParseFromString(std::string(*payload))) return std::nullopt;
  return FromWire(fault);
}

wire::Fault ToWire(const Fault& fault) {
  wire::Fault sent;
  sent.set_cause(static_cast<uint32_t>(fault.cause));
  if (fault.rank) sent.set_rank(*fault.rank);
  if (fault.shard) sent.set_shard(*fault.shard);
  return sent;
}

Fault FromWire(const wire::Fault& fault) {
  Fault read;
  const auto cause = static_cast<Cause>(fault.cause());
  if (fault.cause() <= UINT8_MAX && FindName(cause) != nullptr) read.cause = cause;
  if (fault.rank_if_any_case() == wire::Fault::kRank) read.rank = fault.rank();
  if (fault.shard_if_any_case() == wire::Fault::kShard) read.shard = fault.shard();
  return read;
}

}  // namespace thresher
