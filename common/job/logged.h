// The numbers that a program logs, as means by name.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/job/limits.h"
#include "common/wire/message.h"
#include "proto/wire.pb.h"

namespace thresher {

class LoggedMeans {
 public:
  // Whether Add would take that name. Names stay known after Take.
  bool HasRoomFor(const std::string& name) const {
    return sums_.size() < kMaxLoggedNames || sums_.contains(name);
  }

  void Add(const std::string& name, double mean, uint32_t count = 1) {
    if (!HasRoomFor(name) || count == 0) return;
    Sum& sum = sums_[name];
    sum.total += mean * count;
    sum.count += count;
  }

  // Adds what a peer has sent, whose names may be any bytes.
  void AddAll(const google::protobuf::RepeatedPtrField<wire::Logged>& means) {
    for (const wire::Logged& each : means) {
      Add(CleanReason(each.name().substr(0, kMaxLoggedNameBytes)), each.mean(), each.count());
    }
  }

  // Those that have had a value since they were last taken, if that was at least `interval` ago.
  std::vector<wire::Logged> Take(absl::Time now = absl::UnixEpoch(), absl::Duration interval = {}) {
    std::vector<wire::Logged> means;
    for (auto& [name, sum] : sums_) {
      if (sum.count == 0 || now < sum.taken_at + interval) continue;
      wire::Logged& logged = means.emplace_back();
      logged.set_name(name);
      logged.set_mean(static_cast<float>(sum.total / static_cast<double>(sum.count)));
      logged.set_count(static_cast<uint32_t>(std::min<uint64_t>(sum.count, UINT32_MAX)));
      sum = {.taken_at = now};
    }
    return means;
  }

 private:
  struct Sum {
    double total = 0;
    uint64_t count = 0;
    absl::Time taken_at = absl::InfinitePast();
  };

  std::map<std::string, Sum> sums_;
};

// Puts each of `means` in the place of the one with its name, or after the others.
template <typename Means>
void UpdateLogged(const Means& means, google::protobuf::RepeatedPtrField<wire::Logged>& latest) {
  for (const wire::Logged& each : means) {
    const auto found = std::find_if(latest.begin(), latest.end(), [&](const wire::Logged& old) {
      return old.name() == each.name();
    });
    if (found != latest.end()) {
      *found = each;
    } else if (static_cast<size_t>(latest.size()) < kMaxLoggedNames) {
      *latest.Add() = each;
    }
  }
}

}  // namespace thresher
