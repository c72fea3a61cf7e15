#include "server/shard_loop.h"

#include <array>
#include <vector>

#include "common/framing.h"
#include "common/limits.h"
#include "common/sockets.h"
#include "common/status.h"

namespace thresher {
namespace {

// A worker that is still waiting sends a query every quarter of a second.
constexpr absl::Duration kDrainSilence = absl::Milliseconds(1500);

}  // namespace

ShardLoop::ShardLoop(Log log, Metrics& metrics)
    : log_(std::move(log)), metrics_(metrics), shard_({this, this}) {
  stop_sender_.set(zmq::sockopt::linger, 0);
  stop_receiver_.bind("inproc://stop");
  stop_sender_.connect("inproc://stop");
}

absl::StatusOr<uint16_t> ShardLoop::Listen(const Address& address) {
  try {
    socket_ = MakeSocket(context_, zmq::socket_type::router, address);
    socket_.set(zmq::sockopt::router_mandatory, true);  // Makes sending to a dead peer fail.
    socket_.set(zmq::sockopt::sndhwm, kMaxQueuedReplies);
    socket_.set(zmq::sockopt::backlog, int{kMaxWorkers});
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
  std::array<zmq::pollitem_t, 2> items = {
      {{socket_.handle(), 0, ZMQ_POLLIN, 0}, {stop_receiver_.handle(), 0, ZMQ_POLLIN, 0}}};
  std::vector<zmq::message_t> frames;
  absl::Time deadline = absl::InfiniteFuture();
  while (true) {
    const bool received = TryReceive(socket_, frames);
    if (received) Dispatch(frames);
    const absl::Time now = MonotonicNow();
    if (now >= shard_.next_tick()) shard_.Tick(now);
    if (stopping_) {
      deadline = std::min(deadline, now + drain_timeout);
      if (shard_.idle() || now >= std::min(deadline, needed_at_ + kDrainSilence)) return;
      items[1].events = 0;
    }
    if (!received) Poll(items, shard_.next_tick() - now);
  }
}

void ShardLoop::Stop() {
  stopping_ = true;
  std::array<zmq::message_t, 1> wake_up;
  TrySend(stop_sender_, wake_up);
}

void ShardLoop::Dispatch(std::span<const zmq::message_t> frames) {
  const PeerId peer = frames[0].to_string();
  const absl::StatusOr<Message> message = FromFrames(frames.subspan(1));
  if (message.ok()) current_job_ = message->header.job();
  metrics_.RecordReceived(current_job_, WireBytes(frames.subspan(1)));
  message.ok() ? shard_.Handle(peer, *message, MonotonicNow())
               : ShardEvents{this, this}.Refuse(peer, message.status());
  current_job_.clear();
}

bool ShardLoop::Send(const PeerId& peer, const Message& message) {
  std::vector<zmq::message_t> frames = ToFrames(message);
  const uint64_t size_bytes = WireBytes(frames);
  frames.emplace(frames.begin(), peer.data(), peer.size());
  if (!TrySend(socket_, frames)) return false;
  metrics_.RecordSent(current_job_, size_bytes);
  return true;
}

void ShardLoop::OnJobStarted(const std::string& job, uint32_t world_size) {
  log_.Info(absl::StrFormat("job %s started with %d workers", Quote(job), world_size));
  metrics_.StartJob(job, world_size);
}

void ShardLoop::OnRoundCompleted(const std::string& job, const RoundSummary& summary) {
  metrics_.RecordRound(job, summary);
  // Rounds of a job that is still in full swing must not keep a stopping shard alive.
  if (!stopping_) needed_at_ = MonotonicNow();
}

void ShardLoop::OnResultAwaited() { needed_at_ = MonotonicNow(); }

void ShardLoop::OnJobEnded(const std::string& job) {
  log_.Info(absl::StrFormat("job %s ended", Quote(job)));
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
