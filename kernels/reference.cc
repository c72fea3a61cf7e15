#include "kernels/reference.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "common/job/limits.h"
#include "common/status.h"
#include "common/wire/codec.h"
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

// Sorts from the largest down, and equal ones by index.
using Ranked = std::vector<std::pair<uint64_t, float>>;
Ranked ByMagnitude(const std::map<uint64_t, float>& found) {
  Ranked all(found.begin(), found.end());
  std::stable_sort(all.begin(), all.end(), [](auto a, auto b) { return a.second > b.second; });
  return all;
}

// Where the selection's grains are in the vector.
absl::StatusOr<std::vector<uint64_t>> GrainsIn(const Selection& selection) {
  std::vector<uint64_t> grains(selection.size());
  std::iota(grains.begin(), grains.end(), uint64_t{0});
  if (selection.list) {
    THRESHER_ASSIGN_OR_RETURN(grains, selection.list->Indices());
  }
  for (uint64_t& index : grains) index = selection.stripes.GlobalIndex(selection.shard, index);
  return grains;
}

template <typename Codec>
void Encode(std::vector<float> values, void* out) {
  while (values.size() % Codec::kBlockValues != 0) values.push_back(0);
  for (size_t block = 0; block < values.size() / Codec::kBlockValues; ++block) {
    Codec::Encode(&values[block * Codec::kBlockValues],
                  static_cast<uint8_t*>(out) + block * Codec::kBlockBytes);
  }
}

float Decoded(WireType wire, const void* blocks, uint64_t position) {
  return Dispatch(wire, [&]<typename Codec>(Codec) {
    return ValueAt<Codec>(static_cast<const uint8_t*>(blocks), position);
  });
}

template <typename Codec>
bool NarrowMean(std::span<const void* const> inputs, uint64_t count, void* out) {
  std::vector<float> means;
  for (uint64_t i = 0; i < count || i % Codec::kBlockValues != 0; ++i) {
    float sum = -0.0F;
    for (const void* input : inputs) {
      const auto* blocks = static_cast<const uint8_t*>(input);
      if (!Codec::IsValid(blocks + i / Codec::kBlockValues * Codec::kBlockBytes)) return false;
      sum += ValueAt<Codec>(blocks, i);
    }
    means.push_back(
        Saturate(sum / static_cast<float>(inputs.size()), Codec::Limit(kLargest<float>)));
  }
  Encode<Codec>(means, out);
  return true;
}

Findings Absorb(const Sharing& sharing, const Piece& block) {
  Findings found;
  VisitUnsentType(sharing.dtype, [&]<typename E>(E) {
    E* const unsent = static_cast<E*>(sharing.unsent);
    const Gradient weights = {{&block, 1}, {}};
    const auto value_at = [&]<typename W>(uint64_t i, W weight) {
      return ReplicaValue<W, E>{
          .shared = sharing.shared[i],
          .unsent = ToFloat(unsent[i]),
          .weight = ToFloat(weight),
          .advance = sharing.advance != nullptr ? sharing.advance[i] : Float8{}};
    };
    ForEachValue(weights, block.range, Pieces::kAll, [&](uint64_t i, auto weight) {
      found.Join(value_at(i, weight).Inspect(sharing.look_ahead, i, block.shift));
    });
    if (!(FromBits(found.largest_bits) <= sharing.limit)) return;
    ForEachValue(weights, block.range, Pieces::kAll, [&]<typename W>(uint64_t i, W& weight) {
      ReplicaValue<W, E> value = value_at(i, weight);
      value.Absorb(sharing.look_ahead, sharing.kept, sharing.advance_rate);
      if (sharing.advance != nullptr) sharing.advance[i] = value.advance;
      unsent[i] = Stored<E>(value.unsent);
      if (!sharing.holds_weights) weight = Stored<W>(value.weight);
    });
  });
  return found;
}

class ReferenceBackend final : public Backend {
 public:
  ReferenceBackend(uint64_t num_grains, uint32_t grain)
      : Backend(num_grains, grain), residual_(num_grains * grain) {}

  absl::Status BeginScan(const ScanRule& rule) override {
    rule_ = rule;
    finite_ = true;
    found_.clear();
    return absl::OkStatus();
  }

