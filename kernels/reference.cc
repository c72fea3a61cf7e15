#include "kernels/reference.h"

#include <algorithm>
#include <map>

#include "kernels/mean.h"

namespace thresher::reference {
namespace {

enum class Pieces { kActive, kAll };

// Calls visit(index, value) with a reference to each gradient value in `window`.
template <typename Visitor>
void ForEachValue(const Gradient& gradient, Range window, Pieces which, Visitor visit) {
  gradient.ForEachPart(window, [&](const Piece& part) {
    if (part.idle && which == Pieces::kActive) return;
    Dispatch(part.dtype, [&]<typename G>(G) {
      for (uint64_t i = part.range.begin; i < part.range.end; ++i) visit(i, *part.At<G>(i));
    });
  });
}

bool IsIdle(const Gradient& gradient, uint64_t index) {
  bool idle = false;
  gradient.ForEachPart({index, index + 1}, [&](const Piece& part) { idle = part.idle; });
  return idle;
}

class ReferenceBackend final : public Backend {
 public:
  explicit ReferenceBackend(uint64_t vector_size) : residual_(vector_size) {}

  absl::Status BeginScan(const ScanRule& rule) override {
    rule_ = rule;
    finite_ = true;
    found_.clear();
    return absl::OkStatus();
  }

  absl::Status Scan(const Gradient& part) override {
    ForEachValue(part, All(), Pieces::kActive,
                 [&](uint64_t, auto g) { finite_ &= IsFinite(ToFloat(g)); });
    ForEachValue(part, rule_.range, Pieces::kActive, [&](uint64_t i, auto g) {
      const float magnitude = Magnitude(Accumulate(ToFloat(g), residual_[i], part.scaling.in));
      if (magnitude >= rule_.threshold) found_[i] = magnitude;
    });
    return absl::OkStatus();
  }

  absl::Status FinishScan(ScanResult& result) override {
    result = {finite_, found_.size(), {}};
    if (found_.size() <= rule_.capacity) {
      for (const auto& [index, magnitude] : found_) result.candidates.Add(index, magnitude);
    }
    return absl::OkStatus();
  }

  absl::Status Gather(const Gradient& gradient, Runs runs, WireType wire, void* out) override {
    Dispatch(wire, [&]<typename W>(W) {
      W* next = static_cast<W*>(out);
      ForEachSelected(gradient, runs, [&]<typename G>(uint64_t i, G g) {
        const float a = Accumulate(ToFloat(g), residual_[i], gradient.scaling.in);
        *next++ = IsIdle(gradient, i)
                      ? W{}
                      : Contribution<W>(a, ContributionLimit<G, W>(gradient.scaling));
      });
    });
    return absl::OkStatus();
  }

  absl::Status Commit(const Gradient& gradient, std::span<const Update> updates,
                      WireType wire) override {
    ForEachValue(gradient, All(), Pieces::kActive, [&](uint64_t i, auto g) {
      residual_[i] = Accumulate(ToFloat(g), residual_[i], gradient.scaling.in);
    });
    ForEachValue(gradient, All(), Pieces::kAll, [](uint64_t, auto& g) { g = {}; });
    Dispatch(wire, [&]<typename W>(W) {
      for (const Update& update : updates) {
        const W* mean = static_cast<const W*>(update.means);
        ForEachSelected(gradient, update.runs, [&]<typename G>(uint64_t i, G& g) {
          const float limit = ContributionLimit<G, W>(gradient.scaling);
          if (!IsIdle(gradient, i)) residual_[i] -= ToFloat(Contribution<W>(residual_[i], limit));
          g = Applied<G>(*mean++, gradient.scaling);
        });
      }
    });
    return absl::OkStatus();
  }

  absl::Status FillWithNan(const Gradient& gradient) override {
    ForEachValue(gradient, All(), Pieces::kAll,
                 []<typename G>(uint64_t, G& g) { g = NotANumber<G>(); });
    return absl::OkStatus();
  }

  absl::Status ReadResidual(uint64_t begin, std::span<float> out) override {
    std::copy_n(residual_.data() + begin, out.size(), out.begin());
    return absl::OkStatus();
  }

  absl::Status WriteResidual(uint64_t begin, std::span<const float> values) override {
    std::ranges::copy(values, residual_.data() + begin);
    return absl::OkStatus();
  }

 private:
  Range All() const { return {0, residual_.size()}; }

  template <typename Visitor>
  void ForEachSelected(const Gradient& gradient, Runs runs, Visitor visit) const {
    for (size_t run = 0; run < runs.starts.size(); ++run) {
      ForEachValue(gradient, runs.Run(run, residual_.size()), Pieces::kAll, visit);
    }
  }

  std::vector<float> residual_;
  ScanRule rule_;
  bool finite_ = true;
  std::map<uint64_t, float> found_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(uint64_t vector_size) {
  return std::make_unique<ReferenceBackend>(vector_size);
}

Candidates Top(const Gradient& gradient, std::span<const float> residual, Range range,
               uint64_t count) {
  std::vector<std::pair<uint64_t, float>> all;
  ForEachValue(gradient, range, Pieces::kActive, [&](uint64_t i, auto g) {
    all.emplace_back(i, Magnitude(Accumulate(ToFloat(g), residual[i], gradient.scaling.in)));
  });
  std::stable_sort(all.begin(), all.end(), [](auto a, auto b) { return a.second > b.second; });
  all.resize(std::min<uint64_t>(count, all.size()));
  std::ranges::sort(all);
  Candidates top;
  for (const auto& [index, magnitude] : all) top.Add(index, magnitude);
  return top;
}

bool Mean(std::span<const void* const> inputs, uint64_t count, WireType wire, void* out) {
  return Dispatch(wire, [&]<typename W>(W) {
    return ScalarMean(inputs, {0, count}, static_cast<W*>(out));
  });
}

}  // namespace thresher::reference
