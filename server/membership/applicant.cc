#include "server/membership/applicant.h"

#include <algorithm>

#include "common/faults.h"
#include "common/job/job_spec.h"
#include "common/job/limits.h"
#include "common/job/position.h"
#include "common/status.h"
#include "server/controllers/controller.h"

namespace thresher {
namespace {

// A description of nothing but empty tensors takes about this many times its size once parsed.
constexpr uint64_t kParsedGrowth = 32;

}  // namespace

absl::StatusOr<Applicant> Applicant::FromHello(PeerId peer, const Message& hello,
                                               const Budget& budget, absl::Time now) {
  const wire::Header& header = hello.header;
  THRESHER_RETURN_IF_ERROR(ValidateName("job", header.job()));
  THRESHER_RETURN_IF_ERROR(ValidateName("run", header.run()));
  if (hello.payload.size() > kMaxSpecBytes) {
    return Invalid("the job's description has %d bytes; the limit is %d", hello.payload.size(),
                   kMaxSpecBytes);
  }
  const auto charged = std::make_shared<std::pair<Charge, wire::JobSpec>>();
  THRESHER_ASSIGN_OR_RETURN(charged->first, budget.Take(kParsedGrowth * hello.payload.size()));
  std::shared_ptr<wire::JobSpec> spec(charged, &charged->second);
  if (!Parse(hello.payload, *spec)) return Invalid("the payload of Hello is not a job description");
  THRESHER_RETURN_IF_ERROR(Validate(*spec));
  THRESHER_RETURN_IF_ERROR(MakeController(*spec).status());
  const uint64_t roster_id = header.hello().roster_id();
  const uint32_t roster = roster_id == kNoRoster ? kNoRoster : RosterTag(roster_id);
  if (const uint32_t due = spec->has_elasticity() ? roster : 0; header.roster() != due) {
    return Invalid("roster is %d; expected %d", header.roster(), due);
  }
  if (header.rank() >= spec->world_size()) {
    return Invalid("rank is %d, but world_size is %d", header.rank(), spec->world_size());
  }
  if (header.slice() >= std::max(1U, spec->num_slices())) {
    return Invalid("slice is %d, but num_slices is %d", header.slice(), spec->num_slices());
  }
  if (header.hello().shard() >= static_cast<uint32_t>(spec->servers_size())) {
    return Invalid("shard is %d, but servers lists %d", header.hello().shard(),
                   spec->servers_size());
  }
  return Applicant{.peer = std::move(peer),
                   .rank = header.rank(),
                   .shard = header.hello().shard(),
                   .incarnation = header.hello().incarnation(),
                   .roster_id = header.hello().roster_id(),
                   .round = header.round(),
                   .resending = header.hello().resending(),
                   .rows_dealt = header.hello().rows_dealt(),
                   .host = CleanReason(header.hello().host().substr(0, kMaxHostBytes)),
                   .spec = std::move(spec),
                   .arrived = now,
                   .heard_at = now};
}

absl::Status Applicant::CheckShard(uint32_t known_as) const {
  if (known_as == shard) return absl::OkStatus();
  const auto name = [&](uint32_t place) {
    const auto i = static_cast<int>(place);
    return i < spec->servers_size() ? Quote(spec->servers(i)) : absl::StrCat("shard ", i);
  };
  return Blame(
      Precondition("servers lists one shard twice, as %s and as %s", name(known_as), name(shard)),
      {Cause::kInvalidArgument});
}

}  // namespace thresher
