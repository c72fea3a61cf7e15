#include "worker/io/connection.h"

#include <algorithm>
#include <random>

#include "common/net/clock.h"
#include "common/net/framing.h"
#include "common/net/link.h"
#include "common/net/sockets.h"

namespace thresher {

Connection::Connection(zmq::context_t& context, zmq::socket_t socket, Endpoint endpoint,
                       uint32_t most_lanes, Traffic& traffic)
    : context_(context),
      endpoint_(std::move(endpoint)),
      most_lanes_(most_lanes),
      traffic_(traffic) {
  sockets_.push_back(std::move(socket));
}

void Connection::Send(const Message& message) {
  Frames frames = ToFrames(message);
  if (!bundle_) {
    SendOn(0, frames);
    return;
  }
  const auto send = [&](size_t lane, Frames& part) { return SendOn(lanes_[lane], part); };
  broken_ |= !bundle_->Send(std::move(frames), lanes_.size(), send);
}

bool Connection::Receive(Handler handle) {
  bool any = false;
  for (size_t socket = 0; socket < sockets_.size() && !broken_; ++socket) {
    if (!TryReceive(sockets_[socket], frames_)) continue;
    any = true;
    traffic_.received_bytes += WireBytes(frames_);
    const std::optional<Envelope> envelope = Envelope::Of(frames_[0]);
    envelope ? TakeEnvelope(socket, *envelope, handle) : TakePlain(handle);
  }
  if (bundle_ && !any) broken_ |= bundle_->HasLostAPart(MonotonicNow());
  return any;
}

void Connection::Widen() {
  if (bundle_ || most_lanes_ == 1) return;
  std::random_device device;
  bundle_.emplace(std::uniform_int_distribution<uint64_t>()(device));
  Frames open = Envelope{.kind = Envelope::Kind::kOpen, .bundle = bundle_->id()}.ToFrames();
  SendOn(0, open);
  try {
    while (sockets_.size() < most_lanes_) {
      sockets_.push_back(Dial(context_, endpoint_, static_cast<uint32_t>(sockets_.size())));
    }
  } catch (const zmq::error_t&) {  // Descriptors have run out, and fewer lanes must do.
    return;
  }
}

bool Connection::SendOn(size_t socket, Frames& frames) {
  const uint64_t size_bytes = WireBytes(frames);
  const bool sent = TrySend(sockets_[socket], frames);
  if (sent) traffic_.sent_bytes += size_bytes;
  return sent;
}

void Connection::TakePlain(Handler handle) {
  const absl::StatusOr<Message> message = FromFrames(frames_);
  const uint16_t port = endpoint_.address.port;
  if (message.ok() && message->header.has_welcome()) SuitToLongLink(frames_[0], port);
  if (!bundle_ && gauge_.IsHalfFull(frames_[0], port, MonotonicNow())) Widen();
  frames_.clear();
  // A shard that has given up the bundle may have lost what it sent before this message.
  broken_ |= opened_ && message.ok() && !message->header.has_refusal();
  if (!broken_) handle(message);
}

void Connection::TakeEnvelope(size_t socket, const Envelope& envelope, Handler handle) {
  if (!bundle_ || envelope.bundle != bundle_->id()) return;
  switch (envelope.kind) {
    case Envelope::Kind::kOpen:
      opened_ = true;
      for (size_t other = 1; other < sockets_.size(); ++other) {
        Frames join = Envelope{.kind = Envelope::Kind::kJoin, .bundle = bundle_->id()}.ToFrames();
        SendOn(other, join);
      }
      break;
    case Envelope::Kind::kJoin:
      SuitToLongLink(frames_[0], endpoint_.address.port);
      if (std::ranges::count(lanes_, socket) == 0) lanes_.push_back(socket);
      break;
    case Envelope::Kind::kPart:
    case Envelope::Kind::kLastPart:
      bundle_->TakePart(envelope, std::span(frames_).subspan(1));
      while (std::optional<Frames> message = bundle_->NextMessage()) handle(FromFrames(*message));
      break;
    default: broken_ = true;
  }
}

}  // namespace thresher
