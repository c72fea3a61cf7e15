#include "worker/io/driver.h"

#include <unistd.h>

#include <array>

#include "common/job/limits.h"
#include "common/net/clock.h"
#include "common/net/sockets.h"
#include "common/process.h"
#include "common/status.h"
#include "worker/io/random_id.h"

namespace thresher {
namespace {

// Four for each shard and the further lanes, and as many again while old ones are being closed.
constexpr int kMaxSockets = 2 * (4 * kMaxShards + kMaxLanesOfWorker) + 8;
// Others wait for a donor's answers between its calls too. The watch can miss the sign of
// a message that comes while the caller has the lock, and so looks this often.
constexpr absl::Duration kElasticWatchInterval = absl::Milliseconds(20);

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> Driver::MakeWorker(Config config, Log log,
                                                           std::unique_ptr<Backend> backend) {
  config.interrupted = Background::Shield(std::move(config.interrupted));
  std::array<char, kMaxHostBytes + 1> host = {};
  gethostname(host.data(), kMaxHostBytes);
  config.host = host.data();
  return Worker::Create(std::move(config), RandomId(), std::move(log), std::move(backend));
}

absl::Status Driver::SocketError(const zmq::error_t& error) {
  return absl::UnavailableError(absl::StrCat("cannot open a socket: ", error.what()));
}

Driver::Driver(std::unique_ptr<Worker> worker)
    : worker_(std::move(worker)),
      context_(IoThreadsFor(worker_->config().servers.size()), kMaxSockets),
      transport_(context_, worker_->config().servers, !worker_->config().server_ranks.empty()),
      heartbeat_(context_, worker_->config(), worker_->Heartbeat()) {
  Receive();  // Connects to the names that have been looked up, and says Hello.
  watch_ = std::thread([this] {
    BlockSignals();
    on_own_thread = true;
    try {
      KeepWatch();
    } catch (const zmq::error_t& error) {
      const MutexLock lock(mutex_);
      worker_->End(SocketError(error));
      Flush();
    }
    // An ended client may be kept for its state, and its shards have only so many descriptors.
    heartbeat_.HangUp();
    const MutexLock lock(mutex_);
    transport_.HangUp();
  });
}

Driver::~Driver() { Close(); }

void Driver::Close() {
  if (!watch_.joinable()) return;
  RecallExchange();
  {
    const MutexLock lock(mutex_);
    pacer_ = nullptr;
    while (Receive()) continue;
    worker_->Close(MonotonicNow());
    Flush();
    RunWhileWaiting();
  }
  stop_.Ring();
  watch_.join();
}

absl::StatusOr<StepStats> Driver::Wait() {
  const absl::Time called = MonotonicNow();
  RecallExchange();
  const MutexLock lock(mutex_);
  const absl::Time now = Charge(Stopwatch::kCompute);
  stopwatch_.Expose(now - called);
  const absl::Status started = worker_->Start(now);
  Flush();
  Charge(Stopwatch::kSelect);
  THRESHER_RETURN_IF_ERROR(started);
  RunWhileWaiting();
  total_traffic_ = transport_.traffic();
  return Finish();
}

ReplicaMachine::Work Driver::Run(ReplicaMachine& machine, absl::FunctionRef<void()> at_end) {
  using enum ReplicaMachine::State;
  using Work = ReplicaMachine::Work;
  const absl::Time called = MonotonicNow();
  RecallExchange();
  const MutexLock lock(mutex_);
  absl::Time now = Charge(Stopwatch::kCompute);
  stopwatch_.Expose(now - called);
  pacer_ = machine.pacer();
  Work work = Work::kGoOn;
  for (bool quiet = false; work != Work::kNone && work != Work::kSave;) {
    const ReplicaMachine::State state = machine.state();
    work = machine.Advance(MonotonicNow());
    now = Charge(state == kExchanging ? Stopwatch::kSelect : Stopwatch::kCopy);
    worker_->Attend(now);
    Flush();
    if (state == kComparing || state == kMerging) {
      stopwatch_ = Stopwatch(now);
      heartbeat_.Tell(worker_->round(), phase_totals_);
    }
    if (work == Work::kCommit) machine.TakeCommit(Finish());
    if (work == Work::kSleep && !Receive()) Nap(absl::Milliseconds(1));
    if (work == Work::kWait && quiet) Nap(machine.next_tick() - now);
    quiet = work == Work::kWait && Turn().has_value();
  }
  total_traffic_ = transport_.traffic();
  if (work == Work::kNone) at_end();
  if (pacing() || (worker_->sealed() && (work == Work::kNone || worker_->waiting()))) {
    RunInBackground();
  }
  return work;
}

absl::StatusOr<Range> Driver::DrawRows(uint64_t count, uint64_t most_held) {
  RecallExchange();
  const MutexLock lock(mutex_);
  const absl::Time deadline = Charge(Stopwatch::kCompute) + worker_->config().timeout;
  RowLease& rows = worker_->rows();
  Range drawn;
  while (!worker_->ended() && (drawn = rows.Draw(count, most_held)).empty()) {
    if (MonotonicNow() >= deadline) worker_->End(rows.TimedOut(worker_->config().timeout));
    const absl::Duration nap = Serve();
    if (rows.empty()) Nap(nap);
  }
  worker_->Attend(Charge(Stopwatch::kBlocked));
  Flush();
  if (worker_->sealed() || pacing()) RunInBackground();
  THRESHER_RETURN_IF_ERROR(worker_->failure());
  return drawn;
}

absl::StatusOr<StepStats> Driver::Finish() {
  const absl::Time start = MonotonicNow();
  const bool measure = start >= next_norm_;
  double norm = phase_totals_.residual_norm();
  absl::StatusOr<StepStats> stats = worker_->Finish(measure ? &norm : nullptr);
  Flush();
  const absl::Time end = Charge(Stopwatch::kCopy);
  phase_totals_.set_residual_norm(norm);
  // The norm takes a pass, and so comes seldom enough to cost under 0.5% of the time.
  if (measure) next_norm_ = end + std::max(absl::Seconds(1), 200 * (end - start));
  THRESHER_RETURN_IF_ERROR(stats.status());
  const Traffic before = std::exchange(traffic_in_stats_, transport_.traffic());
  stats->sent_bytes = traffic_in_stats_.sent_bytes - before.sent_bytes;
  stats->received_bytes = traffic_in_stats_.received_bytes - before.received_bytes;
  stopwatch_.EndStep(*stats, phase_totals_);
  phase_totals_.set_distance(stats->distance);
  heartbeat_.Tell(worker_->round(), phase_totals_);
  return stats;
}

// If the caller holds the lock, this thread stops listening for messages until its next heartbeat
// or echo, so that a step's traffic does not keep waking it.
void Driver::KeepWatch() {
  bool is_asked = worker().config().elastic();
  while (!ended_) {
    heartbeat_.Beat(MonotonicNow());
    std::vector<zmq::pollitem_t> items = heartbeat_.Items();
    items.push_back(stop_.Item());
    if (mutex_.TryLock()) {
      const MutexLock lock(mutex_, std::adopt_lock);
      while (Receive() && MonotonicNow() < heartbeat_.next_beat()) continue;
      worker_->Attend(MonotonicNow());
      Flush();
      transport_.AppendDoorbells(items);
      is_asked = worker_->config().elastic() || worker_->donor().IsAsked(MonotonicNow());
    }
    const absl::Duration nap = heartbeat_.next_beat() - MonotonicNow();
    Poll(items, is_asked ? std::min(nap, kElasticWatchInterval) : nap);
  }
}

void Driver::RunInBackground() {
  background_.Run([this] {
    const MutexLock lock(mutex_);
    Charge(Stopwatch::kCompute);
    stopwatch_.SetInBackground(true);
    // One turn is taken even if the caller is back at once, or very short steps would starve it.
    for (absl::Duration nap = Serve(); (worker_->waiting() || pacing()) && !background_.recalled();
         nap = Serve()) {
      if (nap > absl::ZeroDuration()) transport_.Await(nap, background_.Item());
      Charge(Stopwatch::kCompute);
    }
    stopwatch_.SetInBackground(false);
  });
}

absl::Duration Driver::Serve() {
  if (pacing()) pacer_->Tick(MonotonicNow());
  worker_->Begin(MonotonicNow());
  worker_->Attend(Charge(Stopwatch::kSelect));
  Flush();
  const bool was_waiting = worker_->waiting();
  const std::optional<absl::Duration> nap = Turn();
  if (pacing() && pacer_->has_result()) {
    const absl::StatusOr<StepStats> stats = Finish();
    if (stats.ok()) pacer_->TakeCommit(*stats, MonotonicNow());
    return absl::ZeroDuration();
  }
  if (was_waiting) return nap.value_or(absl::ZeroDuration());
  const absl::Time next = pacing() ? pacer_->next_tick() : absl::InfiniteFuture();
  return std::min(next - MonotonicNow(), kElasticWatchInterval);
}

void Driver::RecallExchange() {
  if (!background_.Recall(worker().config().interrupted)) return;
  const MutexLock lock(mutex_);
  worker_->End(absl::CancelledError("interrupted"));
  Flush();
}

absl::Time Driver::Charge(Stopwatch::Phase phase) {
  const absl::Time now = MonotonicNow();
  stopwatch_.Charge(phase, now, worker_->TakeDeviceTime());
  return now;
}

std::optional<absl::Duration> Driver::Turn() {
  const bool selecting = worker_->selecting();
  const bool heard = Receive();
  const absl::Time now = Charge(selecting ? Stopwatch::kSelect : Stopwatch::kDecode);
  worker_->Tick(now);
  Flush();
  if (heard || !worker_->waiting()) return std::nullopt;
  return worker_->next_tick() - now;
}

void Driver::Nap(absl::Duration time) {
  transport_.Await(time);
  const std::function<bool()>& interrupted = worker_->config().interrupted;
  if (interrupted && interrupted()) worker_->End(absl::CancelledError("interrupted"));
  Charge(Stopwatch::kBlocked);
}

void Driver::RunWhileWaiting() {
  while (worker_->waiting()) {
    if (const std::optional<absl::Duration> nap = Turn()) Nap(*nap);
  }
  Flush();
}

bool Driver::Receive() {
  if (const auto& health = worker_->config().site_health) worker_->Check(health()).IgnoreError();
  for (uint32_t shard = 0; const LinkNews& news : heartbeat_.TakeNews()) {
    try {
      if (news.must_reconnect && !ended_) transport_.Reopen(shard, news.reconnect_to);
    } catch (const zmq::error_t& error) {
      worker_->End(SocketError(error));
    }
    worker_->TakeNews(shard++, news);
  }
  Flush();
  using Reply = absl::StatusOr<Message>;
  const auto handle = [&](uint32_t shard, const Reply& reply)
                          ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
                            worker_->Handle(shard, reply, MonotonicNow());
                            Flush();
                          };
  try {
    return transport_.Receive(handle);
  } catch (const zmq::error_t& error) {
    worker_->End(SocketError(error));
    return false;
  }
}

void Driver::Flush() {
  for (Outgoing& out : worker_->outbox()) {
    if (out.message.header.has_bye() && out.shard == worker_->config().shape.lead_shard()) {
      UpdateLogged(heartbeat_.TakeLogged(), *out.message.header.mutable_bye()->mutable_logged());
    }
    transport_.Send(out.shard, out.message);
  }
  worker_->outbox().clear();
  ended_ = worker_->ended();
  snapshot_wanted_ = worker_->donor().NextWanted() != 0;
}

}  // namespace thresher
