// Keeps every elastic job of the shard beside it, in a directory.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/log.h"
#include "common/net/endpoint.h"
#include "hub/keeper/job_disk.h"
#include "server/follow/archive.h"
#include "worker/state/replace_file.h"

namespace thresher {

// For a job's files. It is the same in every release.
std::string FileStemOf(const JobId& job, const std::string& run);

// A job that has workers or followers gets a thread, and a copy of its weights in memory. The
// others are only on the disk. Thread-safe.
class Keeper final : public Archive {
 public:
  // Makes the directory if there is none, and locks it. A limit of 0 is half of its file system.
  static absl::StatusOr<std::unique_ptr<Keeper>> Open(const std::string& directory,
                                                      uint64_t limit_bytes, Log log);
  ~Keeper() override;

  // Once its shard is listening at that address. `key` is the shard's own, as in ServerOptions.
  absl::Status Start(const std::string& address, const std::string& key);

  void Attend(const JobId& job, const std::string& run,
              const std::shared_ptr<const wire::JobSpec>& spec, uint32_t shard) override;
  std::vector<Entry> List() override;
  absl::Status Remove(const JobId& job, const std::string& run) override;

 private:
  class Runner;
  using Key = std::pair<JobId, std::string>;
  struct Slot {
    // Of the job's last workers.
    std::vector<std::string> servers;
    uint32_t shard = 0;
    wire::KeptFigures figures;
    std::unique_ptr<Runner> runner;
  };

  Keeper(const std::string& directory, uint64_t limit_bytes, File lock, Log log);

  std::string PathOf(const Key& key) const;
  void FindJobs();
  absl::StatusOr<std::vector<Endpoint>> EndpointsOf(const Slot& slot) const;

  const Log log_;
  const File lock_;
  Room room_;
  std::mutex mutex_;
  std::optional<Endpoint> own_shard_;
  std::map<Key, Slot> slots_;
};

}  // namespace thresher
