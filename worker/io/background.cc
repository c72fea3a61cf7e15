#include "worker/io/background.h"

#include <array>
#include <chrono>
#include <vector>

#include "common/net/sockets.h"
#include "common/process.h"

namespace thresher {
namespace {

constexpr std::chrono::milliseconds kInterruptInterval(100);

// Set on the thread of a task.
thread_local const std::atomic<bool>* task_interrupted = nullptr;

}  // namespace

Bell::Bell(zmq::context_t& context, const std::string& name)
    : receiver_(context, zmq::socket_type::pair), sender_(context, zmq::socket_type::pair) {
  sender_.set(zmq::sockopt::linger, 0);
  receiver_.bind("inproc://" + name);
  sender_.connect("inproc://" + name);
}

void Bell::Ring() {
  std::array<zmq::message_t, 1> ring;
  TrySend(sender_, ring);
}

void Bell::Silence() {
  for (std::vector<zmq::message_t> ring; TryReceive(receiver_, ring);) continue;
}

std::function<bool()> Background::Shield(std::function<bool()> interrupted) {
  if (!interrupted) return nullptr;
  return [own = std::move(interrupted)] {
    return task_interrupted != nullptr ? task_interrupted->load() : own();
  };
}

void Background::Run(std::function<void()> task) {
  recalled_ = interrupted_ = false;
  task_ = std::async(std::launch::async, [this, run = std::move(task)] {
    BlockSignals();
    on_own_thread = true;
    task_interrupted = &interrupted_;
    run();
  });
}

bool Background::Recall(const std::function<bool()>& interrupted) {
  if (!task_.valid()) return false;
  recalled_ = true;
  bell_.Ring();
  while (task_.wait_for(kInterruptInterval) != std::future_status::ready) {
    if (!interrupted_ && interrupted && interrupted()) interrupted_ = true;
  }
  bell_.Silence();
  task_.get();
  return interrupted_;
}

}  // namespace thresher
