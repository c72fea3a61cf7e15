// The process that thresher runs in.
#pragma once

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

namespace thresher {

// Each connection takes a descriptor, and the usual soft limit is 1024. Returns the new limit.
inline uint64_t RaiseOpenFileLimit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  const rlimit raised = {files.rlim_max, files.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : files.rlim_cur;
}

inline bool IsOutOfDescriptors() {
  const int spare = eventfd(0, EFD_CLOEXEC);
  if (spare < 0) return errno == EMFILE || errno == ENFILE;
  close(spare);
  return false;
}

// Set on threads that thresher has started. Nothing of the program's runs there.
inline thread_local bool on_own_thread = false;

// Threads and ZeroMQ contexts do not survive fork(). A child may neither use nor destroy them.
class OwningProcess {
 public:
  bool IsThisOne() const { return getpid() == pid_; }

 private:
  pid_t pid_ = getpid();
};

}  // namespace thresher
