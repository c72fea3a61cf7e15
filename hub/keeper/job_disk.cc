#include "hub/keeper/job_disk.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>

#include "absl/time/clock.h"
#include "common/status.h"
#include "worker/state/replace_file.h"

namespace thresher {
namespace {

// Further pulls fetch the weights in parts, as followers do.
constexpr size_t kMostCopies = 2;
constexpr uint64_t kValuesAtOnce = uint64_t{1} << 20;
// A small model's journal is not written anew every few seconds.
constexpr uint64_t kLeastGrowthBytes = uint64_t{16} << 20;

template <typename T>
bool IsOver(const std::future<T>& task) {
  return task.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> Room::Take(uint64_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  uint64_t used_bytes = taken_bytes_;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory_, error), end; entry != end;
       entry.increment(error)) {
    const uint64_t size = entry->file_size(error);
    if (!error && entry->path().extension() != ".tmp") used_bytes += size;
  }
  if (used_bytes + size_bytes > limit_bytes_) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the keeper's limit of %.3g GB is reached; raise --keep-bytes, or run "
                        "`thresher forget` for finished jobs",
                        1e-9 * static_cast<double>(limit_bytes_)));
  }
  taken_bytes_ += size_bytes;
  return std::shared_ptr<void>(this, [size_bytes](Room* room) {
    const std::scoped_lock held(room->mutex_);
    room->taken_bytes_ -= size_bytes;
  });
}

// A file without a name, so that a pull takes no memory and sees no later result.
struct JobDisk::Copy {
  void Fill(const KeptState& state) {
    std::vector<uint8_t> bytes;
    for (size_t tensor = 0; tensor < state.config.layout.tensors().size(); ++tensor) {
      const wire::ModelTensor& form = Trained(state.config, tensor);
      for (std::span<const float> rest = state.staging->weights().Tensor(tensor); !rest.empty();) {
        const std::span<const float> values = rest.first(std::min(kValuesAtOnce, rest.size()));
        rest = rest.subspan(values.size());
        bytes.resize(values.size() * ValueBytes(form));
        ToOwnType(form, values, bytes.data());
        if (write(fileno(file.get()), bytes.data(), bytes.size()) != std::ssize(bytes)) return;
        done_bytes += bytes.size();
      }
    }
  }

  bool Read(uint64_t offset, std::span<uint8_t> out) const {
    return offset + out.size() <= done_bytes &&
           pread(fileno(file.get()), out.data(), out.size(), static_cast<off_t>(offset)) ==
               std::ssize(out);
  }

  Position position;
  std::shared_ptr<void> room;
  File file = {nullptr, std::fclose};
  std::atomic<uint64_t> done_bytes = 0;
};

absl::StatusOr<std::unique_ptr<KeptState>> JobDisk::Read() {
  absl::StatusOr<std::unique_ptr<KeptState>> state = journal_.Read();
  if (state.ok()) return state;
  return WithContext(state.status(),
                     absl::StrCat("the keeper cannot read ", Quote(journal_.path())));
}

void JobDisk::Write(const KeptState& state, KeptState::Changes changes) {
  writing_ = std::async(std::launch::async, [this, &state, own = std::move(changes)] {
    return WithContext(WriteNow(state, own),
                       absl::StrCat("the keeper cannot write ", Quote(journal_.path())));
  });
}

std::optional<absl::Status> JobDisk::TakeOutcome() {
  if (!writing_.valid() || !IsOver(writing_)) return std::nullopt;
  return writing_.get();
}

ByteSource::Reader JobDisk::CopyWeights(const KeptState& state) {
  std::erase_if(copies_, [](const std::weak_ptr<Copy>& copy) { return copy.expired(); });
  for (const std::weak_ptr<Copy>& each : copies_) {
    const std::shared_ptr<Copy> copy = each.lock();
    if (copy && copy->position == state.position()) return std::bind_front(&Copy::Read, copy);
  }
  const uint64_t size_bytes = TrainedBytes(state.config);
  const auto copy = std::make_shared<Copy>();
  copy->position = state.position();
  copy->room = room_.Take(size_bytes).value_or(nullptr);
  if (copies_.size() == kMostCopies || !copy->room) return nullptr;
  const std::string path = journal_.path() + ".copy.tmp";
  copy->file = OpenFile(path, "w+be");
  unlink(path.c_str());
  if (!copy->file ||
      posix_fallocate(fileno(copy->file.get()), 0, static_cast<off_t>(size_bytes)) != 0)
    return nullptr;
  copies_.push_back(copy);
  // The task's own pointer goes when it ends.
  copying_.push_back(std::async(std::launch::async, [own = copy, &state]() mutable {
    std::exchange(own, nullptr)->Fill(state);
  }));
  return std::bind_front(&Copy::Read, copy);
}

bool JobDisk::busy() {
  std::erase_if(copying_, IsOver<void>);
  return !copying_.empty() || (writing_.valid() && !IsOver(writing_));
}

absl::StatusOr<std::string> JobDisk::SetAside() {
  const std::string name = absl::StrCat(journal_.path(), ".", absl::ToUnixSeconds(absl::Now()));
  if (std::rename(journal_.path().c_str(), name.c_str()) == 0) return name;
  if (errno == ENOENT) return "";
  return LastSystemError();
}

void JobDisk::Wait() {
  copying_.clear();
  if (writing_.valid()) writing_.wait();
}

absl::Status JobDisk::WriteNow(const KeptState& state, const KeptState::Changes& changes) {
  const uint64_t whole_bytes = Journal::BytesOf(state, {});
  const uint64_t added_bytes = Journal::BytesOf(state, changes);
  if (changes.all || journal_.size_bytes() + added_bytes >
                         whole_bytes + std::max(whole_bytes, kLeastGrowthBytes)) {
    const absl::StatusOr<std::shared_ptr<void>> room = room_.Take(whole_bytes);
    absl::Status status = room.ok() ? journal_.Replace(state) : room.status();
    // Where there is no room for a second copy, there may be some for the changes.
    if (status.ok() || changes.all) return status;
  }
  THRESHER_ASSIGN_OR_RETURN(const std::shared_ptr<void> room, room_.Take(added_bytes));
  return journal_.Append(state, changes);
}

}  // namespace thresher
