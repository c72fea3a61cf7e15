#include "absl/strings/ascii.h"
#include "cli/commands.h"
#include "common/job/job_spec.h"
#include "common/status.h"
#include "worker/io/inquirer.h"

namespace thresher::cli {

absl::Status Forget(const ForgetSettings& settings) {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Endpoint> shards, EndpointsOf(settings.access));
  const std::string job(absl::StripAsciiWhitespace(settings.job));
  if (job.empty()) return Invalid("job is empty; expected a name");
  THRESHER_RETURN_IF_ERROR(ValidateName("job", job));
  wire::Inquiry inquiry;
  inquiry.set_forget(job);
  inquiry.set_unfinished(settings.unfinished);
  bool forgotten = false;
  std::string advice;
  for (const Endpoint& shard : shards) {
    const absl::StatusOr<wire::ShardStatus> status =
        Inquirer(shard, absl::Seconds(settings.timeout_seconds)).ConnectAndAsk(inquiry);
    THRESHER_RETURN_IF_ERROR(WithContext(status.status(), shard.address.ToString()));
    forgotten |= status->forgotten();
    for (const wire::ShardStatus::Job& each : status->jobs()) {
      if (each.name() != job || !each.has_kept()) continue;
      advice =
          each.deserted()
              ? absl::StrFormat("; the keeper holds step %d of one, which --unfinished deletes",
                                each.kept().step())
              : "; one still has workers";
    }
  }
  if (!forgotten)
    return absl::NotFoundError(absl::StrCat("no job named ", Quote(job), " has finished", advice));
  absl::PrintF("The name %s can be used again.\n", Quote(job));
  return absl::OkStatus();
}

}  // namespace thresher::cli
