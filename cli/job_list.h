// What shards say of their jobs, with the parts of each job joined.
#pragma once

#include <map>
#include <string>
#include <tuple>

#include "proto/wire.pb.h"

namespace thresher::cli {

class JobList {
 public:
  // A run that has started, and one that is still gathering under the same names, stay apart.
  using Key = std::tuple<std::string, std::string, bool>;

  // Joins the shard's slices with each other, and with those of the shards added before.
  void Add(const wire::ShardStatus& shard);

  const std::map<Key, wire::ShardStatus::Job>& jobs() const { return jobs_; }

 private:
  std::map<Key, wire::ShardStatus::Job> jobs_;
};

}  // namespace thresher::cli
