// Lets Ctrl-C end a blocked call.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <cstdint>
#include <optional>

namespace thresher::python {

enum class Watch {
  kNothing,
  // On the main thread: runs Python's signal handlers, and stops if one raises.
  kHandlers,
  // On a thread that the main thread is waiting for, where Python runs no handlers.
  kSigint,
};

// Lives for one call. Construct and destroy it with the GIL held.
class InterruptWatcher {
 public:
  explicit InterruptWatcher(Watch watch);
  ~InterruptWatcher();
  InterruptWatcher(const InterruptWatcher&) = delete;
  InterruptWatcher& operator=(const InterruptWatcher&) = delete;

  // Without the GIL.
  bool Interrupted();
  // With the GIL: raises what a handler raised.
  void Rethrow();

 private:
  Watch watch_;
  uint32_t sigints_before_;
  std::chrono::steady_clock::time_point last_check_ = std::chrono::steady_clock::now();
  std::optional<nanobind::python_error> raised_;
};

}  // namespace thresher::python
