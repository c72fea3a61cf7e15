#include "server/applicant.h"

#include <climits>

#include "common/job_spec.h"
#include "common/status.h"
#include "server/controllers/controller.h"

namespace thresher {

absl::StatusOr<Applicant> Applicant::FromHello(PeerId peer, const Message& hello, absl::Time now) {
  const wire::Header& header = hello.header;
  THRESHER_RETURN_IF_ERROR(ValidateName("job", header.job()));
  THRESHER_RETURN_IF_ERROR(ValidateName("run", header.run()));
  auto spec = std::make_shared<wire::JobSpec>();
  const std::span<const uint8_t> bytes = hello.payload.bytes();
  if (bytes.size() > INT_MAX ||
      !spec->ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return Invalid("the payload of Hello is not a job description");
  }
  THRESHER_RETURN_IF_ERROR(Validate(*spec));
  THRESHER_RETURN_IF_ERROR(MakeController(*spec).status());
  if (header.rank() >= spec->world_size()) {
    return Invalid("rank is %d, but world_size is %d", header.rank(), spec->world_size());
  }
  if (header.hello().shard() >= static_cast<uint32_t>(spec->servers_size())) {
    return Invalid("shard is %d, but servers lists %d", header.hello().shard(),
                   spec->servers_size());
  }
  return Applicant{.peer = std::move(peer),
                   .rank = header.rank(),
                   .shard = header.hello().shard(),
                   .incarnation = header.hello().incarnation(),
                   .cohort = header.hello().cohort(),
                   .round = header.round(),
                   .spec = std::move(spec),
                   .arrived = now};
}

absl::Status Applicant::CheckShard(uint32_t known_as) const {
  if (known_as == shard) return absl::OkStatus();
  const auto name = [&](uint32_t place) {
    const auto i = static_cast<int>(place);
    return i < spec->servers_size() ? Quote(spec->servers(i)) : absl::StrCat("shard ", i);
  };
  return Precondition("servers lists one shard twice, as %s and as %s", name(known_as),
                      name(shard));
}

}  // namespace thresher
