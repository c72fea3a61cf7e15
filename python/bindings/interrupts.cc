#include "python/bindings/interrupts.h"

#include <atomic>
#include <csignal>

namespace thresher::python {
namespace {

// Taking the GIL can cost a switch interval, which a quick step should not pay.
constexpr std::chrono::milliseconds kCheckInterval(50);

// A signal handler can reach nothing but globals. The last two are guarded by the GIL.
std::atomic<uint32_t> num_sigints = 0;
int num_sigint_watchers = 0;
struct sigaction python_action;

void CountSigint(int signal) {
  ++num_sigints;
  python_action.sa_handler(signal);
}

}  // namespace

InterruptWatcher::InterruptWatcher(Watch watch) : watch_(watch), sigints_before_(num_sigints) {
  if (watch_ != Watch::kSigint) return;
  if (num_sigint_watchers == 0) {
    sigaction(SIGINT, nullptr, &python_action);
    if ((python_action.sa_flags & SA_SIGINFO) != 0 || python_action.sa_handler == SIG_DFL ||
        python_action.sa_handler == SIG_IGN) {
      watch_ = Watch::kNothing;  // Native code has replaced Python's handler.
      return;
    }
    struct sigaction counting = python_action;
    counting.sa_handler = CountSigint;
    sigaction(SIGINT, &counting, nullptr);
  }
  ++num_sigint_watchers;
}

InterruptWatcher::~InterruptWatcher() {
  if (watch_ == Watch::kSigint && --num_sigint_watchers == 0) {
    sigaction(SIGINT, &python_action, nullptr);
  }
}

bool InterruptWatcher::Interrupted() {
  if (watch_ != Watch::kHandlers) return watch_ == Watch::kSigint && num_sigints != sigints_before_;
  const auto now = std::chrono::steady_clock::now();
  if (now - last_check_ < kCheckInterval) return false;
  last_check_ = now;
  const nanobind::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) raised_.emplace();
  return raised_.has_value();
}

void InterruptWatcher::Rethrow() {
  if (raised_) throw nanobind::python_error(*std::move(raised_));
}

}  // namespace thresher::python
