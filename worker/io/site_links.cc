#include "worker/io/site_links.h"

#include <cstring>

#include "absl/time/clock.h"
#include "common/job/limits.h"
#include "common/net/clock.h"
#include "common/net/key_text.h"
#include "common/net/link.h"
#include "common/net/sockets.h"
#include "common/status.h"
#include "thresher/keys.h"
#include "thresher/version.h"

namespace thresher {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(20);
constexpr int kTicksBetweenBeats = 10;
// What a rank has sent just before it went can come this much after the news of that.
constexpr absl::Duration kLastWords = absl::Milliseconds(500);
constexpr absl::Duration kConnectTimeout = absl::Seconds(30);

// Gives every rank the first error of any, or else the first rank's packet.
absl::StatusOr<Packet> Agree(const SiteOptions& options, const absl::StatusOr<Packet>& own) {
  const Packet mine = Packet::Of(std::string(kVersion), own.status(), BytesIfAny(own));
  THRESHER_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                            options.gather({mine.bytes().begin(), mine.bytes().end()}));
  if (std::ssize(all) != options.size) {
    return Invalid("site.gather has given %d entries; expected %d", all.size(), options.size);
  }
  std::vector<std::vector<uint8_t>> packets(all.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    Packet theirs({all[rank].begin(), all[rank].end()});
    std::string version;
    absl::Status status;
    THRESHER_RETURN_IF_ERROR(theirs.Take(version));
    if (version != kVersion) {
      return Invalid("rank %d of this site has thresher %s, and this rank has %s", rank,
                     Quote(version), kVersion);
    }
    THRESHER_RETURN_IF_ERROR(theirs.Take(status, packets[rank]));
    THRESHER_RETURN_IF_ERROR(status);
  }
  return Packet(std::move(packets[0]));
}

}  // namespace

absl::Status RankOfSite(uint32_t rank, absl::string_view what) {
  return Blame(absl::AbortedError(absl::StrFormat("rank %d of this site %s", rank, what)),
               {Cause::kRankFailed});
}

SiteLinks::SiteLinks(const SiteOptions& options, absl::Duration heartbeat_timeout)
    : rank_(static_cast<uint32_t>(options.rank)),
      size_(static_cast<uint32_t>(options.size)),
      heartbeat_timeout_(heartbeat_timeout),
      context_(rank_ == 0 ? IoThreadsFor(size_ - 1) : 1) {
  for (Socket& lane : lanes_) lane.peers.resize(peers().end);
}

absl::StatusOr<std::unique_ptr<SiteLinks>> SiteLinks::Connect(const SiteOptions& options,
                                                              absl::Duration heartbeat_timeout) {
  std::unique_ptr<SiteLinks> links(new SiteLinks(options, heartbeat_timeout));
  const bool first = options.rank == 0;
  THRESHER_ASSIGN_OR_RETURN(Packet directions,
                            Agree(options, first ? links->Listen(options.host) : Packet()));
  const absl::Status status = first ? links->AwaitOthers() : links->Dial(directions);
  THRESHER_RETURN_IF_ERROR(
      Agree(options, status.ok() ? absl::StatusOr<Packet>(Packet()) : status).status());
  links->heartbeats_ = std::thread(&SiteLinks::Beat, links.get());
  return links;
}

SiteLinks::~SiteLinks() {
  closing_ = true;
  if (heartbeats_.joinable()) heartbeats_.join();
}

absl::StatusOr<Packet> SiteLinks::Listen(const std::string& host) {
  THRESHER_ASSIGN_OR_RETURN(const Address address, Address::Parse(host + ":1"));
  THRESHER_ASSIGN_OR_RETURN(const KeyPair keys, KeyPair::Generate());
  THRESHER_ASSIGN_OR_RETURN(const std::string secret, ReadSecretKey("key", keys.secret_key));
  // A handshake needs the public key, so that key is the site's password.
  Packet directions = Packet::Of(keys.public_key);
  try {
    for (Socket& lane : lanes_) {
      lane.socket = MakeSocket(context_, zmq::socket_type::router, address);
      lane.socket.set(zmq::sockopt::curve_server, true);
      lane.socket.set(zmq::sockopt::curve_secretkey, secret);
      lane.socket.set(zmq::sockopt::router_mandatory, true);
      lane.socket.set(zmq::sockopt::linger, static_cast<int>(kLastWords / absl::Milliseconds(1)));
      lane.socket.bind(absl::StrCat("tcp://", host, ":*"));
      directions.Put(lane.socket.get(zmq::sockopt::last_endpoint));
    }
  } catch (const zmq::error_t& error) {
    return absl::UnavailableError(absl::StrFormat(
        "the first rank of this site cannot listen at %s: %s", Quote(host), error.what()));
  }
  return directions;
}

absl::Status SiteLinks::Dial(Packet& directions) {
  THRESHER_ASSIGN_OR_RETURN(const KeyPair keys, KeyPair::Generate());
  std::string key_of_first;
  THRESHER_RETURN_IF_ERROR(directions.Take(key_of_first));
  for (const Lane lane : {kCalls, kPasses, kHeartbeats}) {
    std::string address;
    THRESHER_RETURN_IF_ERROR(directions.Take(address));
    THRESHER_ASSIGN_OR_RETURN(const std::vector<Endpoint> endpoints,
                              Endpoint::FromOptions({address}, keys.secret_key, key_of_first));
    zmq::socket_t& socket = lanes_[lane].socket = thresher::Dial(context_, endpoints[0]);
    // Only for the reason of a failure. It waits in full if the first rank has closed already.
    if (lane == kHeartbeats) socket.set(zmq::sockopt::linger, 50);
    Send(lane, 0, Packet());
  }
  return absl::OkStatus();
}

