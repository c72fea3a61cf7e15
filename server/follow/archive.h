// What a shard needs of the keeper beside it. hub/ has the keeper itself.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/shard_events.h"

namespace thresher {

// The shard's thread makes the calls, so they must be quick.
class Archive {
 public:
  struct Entry {
    JobId job;
    std::string run;
    wire::KeptFigures figures;
  };

  virtual ~Archive() = default;

  // Several times a second while the job has workers here, or else followers. The keeper then
  // connects to the job's shards. With workers there is a `spec`, in which this shard has that
  // place.
  virtual void Attend(const JobId& job, const std::string& run,
                      const std::shared_ptr<const wire::JobSpec>& spec, uint32_t shard) = 0;
  virtual std::vector<Entry> List() = 0;
  virtual absl::Status Remove(const JobId& job, const std::string& run) = 0;
};

}  // namespace thresher
