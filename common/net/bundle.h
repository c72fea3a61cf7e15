// Several TCP connections that carry one ordered stream of messages.
//
// With Linux's defaults a connection has at most about 3 MB under way, which is 120 Mbit/s at a
// round trip of 200 ms. Only an administrator can raise that. So a worker whose connection nears
// the limit opens more of them, called lanes, and both ends spread their messages over those.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include <zmq.hpp>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace thresher {

using Frames = std::vector<zmq::message_t>;

// The first frame of all that travels in a bundle. docs/internals/protocol.md has the order of the
// kinds.
struct Envelope {
  enum class Kind : uint8_t { kOpen, kJoin, kPart, kLastPart, kClosed };

  // Nothing if the frame is something else, such as a message's header.
  static std::optional<Envelope> Of(const zmq::message_t& frame);
  // The envelope alone.
  Frames ToFrames() const;

  uint8_t mark = 0;  // No header begins with this byte.
  Kind kind = Kind::kOpen;
  std::array<uint8_t, 6> unused = {};
  uint64_t bundle = 0;  // Random, and chosen by the worker.
  uint64_t number = 0;  // Of a part, from 0 in each direction.
};

// One end of a bundle. It cuts messages into numbered parts, and puts those of the other end back
// in order. Its owner has the connections. If a part is lost, the owner gives up the whole bundle,
// which the protocol takes for a broken connection.
class Bundle {
 public:
  explicit Bundle(uint64_t id) : id_(id) {}

  uint64_t id() const { return id_; }

  // Calls send(lane, frames) for each part of the message. Returns false as soon as that does.
  bool Send(Frames message, size_t num_lanes, absl::FunctionRef<bool(size_t, Frames&)> send);

  // `frames` are those after the envelope.
  void TakePart(const Envelope& envelope, std::span<zmq::message_t> frames);
  // The next message, if all of its parts are here.
  std::optional<Frames> NextMessage();
  // The memory of the parts that are waiting for others.
  uint64_t held_bytes() const { return held_bytes_; }
  // Whether later parts have long been waiting for the same one. Call it regularly.
  bool HasLostAPart(absl::Time now);

 private:
  struct Part {
    Frames frames;
    bool last = false;
  };

  uint64_t id_;
  uint64_t num_sent_ = 0;
  size_t turn_ = 0;
  uint64_t next_number_ = 0;
  std::map<uint64_t, Part> early_;
  Frames message_;  // As far as it has come in order.
  uint64_t held_bytes_ = 0;
  std::optional<absl::Time> missed_since_;
};

}  // namespace thresher