  absl::Status Scan(const Gradient& part) override {
    ForEachValue(part, All(), Pieces::kActive,
                 [&](uint64_t, auto g) { finite_ &= IsFinite(ToFloat(g)); });
    part.ForEachPart(ValuesOf(rule_.range), [&](Piece piece) {
      const float threshold = std::max(piece.threshold, rule_.threshold);
      if (!rule_.draw_key) piece.weights = nullptr;
      for (uint64_t i = GrainsOf(piece).begin; i < GrainsOf(piece).end && !piece.idle; ++i) {
        std::array<float, kMaxGrain> scores = {};
        const Range values = Intersect(ValuesOf({i, i + 1}), piece.range);
        for (uint64_t j = 0; j < values.size(); ++j) {
          scores[j] = Score(piece, values.begin + j, part.scaling.in * piece.boost);
        }
        const float score = GrainMagnitude(scores.data(), grain());
        if (rule_.draw_key ? IsMarked(score, threshold, Draw(*rule_.draw_key, i))
                           : score >= threshold) {
          found_[i] = score;
        }
      }
    });
    return absl::OkStatus();
  }

  absl::StatusOr<ScanResult> FinishScan() override {
    const ScanResult result = {finite_, found_.size()};
    if (result.count > rule_.capacity) found_.clear();
    return result;
  }

  absl::Status KeepLargest(const Gradient& gradient, Range range, uint64_t count) override {
    THRESHER_RETURN_IF_ERROR(BeginScan({range, 0, range.size()}));
    THRESHER_RETURN_IF_ERROR(Scan(gradient));
    Ranked all = ByMagnitude(found_);
    all.resize(std::min<uint64_t>(count, all.size()));
    found_ = {all.begin(), all.end()};
    return absl::OkStatus();
  }

  absl::StatusOr<CandidateSummary> Summarise() override {
    std::vector<uint64_t> nonzero;
    for (const auto& [index, magnitude] : found_) {
      if (magnitude != 0) nonzero.push_back(index);
    }
    CandidateSummary summary = {found_.size(), nonzero.size()};
    const Ranked all = ByMagnitude(found_);
    for (const uint64_t rank : CandidateSummary::MagnitudeRanks(all.size())) {
      summary.keys.push_back(KeyOf(all[rank - 1].second));
    }
    for (const uint64_t rank : CandidateSummary::PositionRanks(nonzero.size())) {
      summary.positions.push_back(nonzero[rank - 1]);
    }
    return summary;
  }

  absl::StatusOr<std::vector<CodedList>> Deal(const Dealing& dealing) override {
    std::vector<std::vector<uint64_t>> indices(dealing.stripes.num_shards());
    std::vector<std::vector<uint16_t>> keys(indices.size());
    KeyBounds bounds;
    for (const auto& [index, magnitude] : std::exchange(found_, {})) {
      const auto [shard, local] = dealing.stripes.Locate(index);
      indices[shard].push_back(local);
      keys[shard].push_back(
          static_cast<uint16_t>(KeyOf(magnitude) >> dealing.key_shift.value_or(0)));
      bounds.Include(KeyOf(magnitude));
    }
    std::vector<CodedList> lists;
    for (uint32_t shard = 0; shard < indices.size(); ++shard) {
      ListWriter writer(dealing.ShapeAt(shard, indices[shard].size(), bounds));
      writer.Append(indices[shard], keys[shard]);
      lists.push_back(std::move(writer).Finish());
    }
    return lists;
  }

