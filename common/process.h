// Telling a forked child from the process that made an object.
#pragma once

#include <unistd.h>

namespace thresher {

// Threads and ZeroMQ contexts do not survive fork(). A child may neither use nor destroy them.
class OwningProcess {
 public:
  bool IsThisOne() const { return getpid() == pid_; }

 private:
  pid_t pid_ = getpid();
};

}  // namespace thresher
