#include "common/net/congestion.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>
#include <optional>
#include <string_view>
#include <utility>

#include "common/job/limits.h"

namespace thresher {
namespace {

// Below this a slow start costs little, and BBR's pacing may cost more.
constexpr uint32_t kLongRoundTripMicroseconds = 2000;
constexpr absl::Duration kShortestLook = absl::Milliseconds(20);

bool SlowStartIsOn() {
  int on = 1;
  std::ifstream("/proc/sys/net/ipv4/tcp_slow_start_after_idle") >> on;
  return on != 0;
}

bool ChooseBbr(int socket) {
  constexpr std::string_view kName = "bbr";
  return setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kName.data(), kName.size()) == 0;
}

bool HasPort(int socket, uint16_t port) {
  for (const auto end : {getsockname, getpeername}) {
    sockaddr_in6 address = {};  // IPv4's port is at the same place.
    socklen_t size = sizeof(address);
    if (end(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0) return false;
    if (ntohs(address.sin6_port) == port) return true;
  }
  return false;
}

std::optional<tcp_info> InfoOf(int socket, uint16_t shard_port) {
  // ZeroMQ may have closed the connection since, and the program may have reused its number.
  if (socket < 0 || !HasPort(socket, shard_port)) return std::nullopt;
  tcp_info info = {};
  socklen_t size = sizeof(info);
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return std::nullopt;
  return info;
}

}  // namespace

void SuitToLongLink(zmq::message_t& frame, uint16_t shard_port) {
  const int socket = zmq_msg_get(frame.handle(), ZMQ_SRCFD);
  const std::optional<tcp_info> info = InfoOf(socket, shard_port);
  if (info && info->tcpi_min_rtt >= kLongRoundTripMicroseconds && SlowStartIsOn()) {
    ChooseBbr(socket);
  }
}

bool WindowGauge::IsHalfFull(zmq::message_t& frame, uint16_t shard_port, absl::Time now) {
  if (now < next_look_) return false;
  next_look_ = now + kShortestLook;
  const std::optional<tcp_info> info = InfoOf(zmq_msg_get(frame.handle(), ZMQ_SRCFD), shard_port);
  if (!info) return false;
  const absl::Duration round_trip = absl::Microseconds(info->tcpi_min_rtt);
  next_look_ = std::max(next_look_, now + round_trip);
  // The counts begin again when ZeroMQ reconnects.
  const auto since = [](uint64_t& before, uint64_t count) {
    return count - std::min(count, std::exchange(before, count));
  };
  const uint64_t moved_bytes = std::max(since(sent_bytes_, info->tcpi_bytes_acked),
                                        since(received_bytes_, info->tcpi_bytes_received));
  const double round_trips = absl::FDivDuration(now - std::exchange(looked_at_, now), round_trip);
  // TCP's own figure is of the last burst that was sent, without the pauses around it.
  const double burst_bytes =
      static_cast<double>(info->tcpi_delivery_rate) * absl::ToDoubleSeconds(round_trip);
  return std::max(burst_bytes, static_cast<double>(moved_bytes) / round_trips) > kWindowBytes / 2.0;
}

bool StartsSlowlyAfterPauses() {
  if (!SlowStartIsOn()) return false;
  const int trial = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool chosen = ChooseBbr(trial);
  close(trial);
  return !chosen;
}

}  // namespace thresher
