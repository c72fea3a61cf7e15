#include "worker/replica/checkpoint.h"

#include <algorithm>

#include "common/status.h"
#include "worker/replica/options.h"
#include "worker/state/saved_selection.h"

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
  DType dtype() const { return of.weights.buffer(tensor).dtype; }
  const Sharing& sharing() const { return of.weights.sharing(); }
  VectorArray shared() const { return {sharing().shared}; }
  VectorArray momentum() const { return sharing().momentum; }
  VectorArray advance() const { return sharing().advance_array(); }
  VectorArray residual() const {
    if (sharing().unsent != nullptr) return sharing().unsent_array();
    return {of.carried.backend().residual()};
  }

  // Fills `out` from read(offset in bytes, part), which gives values of that type.
  template <typename Type, typename Reader>
  absl::Status ReadAs(Type type, std::vector<float>& out, Reader read) const {
    out.resize(range().size());
    return Dispatch(type, [&]<typename T>(T) {
      std::vector<T> part;
      for (size_t begin = 0; begin < out.size(); begin += part.size()) {
        part.resize(std::min(kPartValues, out.size() - begin));
        THRESHER_RETURN_IF_ERROR(read(begin * sizeof(T), std::as_writable_bytes(std::span(part))));
        std::ranges::transform(part, &out[begin], [](T each) { return ToFloat(each); });
      }
      return absl::OkStatus();
    });
  }

  absl::Status Read(const VectorArray& array, std::vector<float>& out) const {
    if (array.data == nullptr) return absl::OkStatus();
    return ReadAs(array.type, out, [&](size_t offset, std::span<std::byte> part) {
      const auto* const first = static_cast<const std::byte*>(array.At(range().begin));
      return of.carried.backend().Download(first + offset, part);
    });
  }

  absl::Status ReadWeights(std::vector<float>& out) const {
    return ReadAs(dtype(), out, [&](size_t offset, std::span<std::byte> part) {
      return of.weights.Read(of.weights.offset_bytes(tensor) + offset, part);
    });
  }

  absl::Status ReadBase(std::vector<float>& out) const {
    if (of.weights.detached()) return ReadWeights(out);
    std::vector<float> unsent;
    THRESHER_RETURN_IF_ERROR(Read(residual(), unsent));
    THRESHER_RETURN_IF_ERROR(Read(shared(), out));
    Dispatch(dtype(), [&]<typename W>(W) {
      for (size_t i = 0; i < out.size(); ++i) {
        out[i] = ReplicaValue<W, float>{out[i], unsent[i], {}}.Base(sharing().look_ahead);
      }
    });
    return absl::OkStatus();
  }

  absl::Status Save(ReplicaState::Array array, std::vector<float>& out) const {
    if (array == &Arrays::residual) return Read(residual(), out);
    if (array == &Arrays::momentum) return Read(momentum(), out);
    if (array == &Arrays::advance) return Read(advance(), out);
    if (array == &Arrays::shared || sharing().shared == nullptr) return Read(shared(), out);
    return array == &Arrays::base ? ReadBase(out) : ReadWeights(out);
  }

  // No values stand for zeros.
  absl::Status Write(std::span<const float> values, const VectorArray& array) const {
    if (array.data == nullptr) return absl::OkStatus();
    return Dispatch(array.type, [&]<typename T>(T) {
      std::vector<T> rounded(range().size());
      std::ranges::transform(values, rounded.begin(),
                             [](float each) { return RoundedForArray<T>(each); });
      return of.carried.backend().Upload(std::as_bytes(std::span(rounded)),
                                         array.At(range().begin));
    });
  }

  // The weights keep their change, whatever options it was saved under.
  template <typename W, typename E>
  absl::Status LoadWeights(const Arrays& arrays) const {
    const float look_ahead = sharing().look_ahead;
    const bool exact = !arrays.weights.empty();
    std::vector<W> own(range().size());
    for (size_t i = 0; i < own.size(); ++i) {
      const float unsent = arrays.residual.empty() ? 0 : arrays.residual[i];
      const float change = exact ? arrays.weights[i] - arrays.base[i] : 0;
      ReplicaValue<W, E> value = {arrays.shared[i], {}, {}};
      value.Place(look_ahead, unsent, change);
      // Adding the change to the base can round, and the same options must give the same bits.
      if (exact && value.unsent == unsent && value.Base(look_ahead) == arrays.base[i]) {
        value.weight = Nearest<W>(arrays.weights[i]);
      }
      own[i] = IsFinite(change) ? Stored<W>(value.weight) : NotANumber<W>();
    }
    return of.weights.Write(of.weights.offset_bytes(tensor), std::as_bytes(std::span(own)));
  }

  absl::Status Load(const Arrays& arrays) const {
    THRESHER_RETURN_IF_ERROR(Write(arrays.residual, residual()));
    if (sharing().shared == nullptr) return absl::OkStatus();
    THRESHER_RETURN_IF_ERROR(Write(arrays.shared, shared()));
    THRESHER_RETURN_IF_ERROR(Write(arrays.momentum, momentum()));
    THRESHER_RETURN_IF_ERROR(Write(arrays.advance, advance()));
    return Dispatch(dtype(), [&]<typename W>(W) {
      return VisitUnsentType(sharing().dtype,
                             [&]<typename E>(E) { return LoadWeights<W, E>(arrays); });
    });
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
  for (const auto* array : {&arrays.shared, &arrays.momentum, &arrays.residual, &arrays.advance}) {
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
  // At the workers' own pace, the plan may be from a later round than the arrays.
  if (kind == Kind::kPortable || config.shape.own_pace()) {
    state.exchange = WithoutOwner(std::move(state.exchange));
  }
  if (config.shape.own_pace()) state.exchange.method.clear();
  if (kind != Kind::kPortable) state.advance_rate = weights.sharing().advance_rate;
  if (!state.portable()) {
    state.selection = SaveSelection(carried.progress().selection, config.shape);
    state.share = carried.progress().share;
  }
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
  if (!(state.advance_rate >= 0 && state.advance_rate <= kMostAdvanceRate)) {
    return Invalid("it has an advance_rate of %g", state.advance_rate);
  }
  if (!(state.share >= 0 && state.share <= 1)) return Invalid("it has a share of %g", state.share);
  THRESHER_RETURN_IF_ERROR(LoadSelection(state.selection, config.shape).status());
  return carried.Check(state.exchange, [&] { return CheckTensors(config.layout, state); });
}

absl::Status Checkpoint::Load(const ReplicaState& state) const {
  for (const Arrays& arrays : state.tensors) {
    THRESHER_RETURN_IF_ERROR((Place{*this, *config.layout.Find(arrays.name)}.Load(arrays)));
  }
  weights.NoteLoaded();
  weights.SetAdvanceRate(state.advance_rate);
  carried.LoadProgress(state.exchange);
  carried.progress().share = state.share;
  THRESHER_ASSIGN_OR_RETURN(carried.progress().selection,
                            LoadSelection(state.selection, config.shape));
  return absl::OkStatus();
}

}  // namespace thresher