  absl::StatusOr<Candidates> TakeCandidates() override {
    Candidates candidates;
    for (const auto& [index, magnitude] : std::exchange(found_, {}))
      candidates.Add(index, magnitude);
    return candidates;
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

  absl::Status Gather(const Gradient& gradient, const Selection& selection, WireType wire,
                      void* out) override {
    THRESHER_ASSIGN_OR_RETURN(const std::vector<uint64_t> grains, GrainsIn(selection));
    std::vector<float> values(grains.size() * grain());
    Dispatch(wire, [&]<typename Codec>(Codec) {
      const auto contribute = [&]<typename G>(uint64_t position, uint64_t i, G g) {
        values[position] = Saturate(Accumulate(ToFloat(g), residual_[i], gradient.scaling.in),
                                    ContributionLimit<G, Codec>(gradient.scaling));
      };
      ForEachSelected(gradient, grains, Pieces::kActive, contribute);
      Encode<Codec>(values, out);
    });
    return absl::OkStatus();
  }

  absl::Status Commit(const Gradient& gradient, std::span<const Update> updates,
                      WireType wire) override {
    ForEachValue(gradient, All(), Pieces::kActive, [&](uint64_t i, auto g) {
      residual_[i] = Accumulate(ToFloat(g), residual_[i], gradient.scaling.in);
    });
    ForEachValue(gradient, All(), Pieces::kAll, [](uint64_t, auto& g) { g = {}; });
    const auto settle = [&]<typename G>(const Update& update, uint64_t position, uint64_t i, G& g) {
      float& e = residual_[i];
      e = AddFinite(e, -Decoded(wire, update.sent, position));
      if (update.refunds != nullptr) e = AddFinite(e, update.refunds[position]);
      g = Applied<G>(Decoded(wire, update.means, position), gradient.scaling);
    };
    return ForEachUpdated(gradient, updates, settle);
  }

  float* TakeResidual() override {
    taken_ = true;
    return arrays_.emplace_back(std::exchange(residual_, std::vector<float>(All().size()))).data();
  }

  absl::StatusOr<void*> AddArray(ArrayType /*type*/) override {
    return arrays_.emplace_back(residual_.size()).data();
  }

  absl::StatusOr<Survey> SweepWeights(Sweep sweep, std::span<const Piece> weights,
                                      const Sharing& sharing) override {
    Survey survey(weights.size());
    for (size_t piece = 0; piece < weights.size(); ++piece) {
      ForEachBlock(weights[piece], kSweepBlock, [&](const Piece& block) {
        if (sweep == Sweep::kAbsorb) return survey.Add(piece, Absorb(sharing, block));
        ForEachValue({{&block, 1}, {}}, All(), Pieces::kAll, [&](uint64_t i, auto& weight) {
          survey.Add(piece, SweepValue(sweep, sharing, i, block.shift, weight));
        });
      });
    }
    return survey;
  }

  absl::Status Share(std::span<const Piece> weights, const Sharing& sharing,
                     std::span<const Update> updates, WireType wire) override {
    const auto share = [&](const Update& update, uint64_t position, uint64_t i, auto& weight) {
      float taken = Decoded(wire, update.sent, position);
      if (update.refunds != nullptr) taken -= update.refunds[position];
      ShareValue(sharing, i, weight, taken, Decoded(wire, update.means, position));
    };
    return ForEachUpdated({weights, {}}, updates, share);
  }

  absl::Status Scale(const Gradient& unsent, const Selection& selection, float factor) override {
    THRESHER_ASSIGN_OR_RETURN(const std::vector<uint64_t> grains, GrainsIn(selection));
    ForEachSelected(unsent, grains, Pieces::kAll,
                    [&](uint64_t, uint64_t, auto& value) { ScaleValue(value, factor); });
    return absl::OkStatus();
  }

  absl::Status FillWithNan(const Gradient& gradient) override {
    ForEachValue(gradient, All(), Pieces::kAll,
                 []<typename G>(uint64_t, G& g) { g = NotANumber<G>(); });
    return absl::OkStatus();
  }

  float* residual() override { return taken_ ? nullptr : residual_.data(); }

  absl::Status Download(const void* from, std::span<std::byte> out) override {
    std::copy_n(static_cast<const std::byte*>(from), out.size(), out.begin());
    return absl::OkStatus();
  }

  absl::Status Upload(std::span<const std::byte> bytes, void* to) override {
    std::ranges::copy(bytes, static_cast<std::byte*>(to));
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

  // Calls visit(position in the selection, index, value).
  template <typename Visitor>
  void ForEachSelected(const Gradient& gradient, std::span<const uint64_t> grains, Pieces which,
                       Visitor visit) const {
    for (size_t n = 0; n < grains.size(); ++n) {
      ForEachValue(gradient, ValuesOf({grains[n], grains[n] + 1}), which,
                   [&](uint64_t i, auto& g) { visit(n * grain() + i % grain(), i, g); });
    }
  }

  // Calls visit(update, position in its selection, index, value).
  template <typename Visitor>
  absl::Status ForEachUpdated(const Gradient& gradient, std::span<const Update> updates,
                              Visitor visit) const {
    for (const Update& update : updates) {
      THRESHER_ASSIGN_OR_RETURN(const std::vector<uint64_t> grains, GrainsIn(*update.selection));
      ForEachSelected(gradient, grains, Pieces::kAll, [&](uint64_t position, uint64_t i, auto& g) {
        visit(update, position, i, g);
      });
    }
    return absl::OkStatus();
  }

  std::vector<float> residual_;
  std::vector<std::vector<float>> arrays_;
  ScanRule rule_;
  bool taken_ = false;  // The residual then stays at zero.
  bool finite_ = true;
  std::map<uint64_t, float> found_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(uint64_t num_grains, uint32_t grain) {
  return std::make_unique<ReferenceBackend>(num_grains, grain);
}

bool Mean(std::span<const void* const> inputs, uint64_t count, WireType wire, void* out) {
  return Dispatch(wire, [&]<typename Codec>(Codec) {
    if constexpr (Codec::kBlockValues == 1) {
      return ScalarMean(inputs, {0, count}, static_cast<typename Codec::Value*>(out));
    } else {
      return NarrowMean<Codec>(inputs, count, out);
    }
  });
}

}  // namespace thresher::reference
