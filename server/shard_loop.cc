#include "server/shard_loop.h"

#include <array>
#include <vector>

#include "common/framing.h"
#include "common/key_text.h"
#include "common/limits.h"
#include "common/sockets.h"
#include "common/status.h"

namespace thresher {
namespace {

// A worker that is still waiting sends a query every quarter of a second.
constexpr absl::Duration kDrainSilence = absl::Milliseconds(1500);
// How long a stream of messages may keep handshakes waiting.
constexpr absl::Duration kGateInterval = absl::Milliseconds(10);

std::string Describe(const JobId& job) {
  const std::string owner = job.client.empty() ? "" : " of client " + Fingerprint(job.client);
  return absl::StrCat("job ", Quote(job.name), owner);
}

}  // namespace

ShardLoop::ShardLoop(Log log, ShardLimits limits, Metrics& metrics)
    : log_(std::move(log)),
      max_message_bytes_(limits.max_buffered_bytes / 2),
      metrics_(metrics),
      shard_({this, this}, limits) {
  stop_sender_.set(zmq::sockopt::linger, 0);
  stop_receiver_.bind("inproc://stop");
  stop_sender_.connect("inproc://stop");
}

absl::StatusOr<uint16_t> ShardLoop::Listen(const Address& address, const ServerOptions& options) {
  try {
    socket_ = MakeSocket(context_, zmq::socket_type::router, address);
    socket_.set(zmq::sockopt::router_mandatory, true);  // Makes sending to a dead peer fail.
    socket_.set(zmq::sockopt::sndhwm, kMaxQueuedReplies);
    socket_.set(zmq::sockopt::backlog, int{kMaxWorkers});
    if (!options.key.empty() || !options.allowed_keys.empty()) {
      THRESHER_ASSIGN_OR_RETURN(gate_, Gate::Guard(context_, socket_, options));
    }
    socket_.bind("tcp://" + address.ToString());
  } catch (const zmq::error_t& error) {
    return absl::UnavailableError(
        absl::StrFormat("cannot listen on %s: %s", address.ToString(), error.what()));
  }
  THRESHER_ASSIGN_OR_RETURN(const Address bound,
                            Address::Parse(socket_.get(zmq::sockopt::last_endpoint)));
  return bound.port;
}

void ShardLoop::Run(absl::Duration drain_timeout) {
  std::vector<zmq::pollitem_t> items = {{socket_.handle(), 0, ZMQ_POLLIN, 0},
                                        {stop_receiver_.handle(), 0, ZMQ_POLLIN, 0}};
  if (gate_) items.push_back({gate_->requests().handle(), 0, ZMQ_POLLIN, 0});
  absl::Time attended = absl::InfinitePast();
  std::vector<zmq::message_t> frames;
  absl::Time deadline = absl::InfiniteFuture();
  while (true) {
    const bool received = TryReceive(socket_, frames);
    if (received) Dispatch(frames);
    const absl::Time now = MonotonicNow();
    if (now >= shard_.next_tick()) shard_.Tick(now);
    if (gate_ && (!received || now >= attended + kGateInterval)) {
      metrics_.RecordDenied(gate_->Attend(attended = now));
    }
    if (stopping_) {
      deadline = std::min(deadline, now + drain_timeout);
      if (shard_.idle() || now >= std::min(deadline, needed_at_ + kDrainSilence)) return;
      items[1].events = 0;
    }
    if (received) continue;
    const uint64_t buffered_bytes = shard_.buffered_bytes();
    metrics_.RecordBuffered(buffered_bytes);
    absl::Time wake =
        std::min(shard_.next_tick(), gate_ ? gate_->next_reload() : absl::InfiniteFuture());
    // ZeroMQ's thread frees what it has sent without a word.
    if (buffered_bytes > 0) wake = std::min(wake, now + absl::Seconds(1));
    Poll(items, wake - now);
  }
}

void ShardLoop::Stop() {
  stopping_ = true;
  std::array<zmq::message_t, 1> wake_up;
  TrySend(stop_sender_, wake_up);
}

void ShardLoop::Dispatch(std::span<zmq::message_t> frames) {
  const PeerId peer = frames[0].to_string();
  const absl::StatusOr<std::string> client = gate_ ? gate_->ClientOf(frames.back()) : "";
  const absl::StatusOr<Message> message =
      client.ok() ? FromFrames(frames.subspan(1), max_message_bytes_) : client.status();
  if (message.ok()) current_job_ = {*client, message->header.job()};
  metrics_.RecordReceived(current_job_, WireBytes(frames.subspan(1)));
  message.ok() ? shard_.Handle(peer, *message, MonotonicNow(), *client)
               : ShardEvents{this, this}.Refuse(peer, message.status());
  current_job_ = {};
}

bool ShardLoop::Send(const PeerId& peer, const Message& message) {
  std::vector<zmq::message_t> frames = ToFrames(message);
  const uint64_t size_bytes = WireBytes(frames);
  frames.emplace(frames.begin(), peer.data(), peer.size());
  if (!TrySend(socket_, frames)) return false;
  metrics_.RecordSent(current_job_, size_bytes);
  return true;
}

void ShardLoop::OnJobStarted(const JobId& job, uint32_t world_size, bool rebuilt) {
  log_.Info(absl::StrFormat("%s %s %d workers", Describe(job),
                            rebuilt ? "was lost here, and is rebuilt from its" : "started with",
                            world_size));
  metrics_.StartJob(job, world_size, rebuilt);
}

void ShardLoop::OnWorkerLost(const JobId& job, uint32_t rank) {
  log_.Warn(absl::StrFormat("%s has lost rank %d", Describe(job), rank));
  metrics_.RecordLostWorker();
}

void ShardLoop::OnRoundCompleted(const JobId& job, const RoundSummary& summary) {
  metrics_.RecordRound(job, summary);
  // Rounds of a job that is still in full swing must not keep a stopping shard alive.
  if (!stopping_) needed_at_ = MonotonicNow();
}

void ShardLoop::OnResultAwaited() { needed_at_ = MonotonicNow(); }

void ShardLoop::OnJobEnded(const JobId& job) {
  log_.Info(Describe(job) + " ended");
  metrics_.EndJob(job);
}

void ShardLoop::OnRefused(const absl::Status& reason) {
  metrics_.RecordRefusal();
  // One cause often goes to every rank.
  if (reason.message() == last_refusal_) return;
  last_refusal_ = CleanReason(reason.message());
  log_.Warn(absl::StrCat("refused: ", last_refusal_));
}

}  // namespace thresher
