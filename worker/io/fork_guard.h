// Keeps a forked child away from a client or a replica, whose threads and sockets it does not have.
#pragma once

#include <exception>
#include <string>

#include "common/process.h"
#include "common/status.h"
#include "worker/io/driver.h"

namespace thresher {

// Owns the driver, and gives it only to the process that has made it.
class ForkGuard {
 public:
  // `kind` names the owner in errors. Throws zmq::error_t.
  ForkGuard(std::unique_ptr<Worker> worker, const char* kind)
      : kind_(kind), driver_(std::move(worker)) {}

  absl::StatusOr<Driver*> driver() {
    if (owner_.IsThisOne()) return &driver_;
    return Precondition("a %s cannot be used in a forked child; create a new one there", kind_);
  }
  // See Driver::With.
  template <typename Call>
  std::invoke_result_t<Call, Worker&> WithWorker(Call call,
                                                 Stopwatch::Phase phase = Stopwatch::kCompute) {
    THRESHER_RETURN_IF_ERROR(driver().status());
    return driver_.With(call, phase);
  }
  // For what a child may read too.
  const Driver& view() const { return driver_; }
  const Config& config() const { return driver_.worker().config(); }

  void NoteFailure(const std::string& reason) {
    WithWorker([&](Worker& worker) { return worker.NoteFailure(reason); }).IgnoreError();
  }
  void Close() {
    if (owner_.IsThisOne()) driver_.Close();
  }

  // Deletes an object of a derived class, unless this is a child.
  template <typename Derived>
  static void Delete(Derived* owner) {
    if (std::uncaught_exceptions() > 0) owner->NoteFailure("it has thrown an exception");
    if (owner->owner_.IsThisOne()) delete owner;
  }

 private:
  const char* const kind_;
  const OwningProcess owner_;
  Driver driver_;
};

}  // namespace thresher
