#include "kernels/reference.h"

#include <algorithm>
#include <array>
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
    part.ForEachPart(rule_.range, [&](Piece piece) {
      const float threshold = std::max(piece.threshold, rule_.threshold);
      if (!rule_.draw_key) piece.weights = nullptr;
      for (uint64_t i = piece.range.begin; i < piece.range.end && !piece.idle; ++i) {
        const float score = Score(piece, i, part.scaling.in);
        if (rule_.draw_key ? IsMarked(score, threshold, Draw(*rule_.draw_key, i))
                           : score >= threshold) {
          found_[i] = score;
        }
      }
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

  absl::Status SumScores(const Gradient& gradient, std::span<Moments> out) override {
    std::ranges::transform(gradient.pieces, out.begin(), [&](const Piece& piece) {
      Moments total;
      for (uint64_t at = piece.range.begin; at < piece.range.end && !piece.idle;) {
        std::array<Moments, kMomentLanes> lanes;
        for (uint64_t i = 0; i < kMomentChunk && at < piece.range.end; ++i) {
          lanes[i % kMomentLanes].Add(Score(piece, at++, gradient.scaling.in, gradient.bare));
        }
        Moments chunk;
        for (const Moments lane : lanes) chunk.Join(lane);
        total.Join(chunk);
      }
      return total;
    });
    return absl::OkStatus();
  }

  absl::Status Merge(const Pairs& a, const Pairs& b, Pairs& sum) override {
    std::map<uint64_t, float> all;
    for (const Pairs* pairs : {&a, &b}) {
      for (size_t i = 0; i < pairs->size(); ++i) {
        const auto [entry, added] = all.emplace(pairs->indices[i], pairs->values[i]);
        if (!added) entry->second = AddFinite(entry->second, pairs->values[i]);
      }
    }
    sum = {};
    for (const auto& [index, value] : all) sum.Add(index, value);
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
        const float* refund = update.refunds;
        ForEachSelected(gradient, update.runs, [&]<typename G>(uint64_t i, G& g) {
          const float limit = ContributionLimit<G, W>(gradient.scaling);
          if (!IsIdle(gradient, i)) residual_[i] -= ToFloat(Contribution<W>(residual_[i], limit));
          if (refund != nullptr) residual_[i] = AddFinite(residual_[i], *refund++);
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

  float Score(const Piece& piece, uint64_t index, float factor, bool bare = false) const {
    const auto value = [&](const void* data, DType dtype) {
      return Dispatch(dtype, [&]<typename T>(T) {
        return ToFloat(static_cast<const T*>(data)[index - piece.range.begin]);
      });
    };
    const float magnitude =
        Magnitude(Accumulate(value(piece.data, piece.dtype), bare ? 0 : residual_[index], factor));
    if (piece.weights == nullptr) return magnitude;
    return Importance(magnitude, value(piece.weights, piece.weight_dtype));
  }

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
