// Sites in the test's process, with a thread for each rank.
#pragma once

#include <array>
#include <barrier>
#include <random>

#include "tests/support/data.h"
#include "tests/support/matchers.h"
#include "tests/support/replicas.h"

namespace thresher::test {

inline constexpr std::array<uint64_t, 3> kSiteTensors = {2003, 5, 997};
inline constexpr uint64_t kSiteValues = 3005;

// For each value of the whole tensors, end to end, the rank that holds it.
using Holders = std::vector<int>;

// Runs of any length, so that many grains are split.
inline Holders Scatter(int size, uint64_t seed) {
  std::mt19937_64 random(seed);
  Holders holders;
  while (holders.size() < kSiteValues) {
    holders.insert(holders.end(), 1 + random() % (seed % 2 == 0 ? 300 : 11),
                   static_cast<int>(random() % static_cast<uint64_t>(size)));
  }
  holders.resize(kSiteValues);
  return holders;
}

class Gatherer {
 public:
  explicit Gatherer(int size) : all_(static_cast<size_t>(size)), barrier_(size) {}

  SiteOptions For(int rank) {
    const auto gather = [this, rank](const std::string& own) {
      all_[static_cast<size_t>(rank)] = own;
      barrier_.arrive_and_wait();
      std::vector<std::string> all = all_;
      barrier_.arrive_and_wait();
      return all;
    };
    return {.rank = rank, .size = static_cast<int>(all_.size()), .gather = gather};
  }

 private:
  std::vector<std::string> all_;
  std::barrier<> barrier_;
};

// One rank's parts of the three tensors.
class Parts {
 public:
  Parts(Holders holders, int rank) : holders_(std::move(holders)), rank_(rank) {
    values = Of(Noise(kSiteValues, /*seed=*/7));
  }

  std::vector<float> Of(const std::vector<float>& whole) const {
    std::vector<float> own;
    for (size_t i = 0; i < kSiteValues; ++i) {
      if (holders_[i] == rank_) own.push_back(whole[i]);
    }
    return own;
  }

  // For memory that is laid out as `values` is.
  std::vector<Weights> Describe(std::vector<float>& memory) const {
    std::vector<Weights> all;
    size_t first = 0;
    std::span<float> rest = memory;
    for (const uint64_t size : kSiteTensors) {
      TensorPart part = {size, {}};
      size_t count = 0;
      for (uint64_t i = 0; i < size; ++i) {
        if (holders_[first + i] != rank_) continue;
        if (i == 0 || holders_[first + i - 1] != rank_) part.runs.push_back({i, 0});
        ++part.runs.back().size;
        ++count;
      }
      all.push_back({absl::StrCat("t", all.size()), Buffer::Of(rest.first(count)), part});
      rest = rest.subspan(count);
      first += size;
    }
    return all;
  }

  void Train(Replica& replica, Send send, uint64_t steps) {
    while (replica.step() < steps) {
      const uint64_t seed = 1000 * static_cast<uint64_t>(replica.member() + 1) + replica.step();
      std::vector<float> change = Of(Noise(kSiteValues, seed, 0.01F));
      if (send == Send::kGradients) {
        std::vector<Buffer> buffers;
        for (const Weights& each : Describe(change)) buffers.push_back(each.buffer);
        ASSERT_OK(replica.BeforeStep(buffers));
      }
      std::ranges::transform(values, change, values.begin(), std::plus());
      ASSERT_OK(replica.AfterStep());
    }
  }

  std::vector<float> values;

 private:
  const Holders holders_;
  const int rank_;
};

// Calls work(options, parts) on each rank of a site, and returns its whole weights afterwards.
template <typename Work>
std::vector<float> OnSite(const ReplicaOptions& options, int size, uint64_t seed, Work work) {
  const Holders holders = Scatter(size, seed);
  Gatherer gatherer(size);
  const auto parts = OnRanks(size, [&](int rank) {
    ReplicaOptions own = options;
    own.site = gatherer.For(rank);
    Parts mine(holders, rank);
    work(own, mine);
    return mine.values;
  });
  std::vector<float> whole;
  std::vector<size_t> taken(parts.size());
  for (const int holder : holders) {
    const auto rank = static_cast<size_t>(holder);
    whole.push_back(parts[rank][taken[rank]++]);
  }
  return whole;
}

}  // namespace thresher::test
