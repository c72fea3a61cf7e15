#include "absl/strings/ascii.h"
#include "cli/commands.h"
#include "cli/inquiry.h"
#include "common/job/job_spec.h"
#include "common/status.h"

namespace thresher::cli {

absl::Status Forget(const ForgetSettings& settings) {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Endpoint> shards, EndpointsOf(settings.access));
  const std::string job(absl::StripAsciiWhitespace(settings.job));
  if (job.empty()) return Invalid("job is empty; expected a name");
  THRESHER_RETURN_IF_ERROR(ValidateName("job", job));
  bool forgotten = false;
  for (const Endpoint& shard : shards) {
    Inquirer inquirer(shard, absl::Seconds(settings.timeout_seconds));
    const LinkStage stage = inquirer.Connect();
    const absl::StatusOr<wire::ShardStatus> status =
        stage == LinkStage::kUp ? inquirer.Ask(job) : absl::UnavailableError(shard.Diagnose(stage));
    THRESHER_RETURN_IF_ERROR(WithContext(status.status(), shard.address.ToString()));
    forgotten |= status->forgotten();
  }
  if (!forgotten)
    return absl::NotFoundError(absl::StrCat("no job named ", Quote(job), " has finished"));
  absl::PrintF("The name %s can be used again.\n", Quote(job));
  return absl::OkStatus();
}

}  // namespace thresher::cli
