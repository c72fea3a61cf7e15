#include "worker/replica/checkpoint.h"

#include <algorithm>

#include "common/status.h"

namespace thresher {
namespace {

using Arrays = ReplicaState::Arrays;

constexpr size_t kPartValues = size_t{1} << 20;

Send SendOf(const Config& config) {
  return config.spec.replication().sends_gradients() ? Send::kGradients : Send::kUpdates;
}

// One tensor of a replica.
struct Place {
  Range range() const { return of.config.layout.RangeOf(tensor); }

  absl::Status Read(const float* array, std::vector<float>& out) const {
    out.resize(array != nullptr ? range().size() : 0);
    if (out.empty()) return absl::OkStatus();
    return of.carried.backend().Download(array + range().begin,
                                         std::as_writable_bytes(std::span(out)));
  }

  // No values stand for zeros.
  absl::Status Write(std::span<const float> values, float* array) const {
    if (array == nullptr) return absl::OkStatus();
    const std::vector<float> zeros(values.empty() ? range().size() : 0);
    return of.carried.backend().Upload(std::as_bytes(values.empty() ? zeros : values),
                                       array + range().begin);
  }

  // The weights that θ and e give, with no change since.
  template <typename W>
  float Settled(const Arrays& arrays, size_t i) const {
    const float residual = arrays.residual.empty() ? 0 : arrays.residual[i];
    return ToFloat(
        AsWeight<W>(LookAhead(arrays.shared[i], residual, of.weights.sharing().look_ahead)));
  }

  template <typename W>
  absl::Status ReadWeights(std::vector<float>& out) const {
    out.resize(range().size());
    std::vector<W> part;
    for (size_t begin = 0; begin < out.size(); begin += part.size()) {
      part.resize(std::min(kPartValues, out.size() - begin));
      THRESHER_RETURN_IF_ERROR(of.weights.Read(of.weights.offset_bytes(tensor) + begin * sizeof(W),
                                               std::as_writable_bytes(std::span(part))));
      std::ranges::transform(part, &out[begin], [](W each) { return ToFloat(each); });
    }
    return absl::OkStatus();
  }

  template <typename W>
  absl::Status ReadBase(std::vector<float>& out) const {
    if (const float* base = of.weights.sharing().base) return Read(base, out);
    if (of.weights.absorbed()) return ReadWeights<W>(out);
    Arrays arrays;
    THRESHER_RETURN_IF_ERROR(Read(of.weights.sharing().shared, arrays.shared));
    THRESHER_RETURN_IF_ERROR(Read(of.carried.backend().residual(), arrays.residual));
    for (size_t i = 0; i < arrays.shared.size(); ++i) arrays.shared[i] = Settled<W>(arrays, i);
    out = std::move(arrays.shared);
    return absl::OkStatus();
  }

  absl::Status Save(ReplicaState::Array array, std::vector<float>& out) const {
    const Sharing& sharing = of.weights.sharing();
    if (array == &Arrays::residual) return Read(of.carried.backend().residual(), out);
    if (array == &Arrays::momentum) return Read(sharing.momentum, out);
    if (array == &Arrays::shared || sharing.shared == nullptr) return Read(sharing.shared, out);
    return Dispatch(of.weights.buffer(tensor).dtype, [&]<typename W>(W) {
      return array == &Arrays::base ? ReadBase<W>(out) : ReadWeights<W>(out);
    });
  }

  // Keeps the change that is not yet in the residual, whatever options it was saved under.
  template <typename W>
  absl::Status LoadWeights(const Arrays& arrays) const {
    float* const base_array = of.weights.sharing().base;
    std::vector<W> own(range().size());
    std::vector<float> base(own.size());
    for (size_t i = 0; i < own.size(); ++i) {
      const bool exact = !arrays.weights.empty();
      base[i] = exact && base_array != nullptr ? arrays.base[i] : Settled<W>(arrays, i);
      float weight = exact ? arrays.weights[i] : base[i];
      if (exact && base[i] != arrays.base[i]) weight = base[i] + (weight - arrays.base[i]);
      own[i] = IsFinite(weight) ? AsWeight<W>(weight) : NotANumber<W>();
    }
    THRESHER_RETURN_IF_ERROR(Write(base, base_array));
    return of.weights.Write(of.weights.offset_bytes(tensor), std::as_bytes(std::span(own)));
  }

