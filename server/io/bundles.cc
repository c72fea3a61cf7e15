#include "server/io/bundles.h"

#include <algorithm>

#include "common/job/limits.h"
#include "common/net/framing.h"
#include "common/net/sockets.h"

namespace thresher {
namespace {

constexpr absl::Duration kProbeInterval = absl::Seconds(10);

}  // namespace

bool Bundles::Send(const PeerId& peer, Frames message) {
  const auto opened = opened_by_.find(peer);
  if (opened == opened_by_.end()) return SendOn(peer, std::move(message));
  const Key key = opened->second;
  Entry& entry = entries_.at(key);
  const auto send = [&](size_t lane, Frames& part) {
    return SendOn(entry.lanes[lane], std::move(part));
  };
  if (entry.bundle.Send(std::move(message), entry.lanes.size(), send)) return true;
  Close(key);
  return false;
}

void Bundles::Take(const std::string& client, const PeerId& peer, const Envelope& envelope,
                   std::span<zmq::message_t> frames, Handler handle) {
  using enum Envelope::Kind;
  const Key key = {client, envelope.bundle};
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    const bool opens = envelope.kind == kOpen && opened_by_.emplace(peer, key).second;
    if (opens) entries_.emplace(key, Entry{Bundle(envelope.bundle), {peer}});
    Tell(peer, opens ? kOpen : kClosed, key);
  } else if (envelope.kind == kPart || envelope.kind == kLastPart) {
    TakePart(key, envelope, frames, handle);
  } else if (envelope.kind == kJoin && found->second.lanes.size() < kMaxLanes) {
    found->second.lanes.push_back(peer);
    Tell(peer, kJoin, key);
  }
}

void Bundles::Tick(absl::Time now) {
  const bool probes = now >= next_probe_;
  if (probes) next_probe_ = now + kProbeInterval;
  Message ping;
  ping.header.mutable_ping();
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto& [key, entry] = *next++;
    if (entry.bundle.HasLostAPart(now)) {
      Close(Key(key));
    } else if (probes) {
      Send(PeerId(entry.lanes[0]), ToFrames(ping));  // It closes the bundle if it fails.
    }
  }
}

bool Bundles::SendOn(const PeerId& lane, Frames frames) {
  frames.emplace(frames.begin(), lane.data(), lane.size());
  return TrySend(router_, frames);
}

void Bundles::Tell(const PeerId& lane, Envelope::Kind kind, const Key& key) {
  SendOn(lane, Envelope{.kind = kind, .bundle = key.second}.ToFrames());
}

void Bundles::TakePart(const Key& key, const Envelope& envelope, std::span<zmq::message_t> frames,
                       Handler handle) {
  auto& [bundle, lanes] = entries_.at(key);
  held_bytes_ -= bundle.held_bytes();
  bundle.TakePart(envelope, frames);
  // All are taken out first, since an answer to one can close the bundle.
  std::vector<Frames> messages;
  while (std::optional<Frames> message = bundle.NextMessage())
    messages.push_back(*std::move(message));
  held_bytes_ += bundle.held_bytes();
  const PeerId peer = lanes[0];
  if (held_bytes_ > limit_bytes_) Close(key);
  for (Frames& message : messages) handle(peer, message);
}

void Bundles::Close(const Key& key) {
  const auto closed = entries_.extract(key);
  const auto& [bundle, lanes] = closed.mapped();
  held_bytes_ -= bundle.held_bytes();
  opened_by_.erase(lanes[0]);
  for (const PeerId& lane : lanes) Tell(lane, Envelope::Kind::kClosed, key);
}

}  // namespace thresher
