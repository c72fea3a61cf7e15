#include "server/io/shard_loop.h"

#include <array>
#include <vector>

#include "common/job/limits.h"
#include "common/net/clock.h"
#include "common/net/congestion.h"
#include "common/net/framing.h"
#include "common/net/sockets.h"
#include "common/process.h"
#include "common/status.h"

namespace thresher {
namespace {

// How long a stream of messages may keep handshakes waiting.
constexpr absl::Duration kGateInterval = absl::Milliseconds(10);

// An idle loop turns this often, and one that has not for five times as long is stuck.
constexpr absl::Duration kLongestSleep = absl::Seconds(1);
constexpr absl::Duration kLookInterval = absl::Milliseconds(250);

// Returns the listening descriptor, which ZeroMQ tells only to a monitor. Throws zmq::error_t.
int Bind(zmq::socket_t& socket, const Address& address) {
  struct Monitor : zmq::monitor_t {
    void on_event_listening(const zmq_event_t& event, const char* /*address*/) override {
      descriptor = event.value;
    }
    int descriptor = -1;
  } monitor;
  monitor.init(socket, "inproc://listening", ZMQ_EVENT_LISTENING);
  socket.bind("tcp://" + address.ToString());
  monitor.check_event();
  return monitor.descriptor;
}

// How long a stopping shard goes on, for results that are still under way.
class Drain {
 public:
  explicit Drain(absl::Duration timeout) : timeout_(timeout) {}

  // It begins with the first call.
  bool IsOver(const Reporter& reporter, absl::Time now) {
    if (!began_at_) {
      began_at_ = now;
      // Later rounds, of a job that is still in full swing, must not keep the shard alive.
      last_round_at_ = reporter.round_completed_at();
    }
    const absl::Time needed_at = std::max(last_round_at_, reporter.result_awaited_at());
    return now >= std::min(*began_at_ + timeout_, needed_at + kSilence);
  }

 private:
  // A worker that is still waiting sends a query every quarter of a second.
  static constexpr absl::Duration kSilence = absl::Milliseconds(1500);

