#include <filesystem>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/safetensors.h"
#include "common/faults.h"
#include "common/status.h"
#include "worker/io/follower.h"
#include "worker/replica/model_tensors.h"
#include "worker/state/replace_file.h"

namespace thresher::cli {
namespace {

absl::Status WriteModel(Mirror& mirror, FILE* file) {
  const Config& config = mirror.config();
  std::vector<SavedTensor> tensors;
  std::vector<uint8_t> room;
  for (size_t tensor = 0; tensor < config.layout.tensors().size(); ++tensor) {
    tensors.push_back(
        {&Trained(config, tensor), [&, tensor] { return mirror.Weights(tensor, room); }});
  }
  const std::map<uint32_t, Payload> untrained = mirror.TakeTensors();
  for (uint32_t number = 0; number < NumUntrained(config); ++number) {
    const wire::ModelTensor& form = Untrained(config, number);
    if (const auto found = untrained.find(number); found != untrained.end()) {
      tensors.push_back({&form, [found] { return found->second.bytes(); }});
    } else if (!form.keys().empty()) {
      Log(nullptr).Warn(absl::StrCat("the file lacks ", Quote(form.keys(0)),
                                     ", which is of a kind that it cannot hold"));
    }
  }
  // Hugging Face's loaders refuse a file without a format.
  return WriteSafetensors(
      file, std::move(tensors),
      {{"format", "pt"}, {"job", config.job}, {"step", absl::StrCat(mirror.position().trained)}});
}

}  // namespace

absl::Status Pull(const PullSettings& settings) {
  std::error_code error;
  const std::filesystem::file_status there = std::filesystem::status(settings.out, error);
  if (settings.out.empty() || (exists(there) && !is_regular_file(there))) {
    return Invalid("out is %s; expected the name of a file, such as model.safetensors",
                   Quote(settings.out));
  }
  ClientOptions options;
  options.servers = {settings.access.servers};
  options.key = settings.access.key;
  options.server_keys = settings.access.server_keys;
  options.job = settings.job;
  options.run = settings.run;
  options.timeout = absl::Seconds(settings.timeout_seconds);
  THRESHER_ASSIGN_OR_RETURN(const std::unique_ptr<Follower> follower, Follower::Connect(options));
  const std::string& job = follower->config().job;
  uint64_t step = 0;
  // The file is opened first, so that a wrong path costs no transfer.
  const absl::Status status = ReplaceFile(settings.out, [&](FILE* file) {
    follower->Start({.once = true});
    THRESHER_ASSIGN_OR_RETURN(const bool has_model, follower->Refresh([&](Mirror& mirror) {
      step = mirror.position().trained;
      return WriteModel(mirror, file);
    }));
    return has_model ? absl::OkStatus()
                     : absl::NotFoundError(absl::StrCat(
                           "job ", Quote(job), " has gone, and no keeper holds its model"));
  });
  THRESHER_RETURN_IF_ERROR(CauseOf(status).cause == Cause::kSystem
                               ? WithContext(status, "cannot write " + Quote(settings.out))
                               : status);
  if (settings.json) {
    const nlohmann::ordered_json line = {{"job", job},
                                         {"step", step},
                                         {"finished", follower->finished()},
                                         {"received_bytes", follower->received_bytes()}};
    absl::PrintF("%s\n", line.dump());
  } else {
    absl::PrintF("%s has the %sweights of job %s, of step %d.\n", Quote(settings.out),
                 follower->finished() ? "final " : "", Quote(job), step);
  }
  return absl::OkStatus();
}

}  // namespace thresher::cli
