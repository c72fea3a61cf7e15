// The sockets, the clock and the thread around a Worker.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>

#include <zmq.hpp>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "common/net/clock.h"
#include "worker/io/background.h"
#include "worker/io/heartbeat_sender.h"
#include "worker/io/transport.h"
#include "worker/replica/machine.h"
#include "worker/step/stopwatch.h"
#include "worker/worker.h"

namespace thresher {

// The caller's thread drives the worker during its calls, so a step never waits for a handover.
// Between calls a second thread does, for a shard that restarts while the caller is busy elsewhere.
// That one also sends the heartbeats, so an exchange in the background, with its long passes, gets
// a third.
class Driver {
 public:
  // A worker whose `interrupted` is safe for the background.
  static absl::StatusOr<std::unique_ptr<Worker>> MakeWorker(
      Config config, Log log, std::unique_ptr<Backend> backend = nullptr);
  // Throws zmq::error_t.
  explicit Driver(std::unique_ptr<Worker> worker);
  static absl::Status SocketError(const zmq::error_t& error);
  ~Driver();
  // Closes the worker, as destruction does.
  void Close();

  // Takes no lock, so read only what never changes, such as the config.
  const Worker& worker() const ABSL_NO_THREAD_SAFETY_ANALYSIS { return *worker_; }

  // Returns call(worker), made under the lock, and sends what that has left in the outbox. A
  // sealed step pauses for it, and then goes on in the background. Its time counts for `phase`.
  template <typename Call>
  auto With(Call call, Stopwatch::Phase phase = Stopwatch::kCompute) {
    RecallExchange();
    const MutexLock lock(mutex_);
    Charge(Stopwatch::kCompute);
    auto result = call(*worker_);
    worker_->Attend(Charge(phase));
    Flush();
    if (worker_->sealed() || pacing()) RunInBackground();
    return result;
  }

  absl::StatusOr<StepStats> Wait();
  // Advances the machine, whose worker is this one, until its call is over or it has work that
  // needs no lock. The bytes of its collectives count for the next step, and their time for none.
  // If the call is over, at_end() runs before the background has the worker again.
  ReplicaMachine::Work Run(ReplicaMachine& machine, absl::FunctionRef<void()> at_end);
  // See Replica::DrawRows.
  absl::StatusOr<Range> DrawRows(uint64_t count, uint64_t most_held);
  // See HeartbeatSender::AddLogged. Takes no lock.
  bool AddLogged(const std::string& name, double value) {
    return heartbeat_.AddLogged(name, value);
  }
  // Whether another worker is waiting for this one's snapshot. Takes no lock.
  bool snapshot_wanted() const { return snapshot_wanted_; }
  // Up to the end of the last step or collective.
  Traffic total_traffic() const { return total_traffic_; }

 private:
  // The second thread's loop: sends heartbeats, and handles messages between the caller's calls.
  void KeepWatch();

  void RunInBackground();
  bool pacing() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return pacer_ != nullptr && pacer_->running();
  }
  // Does what is due in the rounds while the program is elsewhere. Returns how long to sleep.
  absl::Duration Serve() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes the exchange back from the background, if it is there.
  void RecallExchange() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Time Charge(Stopwatch::Phase phase) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Handles what has come. Returns how long to sleep, if there is nothing to do.
  std::optional<absl::Duration> Turn() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Nap(absl::Duration time) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunWhileWaiting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Commits the step, and adds its bytes and times to the stats.
  absl::StatusOr<StepStats> Finish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether there was any message.
  bool Receive() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  const std::unique_ptr<Worker> worker_ ABSL_PT_GUARDED_BY(mutex_);
  zmq::context_t context_;
  Transport transport_ ABSL_GUARDED_BY(mutex_);
  HeartbeatSender heartbeat_;
  Stopwatch stopwatch_ ABSL_GUARDED_BY(mutex_){MonotonicNow()};
  Pacer* pacer_ ABSL_GUARDED_BY(mutex_) = nullptr;  // The machine's, until Close.
  wire::PhaseTotals phase_totals_ ABSL_GUARDED_BY(mutex_);
  Traffic traffic_in_stats_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_norm_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  Traffic total_traffic_;  // For the caller's thread only.

  std::atomic<bool> ended_ = false;
  std::atomic<bool> snapshot_wanted_ = false;
  Background background_{context_};
  Bell stop_{context_, "stop"};
  std::thread watch_;
};

}  // namespace thresher
