// A job's journal in a keeper's directory, written in the background.
#pragma once

#include <cstdint>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "hub/keeper/journal.h"
#include "hub/keeper/kept_job.h"

namespace thresher {

// Keeps a directory's files within a limit. Thread-safe.
class Room {
 public:
  Room(std::string directory, uint64_t limit_bytes)
      : directory_(std::move(directory)), limit_bytes_(limit_bytes) {}

  const std::string& directory() const { return directory_; }
  // For bytes that are not yet in a file with its final name. They count until the result is gone,
  // which this outlives.
  absl::StatusOr<std::shared_ptr<void>> Take(uint64_t size_bytes);

 private:
  const std::string directory_;
  const uint64_t limit_bytes_;
  std::mutex mutex_;
  uint64_t taken_bytes_ = 0;
};

// The journal grows to twice the state's size, and is then written anew beside itself.
class JobDisk final : public Disk {
 public:
  // `room` outlives this.
  JobDisk(Journal journal, Room& room) : journal_(std::move(journal)), room_(room) {}

  absl::StatusOr<std::unique_ptr<KeptState>> Read() override;
  void Write(const KeptState& state, KeptState::Changes changes) override;
  std::optional<absl::Status> TakeOutcome() override;
  ByteSource::Reader CopyWeights(const KeptState& state) override;
  bool busy() override;
  absl::StatusOr<std::string> SetAside() override;
  // Until it is not busy.
  void Wait();

 private:
  struct Copy;

  absl::Status WriteNow(const KeptState& state, const KeptState::Changes& changes);

  Journal journal_;
  Room& room_;
  std::list<std::weak_ptr<Copy>> copies_;
  std::list<std::future<void>> copying_;
  std::future<absl::Status> writing_;
};

}  // namespace thresher
