#include "server/io/closed_in_children.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace thresher {
namespace {

// Each fork holds the mutex, so that the child sees a whole list.
struct List {
  std::mutex mutex;
  std::vector<int> descriptors;
};

List& TheList() {
  static List* const kList = [] {
    const auto in_child = [] {
      for (const int descriptor : TheList().descriptors) close(descriptor);
      TheList().descriptors.clear();
      TheList().mutex.unlock();
    };
    pthread_atfork([] { TheList().mutex.lock(); }, [] { TheList().mutex.unlock(); }, in_child);
    return new List;  // Servers may outlive static objects.
  }();
  return *kList;
}

}  // namespace

ClosedInChildren::ClosedInChildren(int descriptor) : descriptor_(descriptor) {
  const std::lock_guard lock(TheList().mutex);
  TheList().descriptors.push_back(descriptor);
}

ClosedInChildren::~ClosedInChildren() {
  const std::lock_guard lock(TheList().mutex);
  std::erase(TheList().descriptors, descriptor_);
}

}  // namespace thresher