  const absl::Duration timeout_;
  std::optional<absl::Time> began_at_;
  absl::Time last_round_at_;
};

}  // namespace

ShardLoop::ShardLoop(Log log, ShardLimits limits, ServerHooks hooks)
    : log_(std::move(log)),
      max_message_bytes_(limits.max_buffered_bytes / 2),
      metrics_(limits.max_buffered_bytes),
      hooks_(std::move(hooks)),
      turned_at_millis_(absl::ToUnixMillis(MonotonicNow())),
      busy_(MonotonicNow()),
      shard_({this, &reporter_, hooks_.archive}, MonotonicNow(), limits) {
  stop_sender_.set(zmq::sockopt::linger, 0);
  stop_receiver_.bind("inproc://stop");
  stop_sender_.connect("inproc://stop");
}

absl::StatusOr<uint16_t> ShardLoop::Listen(const Address& address, const ServerOptions& options) {
  try {
    socket_ = MakeSocket(*context_, zmq::socket_type::router, address);
    socket_.set(zmq::sockopt::router_mandatory, true);  // Makes sending to a dead peer fail.
    socket_.set(zmq::sockopt::sndhwm, kMaxQueuedReplies);
    socket_.set(zmq::sockopt::backlog, int{kMaxWorkers});
    if (!options.key.empty() || !options.allowed_keys.empty() || !options.follower_keys.empty()) {
      THRESHER_ASSIGN_OR_RETURN(gate_, Gate::Guard(*context_, socket_, options));
    }
    listener_.emplace(Bind(socket_, address));
    THRESHER_ASSIGN_OR_RETURN(const Address bound,
                              Address::Parse(socket_.get(zmq::sockopt::last_endpoint)));
    if (gate_) listing_.emplace(context_, socket_, bound, gate_->public_key());
    return port_ = bound.port;
  } catch (const zmq::error_t& error) {
    return absl::UnavailableError(
        absl::StrFormat("cannot listen on %s: %s", address.ToString(), error.what()));
  }
}

void ShardLoop::Run(absl::Duration drain_timeout) {
  std::vector<zmq::pollitem_t> items = {{socket_.handle(), 0, ZMQ_POLLIN, 0},
                                        {stop_receiver_.handle(), 0, ZMQ_POLLIN, 0}};
  if (gate_) items.push_back({gate_->requests().handle(), 0, ZMQ_POLLIN, 0});
  absl::Time attended = absl::InfinitePast();
  std::vector<zmq::message_t> frames;
  Drain drain(drain_timeout);
  while (true) {
    const bool received = TryReceive(socket_, frames);
    if (received) Receive(frames);
    const absl::Time now = MonotonicNow();
    turned_at_millis_.store(absl::ToUnixMillis(now), std::memory_order_relaxed);
    if (now >= shard_.next_tick()) {
      shard_.Tick(now);
      UpdateLoad(now);  // A loop that is saturated never sleeps.
    }
    if (gate_ && (!received || now >= attended + kGateInterval)) {
      metrics_.shard().denied.Increment(gate_->Attend(attended = now));
    }
    if (stopping_) {
      if (shard_.idle() || drain.IsOver(reporter_, now)) return;
      items[1].events = 0;
    }
    if (!received) Sleep(items, now);
  }
}

void ShardLoop::UpdateLoad(absl::Time now) {
  metrics_.shard().buffered.Set(
      static_cast<double>(shard_.buffered_bytes() + bundles_.held_bytes()));
  metrics_.shard().busy.Increment(absl::ToDoubleSeconds(busy_.TakeLoopTime(now)));
  if (now >= next_look_) LookAround(now);
}

void ShardLoop::LookAround(absl::Time now) {
  next_look_ = now + kLookInterval;
  bundles_.Tick(now);
  if (now >= next_status_) TellStatus(now);
  metrics_.shard().busy.Increment(
      absl::ToDoubleSeconds(busy_.TakeIoTime(io_threads_.TakeBusyTime(), now)));
  // ZeroMQ says nothing when it cannot accept a connection.
  const bool warned = std::exchange(out_of_descriptors_, IsOutOfDescriptors());
  if (out_of_descriptors_ && !warned) {
    log_.Warn(
        "out of file descriptors, so new connections must wait; raise the limit on open files");
  }
}

void ShardLoop::TellStatus(absl::Time now) {
  next_status_ = now + absl::Milliseconds(900);  // An idle loop then tells it at every turn.
  if (hooks_.archive != nullptr) metrics_.RecordKept(hooks_.archive->List());
  if (hooks_.on_status) hooks_.on_status(shard_.Describe(/*client=*/""));
}

void ShardLoop::Sleep(std::span<zmq::pollitem_t> items, absl::Time now) {
  UpdateLoad(now);
  const absl::Time wake = std::min({shard_.next_tick(), now + kLongestSleep,
                                    gate_ ? gate_->next_reload() : absl::InfiniteFuture()});
  Poll(items, wake - now);
  busy_.Wake(MonotonicNow());
}

absl::StatusOr<std::string> ShardLoop::Health() const {
  const absl::Duration pause = MonotonicNow() - absl::FromUnixMillis(turned_at_millis_);
  if (pause <= 5 * kLongestSleep) return "ok\n";
  return absl::UnavailableError(
      absl::StrFormat("the event loop has been stuck for %d s", absl::ToInt64Seconds(pause)));
}

void ShardLoop::Stop() {
  stopping_ = true;
  std::array<zmq::message_t, 1> wake_up;
  TrySend(stop_sender_, wake_up);
}

void ShardLoop::Receive(std::span<zmq::message_t> frames) {
  const PeerId peer = frames[0].to_string();
  metrics_.shard().received.Increment(static_cast<double>(WireBytes(frames.subspan(1))));
  const absl::StatusOr<Sender> sender = gate_ ? gate_->SenderOf(peer, frames.back()) : Sender();
  if (!sender.ok()) return ShardEvents{this, &reporter_}.Refuse(peer, sender.status());
  const std::optional<Envelope> envelope = Envelope::Of(frames[1]);
  if (!envelope) return Dispatch(*sender, peer, frames.subspan(1));
  if (envelope->kind == Envelope::Kind::kJoin) SuitToLongLink(frames[1], port_);
  // Keys that share jobs may differ in their rights, and so must not share a bundle.
  const std::string owner = absl::StrCat(sender->rights.train ? "t" : "-",
                                         sender->rights.keep ? "k" : "-", sender->client);
  bundles_.Take(owner, peer, *envelope, frames.subspan(2),
                [&](const PeerId& opener, Frames& message) { Dispatch(*sender, opener, message); });
}

void ShardLoop::Dispatch(const Sender& sender, const PeerId& peer,
                         std::span<zmq::message_t> frames) {
  const absl::Time start = MonotonicNow();
  const uint64_t size_bytes = WireBytes(frames);
  const absl::StatusOr<Message> message = FromFrames(frames, max_message_bytes_);
  if (!message.ok()) return ShardEvents{this, &reporter_}.Refuse(peer, message.status());
  const wire::Header& header = message->header;
  if (header.has_hello() || (header.has_follow() && header.follow().spec() == 0)) {
    SuitToLongLink(frames.back(), port_);
  }
  // A job's traffic is that of its workers.
  if (header.follower() == 0) current_job_ = {sender.client, header.job()};
  answered_ = false;
  if (JobMetrics* job = metrics_.Find(current_job_)) job->RecordReceived(size_bytes);
  shard_.Handle(peer, *message, start, sender.client, sender.rights);
  if (JobMetrics* job = answered_ ? metrics_.Find(current_job_) : nullptr) {
    // A message is taken to have been queued since the loop woke. A round's chunks wait together,
    // so only its last message counts that wait.
    const absl::Time queued = header.has_chunk() ? start : busy_.awake_since();
    job->RecordWork(start - queued, MonotonicNow() - start);
  }
  current_job_ = {};
}

bool ShardLoop::Send(const PeerId& peer, const Message& message) {
  std::vector<zmq::message_t> frames = ToFrames(message);
  const uint64_t size_bytes = WireBytes(frames);
  if (!bundles_.Send(peer, std::move(frames))) return false;
  const wire::Header& header = message.header;
  answered_ |= header.has_selection() || header.has_chunk() || header.has_result();
  metrics_.shard().sent.Increment(static_cast<double>(size_bytes));
  if (JobMetrics* job = metrics_.Find(current_job_)) job->RecordSent(size_bytes);
  return true;
}

}  // namespace thresher
