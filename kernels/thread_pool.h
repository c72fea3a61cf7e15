// A fixed team of threads that sleep when they have no work.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace thresher {

// One caller at a time. That caller is a member of the team, so a team of 1 starts no thread.
class ThreadPool {
 public:
  explicit ThreadPool(size_t size);
  ~ThreadPool();

  size_t size() const { return threads_.size() + 1; }

  // Runs task(0) to task(count - 1), each on its own thread, and waits. 1 <= count <= size().
  void Run(size_t count, absl::FunctionRef<void(size_t)> task);

 private:
  void Serve(size_t member);

  std::mutex mutex_;  // Guards everything below but threads_.
  std::condition_variable work_;
  std::condition_variable done_;
  const absl::FunctionRef<void(size_t)>* task_ = nullptr;
  size_t count_ = 0;
  size_t running_ = 0;
  uint64_t generation_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace thresher
