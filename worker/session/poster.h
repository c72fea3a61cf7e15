// A way to send a job's shards messages that belong to no round.
#pragma once

#include <cstdint>

#include "common/wire/message.h"

namespace thresher {

// A worker's Session is one, and so is a follower's Subscription.
class Poster {
 public:
  virtual ~Poster() = default;
  // Sends the message once, if the shard knows the sender.
  virtual void Post(uint32_t shard, Message message) = 0;
  // Whether the shard knows the sender, and has answered of late.
  virtual bool IsUp(uint32_t shard) const = 0;
};

}  // namespace thresher
