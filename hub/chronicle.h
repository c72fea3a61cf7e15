// How each job of a hub has gone, for its page.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/job/logged.h"
#include "common/log.h"
#include "proto/hub.pb.h"

namespace thresher {

// Its size is bounded: a long run's points are thinned, and only the latest events and the latest
// of the jobs that are over stay. Thread-safe.
class Chronicle {
 public:
  // Reads what an earlier hub has saved in the directory.
  Chronicle(std::string directory, Log log);

  // About once a second.
  void NoteStatus(const wire::ShardStatus& status, absl::Time now);
  // As in ServerHooks.
  void NoteMember(const std::string& job, uint32_t member, wire::Drop why, absl::Time now);

  // The page's jobs.json.
  std::string Render(absl::Time now);
  // Writes what has changed. One thread at a time calls it.
  void Save();

 private:
  using Key = std::pair<std::string, std::string>;  // The name and the run.
  struct Job {
    wire::JobHistory history;
    bool has_workers = false;  // As this process has last seen it.
    // Since the last point.
    LoggedMeans logged;
    absl::Time counted_from;
    uint64_t bytes = 0;
  };

  static void Update(Job& job, const wire::ShardStatus::Job& status, absl::Time now);
  static void AddPoint(Job& job, absl::Time now);
  static void NoteStop(Job& job, absl::Time now);
  // For a job that has workers, or has just lost its last.
  void TakeEvents(const std::string& name, Job& job, bool has_workers, absl::Time now);
  void DropOldest();
  std::string PathOf(const Key& key) const;

  const std::string directory_;
  const Log log_;
  std::mutex mutex_;
  std::map<Key, Job> jobs_;
  std::multimap<std::string, wire::JobHistory::Event> events_;  // By name, until the next status.
  std::set<Key> changed_;
  bool is_failing_ = false;  // Only for Save.
};

}  // namespace thresher