  const Checkpoint& of;
  size_t tensor;
};

absl::Status CheckArrays(const Arrays& arrays, uint64_t size, const ReplicaState& state) {
  const bool updates = state.send == Send::kUpdates;
  const uint64_t saved = SizeOf(arrays);
  if (saved != size && (saved > 0 || updates || !state.portable())) {
    return Invalid("it has %d values and this replica's has %d", saved, size);
  }
  if (size == 0) return absl::OkStatus();
  if (updates && arrays.shared.empty()) return Invalid("it lacks the shared weights");
  if (updates && !state.portable() && arrays.weights.empty())
    return Invalid("it lacks the weights");
  if (arrays.weights.size() != arrays.base.size()) return Invalid("it lacks weights or their base");
  if (!state.portable() && arrays.residual.empty()) return Invalid("it lacks the residual");
  for (const auto* array : {&arrays.shared, &arrays.momentum, &arrays.residual}) {
    if (!std::ranges::all_of(*array, IsFinite)) return Invalid("it holds Inf or NaN");
  }
  return absl::OkStatus();
}

absl::Status CheckTensors(const Layout& layout, const ReplicaState& state) {
  THRESHER_RETURN_IF_ERROR(ArraysIn(state).status());
  std::vector<std::string> names;
  for (const Arrays& arrays : state.tensors) names.push_back(arrays.name);
  THRESHER_ASSIGN_OR_RETURN(const std::vector<size_t> places, layout.FindAll(names));
  for (size_t i = 0; i < places.size(); ++i) {
    const uint64_t size = layout.tensors()[places[i]].size;
    THRESHER_RETURN_IF_ERROR(
        WithContext(CheckArrays(state.tensors[i], size, state), "tensor " + Quote(names[i])));
  }
  return absl::OkStatus();
}

}  // namespace

uint64_t SizeOf(const Arrays& tensor) {
  uint64_t size = 0;
  for (const auto& [name, array] : kReplicaArrays) size = std::max(size, (tensor.*array).size());
  return size;
}

absl::StatusOr<uint32_t> ArraysIn(const ReplicaState& state) {
  uint32_t present = 0;
  for (uint32_t bit = 1; const auto& [name, field] : kReplicaArrays) {
    const auto has = [array = field](const Arrays& tensor) { return !(tensor.*array).empty(); };
    if (std::ranges::any_of(state.tensors, has)) present |= bit;
    for (const Arrays& tensor : state.tensors) {
      if ((present & bit) == 0 || (tensor.*field).size() == SizeOf(tensor)) continue;
      return Invalid("tensor %s has %d values, but %d in %s", Quote(tensor.name), SizeOf(tensor),
                     (tensor.*field).size(), name);
    }
    bit *= 2;
  }
  return present;
}

absl::StatusOr<ReplicaState> Checkpoint::Save(Kind kind) const {
  ReplicaState state;
  state.send = SendOf(config);
  state.exchange = carried.SaveProgress();
  if (kind == Kind::kPortable) state.exchange = WithoutOwner(std::move(state.exchange));
  for (const Tensor& tensor : config.layout.tensors()) {
    const Place place = {*this, state.tensors.size()};
    Arrays& arrays = state.tensors.emplace_back(Arrays{tensor.name});
    for (const auto& [name, array] : kReplicaArrays) {
      const bool portable = array == &Arrays::shared || array == &Arrays::momentum;
      if (kind == Kind::kExact || (kind == Kind::kPortable && portable)) {
        THRESHER_RETURN_IF_ERROR(place.Save(array, arrays.*array));
      }
    }
  }
  return state;
}

absl::StatusOr<std::vector<float>> Checkpoint::SaveArray(size_t tensor,
                                                         ReplicaState::Array array) const {
  if (const size_t count = config.layout.tensors().size(); tensor >= count) {
    return Invalid("there is no tensor %d; the replica has %d", tensor, count);
  }
  std::vector<float> values;
  THRESHER_RETURN_IF_ERROR((Place{*this, tensor}.Save(array, values)));
  return values;
}

absl::Status Checkpoint::Check(const ReplicaState& state) const {
  if (state.send != SendOf(config)) {
    return Invalid("it sends %s and this replica sends %s", NameOf(state.send),
                   NameOf(SendOf(config)));
  }
  if (state.due != 0 && state.due < state.step) {
    return Invalid("its exchange was due at step %d, and it is at %d", state.due, state.step);
  }
  for (const float change : {state.changes.usual, state.changes.unjudged}) {
    if (!(change >= 0 && IsFinite(change))) return Invalid("it has a change of %g", change);
  }
  return carried.Check(state.exchange, [&] { return CheckTensors(config.layout, state); });
}

absl::Status Checkpoint::Load(const ReplicaState& state, bool absorbed) const {
  const Sharing& sharing = weights.sharing();
  uint64_t fingerprint = 0;
  for (const Arrays& arrays : state.tensors) {
    const Place place = {*this, *config.layout.Find(arrays.name)};
    THRESHER_RETURN_IF_ERROR(place.Write(arrays.residual, carried.backend().residual()));
    if (sharing.shared == nullptr) continue;
    THRESHER_RETURN_IF_ERROR(place.Write(arrays.shared, sharing.shared));
    THRESHER_RETURN_IF_ERROR(place.Write(arrays.momentum, sharing.momentum));
    THRESHER_RETURN_IF_ERROR(Dispatch(weights.buffer(place.tensor).dtype,
                                      [&]<typename W>(W) { return place.LoadWeights<W>(arrays); }));
    for (uint64_t i = place.range().begin; const float value : arrays.shared) {
      fingerprint += FingerprintOf(i++, value);
    }
  }
  weights.NoteLoaded(fingerprint, absorbed);
  carried.LoadProgress(state.exchange);
  return absl::OkStatus();
}

}  // namespace thresher
