// What the program around a shard can attach to it.
#pragma once

#include <functional>

#include "server/follow/archive.h"

namespace thresher {

// All are optional, outlive the server, and are called on the shard's thread.
struct ServerHooks {
  Archive* archive = nullptr;
  // Once a second, with the jobs of the client that all keys share.
  std::function<void(const wire::ShardStatus&)> on_status;
  // As a worker becomes a member of an elastic job, with DROP_NONE, and as one leaves any job.
  std::function<void(const JobId&, uint32_t member, wire::Drop)> on_member;
};

}  // namespace thresher
