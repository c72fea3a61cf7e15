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

// Writes the weights while they arrive, so that the disk's time does not add to the link's.
class ModelFile {
 public:
  // `config` and `file` outlive this.
  static absl::StatusOr<ModelFile> Create(const Config& config, FILE* file) {
    std::vector<const wire::ModelTensor*> forms;
    for (size_t tensor = 0; tensor < config.layout.tensors().size(); ++tensor) {
      forms.push_back(&Trained(config, tensor));
    }
    for (uint32_t number = 0; number < NumUntrained(config); ++number) {
      const wire::ModelTensor& form = Untrained(config, number);
      if (!form.dtype().empty()) {
        forms.push_back(&form);
      } else if (!form.keys().empty()) {
        Log(nullptr).Warn(absl::StrCat("the file lacks ", Quote(form.keys(0)),
                                       ", which is of a kind that it cannot hold"));
      }
    }
    // Hugging Face's loaders refuse a file without a format.
    THRESHER_ASSIGN_OR_RETURN(
        SafetensorsWriter writer,
        SafetensorsWriter::Create(file, std::move(forms), {{"format", "pt"}, {"job", config.job}}));
    return ModelFile(config, std::move(writer));
  }

  absl::Status WriteWhatHasCome(const Mirror& mirror) {
    const auto [transfer, bytes] = mirror.ArrivingWeights();
    if (std::exchange(transfer_, transfer) != transfer) tensor_ = begin_ = written_ = 0;
    while (tensor_ < config_->layout.tensors().size() && written_ < bytes.size()) {
      const wire::ModelTensor& form = Trained(*config_, tensor_);
      const uint64_t end = std::min<uint64_t>(bytes.size(), begin_ + form.size_bytes());
      THRESHER_RETURN_IF_ERROR(
          writer_.Write(form, bytes.subspan(begin_, end - begin_), written_ - begin_));
      written_ = end;
      if (end < begin_ + form.size_bytes()) break;
      begin_ = end;
      ++tensor_;
    }
    return absl::OkStatus();
  }

  // Once the mirror is ready.
  absl::Status Finish(Mirror& mirror) {
    // The file is laid out already. The follower's own check would let a frozen tensor's shape, or
    // any tensor's type, change.
    const auto text = &wire::ModelTensor::SerializeAsString;
    if (!std::ranges::equal(config_->spec.replication().model(),
                            mirror.config().spec.replication().model(), {}, text, text)) {
      return Precondition("it has begun anew with another model");
    }
    THRESHER_RETURN_IF_ERROR(WriteWhatHasCome(mirror));
    for (std::vector<uint8_t> room; tensor_ < config_->layout.tensors().size(); ++tensor_) {
      THRESHER_RETURN_IF_ERROR(
          writer_.Write(Trained(*config_, tensor_), mirror.Weights(tensor_, room)));
    }
    for (const auto& [number, bytes] : mirror.TakeTensors()) {
      const wire::ModelTensor& form = Untrained(*config_, number);
      if (form.keys().empty() || form.dtype().empty()) continue;
      if (bytes.size() != form.size_bytes()) {
        return Precondition("tensor %s has changed its size since the job began",
                            Quote(form.keys(0)));
      }
      THRESHER_RETURN_IF_ERROR(writer_.Write(form, bytes.bytes()));
    }
    return writer_.Finish(mirror.position().trained);
  }

 private:
  ModelFile(const Config& config, SafetensorsWriter writer)
      : config_(&config), writer_(std::move(writer)) {}

  const Config* config_;
  SafetensorsWriter writer_;
  uint64_t transfer_ = 0;
  // In that transfer's weights: the tensor that is arriving, where it begins, and what is written.
  size_t tensor_ = 0;
  uint64_t begin_ = 0;
  uint64_t written_ = 0;
};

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
    THRESHER_ASSIGN_OR_RETURN(ModelFile model, ModelFile::Create(follower->config(), file));
    const auto finish = [&](Mirror& mirror) {
      step = mirror.position().trained;
      return model.Finish(mirror);
    };
    follower->Start({.once = true});
    THRESHER_ASSIGN_OR_RETURN(
        const bool has_model,
        follower->Refresh(finish, std::bind_front(&ModelFile::WriteWhatHasCome, &model)));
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
