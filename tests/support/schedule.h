// What the seeded schedules of faults share: the network, its faults, and a trace of the events.
#pragma once

#include <ostream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/support/network.h"

namespace thresher::test {

// The error for an invariant that does not hold.
template <typename... Args>
absl::Status Broken(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InternalError(absl::StrFormat(format, args...));
}

// Every choice comes from the network's generator, so one seed gives one schedule.
class Schedule {
 protected:
  // Faults come only within `longest_storm` of the start. `trace` may be null. The rest is for the
  // Network.
  template <typename... Args>
  Schedule(absl::Duration longest_storm, std::ostream* trace, Args&&... args)
      : network_(std::forward<Args>(args)...), trace_(trace), longest_storm_(longest_storm) {}

  uint64_t Below(uint64_t limit) { return network_.random()() % limit; }
  absl::Time InTicks(uint64_t most) {
    return network_.now() + static_cast<int64_t>(1 + Below(most)) * Network::kTick;
  }

  bool stormy() const {
    return faults_left_ > 0 && network_.now() < absl::UnixEpoch() + longest_storm_;
  }
  // While it is stormy: whether a fault comes now, as one in `fault_gap_` events does.
  bool DrawFault() {
    const bool comes = Below(fault_gap_) == 0;
    if (comes) --faults_left_;
    return comes;
  }

  void KillShard(uint32_t shard, bool restarts_at_once) {
    Note("kill s", shard);
    network_.StopShard(shard);
    if (restarts_at_once) network_.StartShard(shard);
  }
  // Cuts the process off from that shard, or else from all.
  void Cut(size_t process, std::optional<uint32_t> shard, absl::Time until) {
    for (uint32_t each = 0; each < network_.num_shards(); ++each) {
      if (each != shard.value_or(each)) continue;
      Note("cut w", process, " s", each);
      network_.Sever(each, process);
      cuts_.push_back({each, process, until});
    }
  }
  // Moves the clock. Cuts last through new connections, and killed shards come back sooner or
  // later.
  void TickNetwork() {
    network_.Tick();
    std::erase_if(cuts_, [&](const Severed& cut) { return cut.until <= network_.now(); });
    for (const Severed& cut : cuts_) network_.Sever(cut.shard, cut.process);
    for (uint32_t shard = 0; shard < network_.num_shards(); ++shard) {
      if (network_.shard(shard) != nullptr || (stormy() && Below(2) == 0)) continue;
      Note("start s", shard);
      network_.StartShard(shard);
    }
  }
  // Delivers the path's next message, and lets a worker act on it. See Network::Deliver.
  void Deliver(Path path, bool repeat = false) {
    if (trace_ != nullptr) Show(path, network_.Next(path).header);
    network_.Deliver(path, repeat);
    if (!path.up) network_.worker(path.rank).Tick(network_.now());
  }

  template <typename... Parts>
  void Note(const Parts&... parts) {
    if (trace_ == nullptr) return;
    *trace_ << network_.now() - absl::UnixEpoch() << ' ' << absl::StrCat(parts...) << '\n';
  }

  Network network_;
  uint64_t faults_left_ = 0;
  uint64_t fault_gap_ = 1;

 private:
  struct Severed {
    uint32_t shard;
    size_t process;
    absl::Time until;
  };

  void Show(Path path, const wire::Header& header) {
    std::string more;
    if (const wire::MemberStatus& own = header.member_status(); header.has_member_status()) {
      more = absl::StrFormat(", state %d at %d, job %x, contact %d%s%s%s", own.state(),
                             own.position().round(), own.position().job() % 256, own.contact(),
                             own.syncing() ? ", syncing" : "", own.merging() ? ", merging" : "",
                             own.final_weights() != 0 ? ", final" : "");
    } else if (const wire::RosterUpdate& update = header.roster_update();
               header.has_roster_update()) {
      more = absl::StrFormat(", running %d, dropped %d, head %d, %s", update.running() != 0,
                             update.dropped(), update.head().round(), update.waiting());
      if (update.keeper() != 0) more += ", with a keeper";
    }
    Note("w", path.rank, path.up ? " > s" : " < s", path.shard, ": kind ", header.body_case(),
         ", roster ", header.roster(), ", round ", header.round(), more);
  }

  std::ostream* const trace_;
  const absl::Duration longest_storm_;
  std::vector<Severed> cuts_;
};

}  // namespace thresher::test
