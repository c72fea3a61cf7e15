// Keeps a copy of a job's model up to date, for `thresher pull` and Python's `follow`.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/status/statusor.h"
#include "common/log.h"
#include "thresher/options.h"
#include "worker/follow/mirror.h"
#include "worker/io/follower_link.h"

namespace thresher {

// A thread of its own fetches the model, and then the job's results. One other thread makes the
// calls.
class Follower {
 public:
  // Finds the job, or says that there is none. Of the options it takes the shards and the keys,
  // `job`, `run`, `timeout`, `interrupted` and `logger`. Without a `run`, any will do if there is
  // only one.
  static absl::StatusOr<std::unique_ptr<Follower>> Connect(const ClientOptions& given);
  ~Follower();

  // As it was at first. Only its options can change, and never its model.
  const Config& config() const { return *config_; }
  // Begins to fetch the model.
  void Start(Mirror::Options options);

  // Waits until the copy is whole, and for a moment more if that brings it up to date. Then calls
  // `read`, while the copy holds still. Returns false, without that call, if the job has gone while
  // the copy was not whole. `timeout` counts only the time in which nothing comes. `watch`
  // is called again and again until the copy is whole.
  absl::StatusOr<bool> Refresh(
      absl::FunctionRef<absl::Status(Mirror&)> read,
      absl::FunctionRef<absl::Status(const Mirror&)> watch = [](const Mirror&) {
        return absl::OkStatus();
      });
  // Whether the last call has read the weights that the job has ended with.
  bool finished() const { return finished_; }
  uint64_t received_bytes() const;

 private:
  Follower(const ClientOptions& options, std::vector<Endpoint> servers,
           Subscription::Target target);

  void Run();
  absl::Status Turn();
  // Calls `is_over` under the lock until it says so.
  absl::Status Await(absl::FunctionRef<bool(absl::Time)> is_over);
  absl::Status TimedOut() const;

  const Log log_;
  const absl::Duration timeout_;
  const std::function<bool()> interrupted_;
  std::optional<Config> config_;
  bool finished_ = false;
  FollowerLink link_;  // Only for the thread.

  mutable std::mutex mutex_;
  Subscription subscription_;
  uint64_t spec_hash_ = 0;  // Of the one that `mirror_` is for.
  std::optional<Mirror::Options> options_;
  std::optional<Mirror> mirror_;
  absl::Status failure_;

  std::atomic<int> num_waiting_ = 0;  // For the lock, which the thread would otherwise keep.
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace thresher
