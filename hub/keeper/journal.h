// The file in which a keeper has one job. docs/internals/files.md gives its layout.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "hub/keeper/kept_state.h"
#include "proto/hub.pb.h"

namespace thresher {

// It begins with a whole state. Each later one is appended as its changes, and counts only once its
// last entry is there. So a write that is cut short at any byte leaves the state before it.
class Journal {
 public:
  struct Summary {
    wire::KeptJobHeader job;
    wire::SnapshotHeader last;
  };
  // Skips over the weights, and so is quick.
  static absl::StatusOr<Summary> Summarise(const std::string& path);

  // `job` lacks the spec, which comes with each state.
  Journal(std::string path, wire::KeptJobHeader job)
      : path_(std::move(path)), job_(std::move(job)) {}

  const std::string& path() const { return path_; }
  // Null if there is no file.
  absl::StatusOr<std::unique_ptr<KeptState>> Read();

  // What Append would add to the disk, or Replace if all has changed.
  static uint64_t BytesOf(const KeptState& state, const KeptState::Changes& changes);
  // Of the states that it has read or written. What follows them in the file is left over.
  uint64_t size_bytes() const { return size_bytes_; }
  // For a state that follows from the last by those changes.
  absl::Status Append(const KeptState& state, const KeptState::Changes& changes);
  absl::Status Replace(const KeptState& state);

 private:
  const std::string path_;
  wire::KeptJobHeader job_;
  uint64_t size_bytes_ = 0;
};

}  // namespace thresher