absl::Status SiteLinks::AwaitOthers() {
  const absl::Time deadline = MonotonicNow() + kConnectTimeout;
  for (const Lane lane : {kCalls, kPasses, kHeartbeats}) {
    for (uint32_t rank = 1; rank < size_; ++rank) {
      const auto keep_waiting = [&] {
        if (MonotonicNow() < deadline) return absl::OkStatus();
        return RankOfSite(rank, absl::StrCat("cannot reach the first at ",
                                             lanes_[lane].socket.get(zmq::sockopt::last_endpoint),
                                             "; give the first an interface that it can reach"));
      };
      THRESHER_RETURN_IF_ERROR(Receive(lane, rank, keep_waiting).status());
    }
  }
  return absl::OkStatus();
}

void SiteLinks::Send(Lane lane, uint32_t rank, const Packet& packet) {
  if (!TrySend(lane, rank, packet)) Break(RankOfSite(rank, "has gone")).IgnoreError();
}

// A message is the sender's rank, and then the packet in pieces.
bool SiteLinks::TrySend(Lane lane, uint32_t rank, const Packet& packet) {
  std::vector<zmq::message_t> frames;
  if (rank_ == 0) frames.emplace_back(lanes_[lane].peers[rank].identity);
  frames.emplace_back(&rank_, sizeof(rank_));
  const std::span<const uint8_t> bytes = packet.bytes();
  for (size_t offset = 0; offset < bytes.size(); offset += kMaxFrameBytes) {
    frames.emplace_back(&bytes[offset], std::min(kMaxFrameBytes, bytes.size() - offset));
  }
  return thresher::TrySend(lanes_[lane].socket, frames);
}

absl::StatusOr<Packet> SiteLinks::Receive(Lane lane, uint32_t rank,
                                          absl::FunctionRef<absl::Status()> keep_waiting) {
  std::deque<Packet>& packets = lanes_[lane].peers[rank].packets;
  absl::Time give_up = absl::InfiniteFuture();
  for (Collect(lane, kTick * packets.empty()); packets.empty(); Collect(lane, kTick)) {
    const absl::Status error = Break(keep_waiting());
    // The first rank may yet say how far a call has got, which a saved state must know.
    if (!error.ok() && lane != kCalls) return error;
    if (!error.ok()) give_up = std::min(give_up, MonotonicNow() + kLastWords);
    if (MonotonicNow() >= give_up) return health();
  }
  Packet packet = std::move(packets.front());
  packets.pop_front();
  return packet;
}

void SiteLinks::Collect(Lane lane, absl::Duration wait) {
  auto& [socket, peers] = lanes_[lane];
  zmq::pollitem_t item = {socket.handle(), 0, ZMQ_POLLIN, 0};
  Poll({&item, 1}, wait);
  const size_t header = rank_ == 0 ? 1 : 0;
  for (std::vector<zmq::message_t> frames; TryReceive(socket, frames);) {
    uint32_t rank = 0;
    if (frames.size() <= header || frames[header].size() != sizeof(rank)) continue;
    std::memcpy(&rank, frames[header].data(), sizeof(rank));
    if (rank >= peers.size()) continue;
    if (rank_ == 0) peers[rank].identity = frames[0].to_string();
    std::vector<uint8_t> bytes;
    bytes.reserve((frames.size() - header - 1) *
                  frames[std::min(header + 1, frames.size() - 1)].size());
    for (const zmq::message_t& frame : std::span(frames).subspan(header + 1)) {
      bytes.insert(bytes.end(), frame.data<uint8_t>(), frame.data<uint8_t>() + frame.size());
    }
    peers[rank].packets.emplace_back(std::move(bytes));
  }
}

absl::Status SiteLinks::health() {
  const MutexLock lock(mutex_);
  return health_;
}

absl::Status SiteLinks::Break(const absl::Status& error) {
  const MutexLock lock(mutex_);
  health_.Update(error);
  return health_;
}

// Silence is counted in this loop's own turns, so that a site which was suspended whole goes on.
void SiteLinks::Beat() {
  BlockSignals();
  std::vector<absl::Duration> silences(size_);
  const auto tell = [&](const absl::Status& status) {
    for (auto rank = static_cast<uint32_t>(peers().begin); rank < peers().end; ++rank) {
      Send(kHeartbeats, rank, Packet::Of(status, calls_begun_.load()));
    }
  };
  for (int64_t tick = 0; !closing_ && health().ok(); ++tick) {
    if (tick % kTicksBetweenBeats == 0) tell(absl::OkStatus());
    absl::SleepFor(kTick);
    Collect(kHeartbeats, absl::ZeroDuration());
    for (auto rank = static_cast<uint32_t>(peers().begin); rank < peers().end; ++rank) {
      silences[rank] += kTick;
      for (Packet& beat : std::exchange(lanes_[kHeartbeats].peers[rank].packets, {})) {
        absl::Status theirs;
        uint64_t calls = 0;
        if (beat.Take(theirs, calls).ok() && !theirs.ok()) Break(theirs).IgnoreError();
        if (rank == 0) calls_begun_ = calls;
        silences[rank] = absl::ZeroDuration();
      }
      if (silences[rank] > std::max(heartbeat_timeout_, 3 * kTicksBetweenBeats * kTick)) {
        Break(RankOfSite(rank, "is dead or frozen")).IgnoreError();
      }
    }
  }
  const absl::Status error = Break(RankOfSite(rank_, "has closed its replica"));
  const bool is_told = CauseOf(error).cause == Cause::kRankFailed;
  tell(is_told ? error : RankOfSite(rank_, absl::StrCat("has failed: ", error.message())));
}

}  // namespace thresher
