#include "common/net/bundle.h"

#include <algorithm>
#include <cstring>

namespace thresher {
namespace {

// A shorter part does not end its lane's turn, so that the lanes carry equally many bytes.
constexpr size_t kLongPartBytes = size_t{16} << 10;
// A short frame can keep a buffer of ZeroMQ's alive, which has about this size.
constexpr size_t kLeastFrameBytes = size_t{8} << 10;
// On any link that fills a connection's window, a part takes far less.
constexpr absl::Duration kPatience = absl::Seconds(10);

uint64_t HeldBytes(const Frames& frames) {
  uint64_t total = 0;
  for (const zmq::message_t& frame : frames) total += std::max(frame.size(), kLeastFrameBytes);
  return total;
}

}  // namespace

std::optional<Envelope> Envelope::Of(const zmq::message_t& frame) {
  Envelope envelope;
  if (frame.size() != sizeof(envelope)) return std::nullopt;
  std::memcpy(static_cast<void*>(&envelope), frame.data(), sizeof(envelope));
  return envelope.mark == 0 ? std::optional(envelope) : std::nullopt;
}

Frames Envelope::ToFrames() const {
  Frames frames;
  frames.emplace_back(this, sizeof(*this));
  return frames;
}

// Each frame of the payload makes a part. The header goes with the first.
bool Bundle::Send(Frames message, size_t num_lanes, absl::FunctionRef<bool(size_t, Frames&)> send) {
  for (size_t begin = 0, end = std::min<size_t>(2, message.size()); begin < message.size();
       begin = end++) {
    const auto kind = end == message.size() ? Envelope::Kind::kLastPart : Envelope::Kind::kPart;
    Frames part = Envelope{.kind = kind, .bundle = id_, .number = num_sent_++}.ToFrames();
    for (size_t i = begin; i < end; ++i) part.push_back(std::move(message[i]));
    const size_t lane = turn_ % num_lanes;
    if (part.back().size() >= kLongPartBytes) ++turn_;
    if (!send(lane, part)) return false;
  }
  return true;
}

void Bundle::TakePart(const Envelope& envelope, std::span<zmq::message_t> frames) {
  if (frames.empty() || envelope.number < next_number_ || early_.contains(envelope.number)) return;
  Part& part = early_[envelope.number];
  std::ranges::move(frames, std::back_inserter(part.frames));
  part.last = envelope.kind == Envelope::Kind::kLastPart;
  held_bytes_ += HeldBytes(part.frames);
}

std::optional<Frames> Bundle::NextMessage() {
  while (auto node = early_.extract(next_number_)) {
    ++next_number_;
    missed_since_.reset();
    std::ranges::move(node.mapped().frames, std::back_inserter(message_));
    if (!node.mapped().last) continue;
    held_bytes_ -= HeldBytes(message_);
    return std::exchange(message_, {});
  }
  return std::nullopt;
}

bool Bundle::HasLostAPart(absl::Time now) {
  if (early_.empty()) return false;
  missed_since_ = missed_since_.value_or(now);
  return now - *missed_since_ > kPatience;
}

}  // namespace thresher
