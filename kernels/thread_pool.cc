#include "kernels/thread_pool.h"

namespace thresher {

ThreadPool::ThreadPool(size_t size) {
  for (size_t member = 1; member < size; ++member) {
    threads_.emplace_back([this, member] { Serve(member); });
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Run(size_t count, absl::FunctionRef<void(size_t)> task) {
  if (count == 1) return task(0);
  {
    const std::lock_guard lock(mutex_);
    task_ = &task;
    count_ = count;
    running_ = count - 1;
    ++generation_;
  }
  work_.notify_all();
  task(0);
  std::unique_lock lock(mutex_);
  done_.wait(lock, [&] { return running_ == 0; });
}

void ThreadPool::Serve(size_t member) {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = 0;; seen = generation_) {
    work_.wait(lock, [&] { return stopping_ || generation_ != seen; });
    if (stopping_) return;
    if (member >= count_) continue;
    const absl::FunctionRef<void(size_t)> task = *task_;
    lock.unlock();
    task(member);
    lock.lock();
    if (--running_ == 0) done_.notify_one();
  }
}

}  // namespace thresher
