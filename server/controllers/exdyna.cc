// ExDyna (Yoon and Oh, CCGrid 2024): MiCRO's threshold, and boundaries that move a block at a time.
#include <algorithm>
#include <numeric>

#include "common/status.h"
#include "server/controllers/controller.h"

namespace thresher {
namespace {

// The partitions, counted in blocks, with their loads.
class Partitions {
 public:
  explicit Partitions(const Loads& loads) : vector_size_(loads.plan.bounds.back()) {
    for (uint32_t p = 0; p < loads.plan.num_partitions(); ++p) {
      starts_.push_back(std::min(loads.plan.bounds[p] / blocks_.size, blocks_.count));
      loads_.push_back(static_cast<int64_t>(loads.reports[p].load()));
    }
    starts_.push_back(blocks_.count);
    total_ = std::accumulate(loads_.begin(), loads_.end(), int64_t{0});
  }

  // The published sweep: a heavy partition gives a block to a light neighbour.
  void BalanceNeighbours() {
    const auto mean = static_cast<double>(std::max<int64_t>(1, total_ / std::ssize(loads_)));
    const auto block_load =
        static_cast<int64_t>(MulDiv(blocks_.size, static_cast<uint64_t>(total_), vector_size_));
    for (size_t p = 0; p + 1 < loads_.size(); ++p) {
      const auto [light, heavy] =
          loads_[p] < loads_[p + 1] ? std::pair(p, p + 1) : std::pair(p + 1, p);
      if (static_cast<double>(loads_[heavy]) / mean > 1.05 &&
          static_cast<double>(loads_[light]) / mean < 0.95238 && Give(heavy, light)) {
        loads_[heavy] -= block_load;
        loads_[light] += block_load;
      }
    }
  }

  // Moves each boundary by the load to its left, and so does not stall on a gradual slope.
  void BalancePrefixes() {
    int64_t excess = 0;
    for (size_t p = 0; p + 1 < loads_.size(); ++p) {
      excess += std::ssize(loads_) * loads_[p] - total_;
      if (20 * excess > total_) Give(p, p + 1);
      if (20 * excess < -total_) Give(p + 1, p);
    }
  }

  std::vector<uint64_t> Bounds() const {
    std::vector<uint64_t> bounds = starts_;
    for (uint64_t& bound : bounds) bound *= blocks_.size;
    bounds.back() = vector_size_;
    return bounds;
  }

 private:
  // Refuses if the giver would keep less than a quarter of an even share.
  bool Give(size_t giver, size_t taker) {
    const uint64_t held = starts_[giver + 1] - starts_[giver];
    if (held == 0 || (held - 1) * 4 * loads_.size() < blocks_.count) return false;
    giver < taker ? --starts_[taker] : ++starts_[giver];
    return true;
  }

  uint64_t vector_size_;
  Blocks blocks_{vector_size_};
  std::vector<uint64_t> starts_;
  std::vector<int64_t> loads_;
  int64_t total_ = 0;
};

class ExDynaController final : public Controller {
 public:
  explicit ExDynaController(bool by_prefix) : by_prefix_(by_prefix) {}

  Plan NextPlan(const Loads& loads) const override {
    Partitions partitions(loads);
    by_prefix_ ? partitions.BalancePrefixes() : partitions.BalanceNeighbours();
    return {NudgeThreshold(loads), partitions.Bounds()};
  }

 private:
  bool by_prefix_;
};

}  // namespace

ControllerOr MakeExDynaController(const wire::JobSpec& spec) {
  const auto option = spec.method_options().find("balance");
  const std::string balance = option == spec.method_options().end() ? "" : option->second;
  if (balance != "neighbour" && balance != "prefix") {
    return Invalid("balance is %s; this shard knows neighbour and prefix", Quote(balance));
  }
  return std::make_unique<ExDynaController>(balance == "prefix");
}

}  // namespace thresher
