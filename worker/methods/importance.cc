#include "worker/methods/importance.h"

#include <algorithm>
#include <numeric>

#include "common/hash.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "kernels/top.h"
#include "worker/methods/method.h"
#include "worker/step/picker.h"

namespace thresher {
namespace {

constexpr double kLowestBase = 1e-30;
constexpr double kHighestBase = 1e30;

class ImportancePicker final : public Picker {
 public:
  ImportancePicker(ImportanceRules rules, bool steered)
      : Picker({.steered = steered, .steered_by_selected = steered, .needs_weights = true}),
        rules_(rules) {}

  Plan FirstPlan(const JobShape& shape) const override {
    return {rules_.tau0, {0, shape.num_grains()}};
  }

  Picks Pick(Step& step, wire::LoadReport& report) override {
    const std::vector<uint32_t> markers = rules_.Markers(step.shape.world_size(), step.number());
    if (std::ranges::count(markers, step.rank) == 0) return Deal({}, DealingFor(step));

    std::vector<Piece> tensors = WeightedTensors(step);
    const Gradient weighted = {tensors, step.gradient.scaling};
    std::vector<Moments> moments(tensors.size());
    THRESHER_RETURN_IF_ERROR(step.backend->SumScores(weighted, moments));
    const double base = std::clamp(step.progress.assignment.threshold, kLowestBase, kHighestBase);
    for (size_t t = 0; t < tensors.size(); ++t) {
      const uint64_t size = tensors[t].range.size();
      tensors[t].threshold = static_cast<float>(rules_.Threshold(base, moments[t], size));
      // Tells the controller whether there was anything to mark.
      if (moments[t].sum > 0) report.set_candidates(report.candidates() + size);
    }
    const ScanRule rule = {.range = {0, step.shape.num_grains()},
                           .capacity = 4 * step.target(),
                           .draw_key = rules_.DrawKey(step.rank, step.number())};
    THRESHER_ASSIGN_OR_RETURN(step.scan, ScanRange(*step.backend, weighted, rule));
    THRESHER_RETURN_IF_ERROR(CollectAll(step, weighted, rule));
    report.set_load(step.scan.count);
    return step.backend->Deal(DealingFor(step));
  }

 private:
  // A piece for each tensor that is not empty.
  static std::vector<Piece> WeightedTensors(const Step& step) {
    std::vector<Piece> pieces;
    for (size_t tensor = 0; tensor < step.layout.tensors().size(); ++tensor) {
      const Range range = step.layout.RangeOf(tensor);
      step.gradient.ForEachPart(range, [&](const Piece& part) { pieces.push_back(part); });
      step.weights.ForEachPart(range, [&](const Piece& part) {
        pieces.back().weights = part.data;
        pieces.back().weight_dtype = part.dtype;
      });
    }
    return pieces;
  }

  const ImportanceRules rules_;
};

}  // namespace

double ImportanceRules::Threshold(double base, Moments moments, uint64_t size) const {
  const double mean = moments.sum / static_cast<double>(size);
  const double variance = std::max(0.0, moments.squares / static_cast<double>(size) - mean * mean);
  const double spread = mean > 0 ? variance / mean : 0;
  return std::clamp(base + (spread > v0 ? gamma : -gamma) * spread, base / 10, 10 * base);
}

std::vector<uint32_t> ImportanceRules::Markers(uint32_t world_size, uint64_t step) const {
  std::vector<uint32_t> ranks(world_size);
  std::iota(ranks.begin(), ranks.end(), 0U);
  const auto count = static_cast<uint32_t>(std::min<uint64_t>(markers, world_size));
  for (uint32_t i = 0; i < count; ++i) {
    std::swap(ranks[i], ranks[i + DrawKey(kMaxWorkers + i, step) % (world_size - i)]);
  }
  ranks.resize(count);
  return ranks;
}

uint64_t ImportanceRules::DrawKey(uint32_t rank, uint64_t step) const {
  return Mix(Mix(Mix(seed) ^ step) ^ rank);
}

MethodOr MakeImportance(MethodOptions& options, wire::JobSpec& spec) {
  const bool steered = options.Choice("mode", {"steered", "fixed"}) == "steered";
  ImportanceRules rules;
  rules.tau0 = options.Number("tau0", rules.tau0, kLowestBase, kHighestBase);
  rules.gamma = options.Number("gamma", rules.gamma, 0, kHighestBase);
  rules.v0 = options.Number("v0", rules.v0, 0, kHighestBase);
  rules.markers = options.Integer("markers", rules.markers, 1, kMaxWorkers);
  rules.seed = options.Integer("seed", rules.seed, 0, UINT64_MAX);
  return WithSharedSelection(std::make_unique<ImportancePicker>(rules, steered), spec);
}

}  // namespace thresher
