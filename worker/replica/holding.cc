#include "worker/replica/holding.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/streams.h"
#include "worker/round/pushed_buffers.h"
#include "worker/state/carried_state.h"

namespace thresher {
namespace {

using Arrays = ReplicaState::Arrays;

constexpr size_t kPartValues = size_t{1} << 20;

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

std::span<std::byte> BytesOf(const Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data), buffer.size * SizeOf(buffer.dtype)};
}

}  // namespace

// One tensor, while the weights are borrowed.
struct Holding::Place {
  const Buffer& weights() const { return of.weights_[tensor]; }
  uint64_t size() const { return weights().size; }
  VectorArray residual() const {
    return sharing.unsent != nullptr ? sharing.unsent_array() : VectorArray{of.backend_.residual()};
  }

  // Appends the values of that type that read(offset in bytes, part) gives.
  template <typename Type, typename Reader>
  static absl::Status Append(Type type, uint64_t count, std::vector<float>& out, Reader read) {
    return Dispatch(type, [&]<typename T>(T) {
      std::vector<T> part;
      for (size_t begin = 0; begin < count; begin += part.size()) {
        part.resize(std::min(kPartValues, count - begin));
        THRESHER_RETURN_IF_ERROR(read(begin * sizeof(T), std::as_writable_bytes(std::span(part))));
        out.resize(out.size() + part.size());
        std::ranges::transform(part, std::span(out).last(part.size()).begin(),
                               [](T each) { return ToFloat(each); });
      }
      return absl::OkStatus();
    });
  }

  absl::Status Read(const VectorArray& array, std::vector<float>& out) const {
    if (array.data == nullptr) return absl::OkStatus();
    out.reserve(size());
    for (const Range run : of.runs_[tensor]) {
      const auto read = [&](size_t offset, std::span<std::byte> part) {
        return of.backend_.Download(static_cast<std::byte*>(array.At(run.begin)) + offset, part);
      };
      THRESHER_RETURN_IF_ERROR(Append(array.type, run.size(), out, read));
    }
    return absl::OkStatus();
  }

  absl::Status ReadWeights(std::vector<float>& out) const {
    out.reserve(size());
    return Append(weights().dtype, size(), out, [&](size_t offset, std::span<std::byte> part) {
      if (!of.aside_) return of.backend_.Download(&BytesOf(weights())[offset], part);
      std::copy_n(&(*of.aside_)[tensor][offset], part.size(), part.begin());
      return absl::OkStatus();
    });
  }

  absl::Status ReadBase(std::vector<float>& out) const {
    std::vector<float> unsent;
    THRESHER_RETURN_IF_ERROR(Read(residual(), unsent));
    THRESHER_RETURN_IF_ERROR(Read({sharing.shared}, out));
    Dispatch(weights().dtype, [&]<typename W>(W) {
      for (size_t i = 0; i < out.size(); ++i) {
        out[i] = ReplicaValue<W, float>{out[i], unsent[i], {}}.Base(sharing.look_ahead);
      }
    });
    return absl::OkStatus();
  }

  absl::Status Save(ReplicaState::Array array, bool detached, std::vector<float>& out) const {
    if (array == &Arrays::residual) return Read(residual(), out);
    if (array == &Arrays::momentum) return Read(sharing.momentum, out);
    if (array == &Arrays::advance) return Read(sharing.advance_array(), out);
    if (array == &Arrays::shared || sharing.shared == nullptr) return Read({sharing.shared}, out);
    return array == &Arrays::base && !detached ? ReadBase(out) : ReadWeights(out);
  }

  // No values stand for zeros.
  absl::Status Write(std::span<const float> values, const VectorArray& array) const {
    if (array.data == nullptr) return absl::OkStatus();
    return Dispatch(array.type, [&]<typename T>(T) {
      std::vector<T> rounded(size());
      std::ranges::transform(values, rounded.begin(),
                             [](float each) { return RoundedForArray<T>(each); });
      for (std::span<const T> rest = rounded; const Range run : of.runs_[tensor]) {
        THRESHER_RETURN_IF_ERROR(
            of.backend_.Upload(std::as_bytes(rest.first(run.size())), array.At(run.begin)));
        rest = rest.subspan(run.size());
      }
      return absl::OkStatus();
    });
  }

  // The weights keep their change, whatever options it was saved under.
  template <typename W, typename E>
  absl::Status LoadWeights(const Arrays& arrays) const {
    const float look_ahead = sharing.look_ahead;
    const bool exact = !arrays.weights.empty();
    std::vector<W> own(size());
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
    return of.backend_.Upload(std::as_bytes(std::span(own)), weights().data);
  }

  absl::Status Load(const Arrays& arrays) const {
    if (size() == 0) return absl::OkStatus();
    THRESHER_RETURN_IF_ERROR(Write(arrays.residual, residual()));
    if (sharing.shared == nullptr) return absl::OkStatus();
    THRESHER_RETURN_IF_ERROR(Write(arrays.shared, {sharing.shared}));
    THRESHER_RETURN_IF_ERROR(Write(arrays.momentum, sharing.momentum));
    THRESHER_RETURN_IF_ERROR(Write(arrays.advance, sharing.advance_array()));
    return Dispatch(weights().dtype, [&]<typename W>(W) {
      return VisitUnsentType(sharing.dtype,
                             [&]<typename E>(E) { return LoadWeights<W, E>(arrays); });
    });
  }

  const Holding& of;
  const Sharing& sharing;
  size_t tensor;
};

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

Holding::Holding(Backend& backend, Layout layout, std::vector<std::vector<Range>> runs)
    : backend_(backend), layout_(std::move(layout)), runs_(std::move(runs)) {
  while (runs_.size() < layout_.tensors().size()) runs_.push_back({layout_.RangeOf(runs_.size())});
}

absl::Status Holding::Bind(std::span<const Buffer> weights) {
  THRESHER_RETURN_IF_ERROR(CheckBuffers(weights));
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (weights[i].size == 0 || weights[i].dtype == weights_[i].dtype) continue;
    return Invalid("tensor %s has changed its type", Quote(layout_.tensors()[i].name));
  }
  weights_.assign(weights.begin(), weights.end());
  return absl::OkStatus();
}

absl::Status Holding::CheckBuffers(std::span<const Buffer> buffers) const {
  const std::vector<Tensor>& tensors = layout_.tensors();
  if (buffers.size() != tensors.size()) {
    return Invalid("there are %d buffers; expected one for each of the %d tensors", buffers.size(),
                   tensors.size());
  }
  THRESHER_RETURN_IF_ERROR(PushedBuffers(layout_, /*written=*/true).AddAll(buffers));
  const std::optional<int> device = DeviceOf(weights_.empty() ? buffers : weights_);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].size == 0) continue;
    if (buffers[i].cuda_device != device) {
      return Invalid("tensor %s is %s and the replica is %s", Quote(tensors[i].name),
                     DescribeDevice(buffers[i].cuda_device), DescribeDevice(device));
    }
    THRESHER_RETURN_IF_ERROR(backend_.CheckBuffer(buffers[i]));
  }
  return absl::OkStatus();
}

absl::Status Holding::SetAside(const Sharing& sharing) {
  if (aside_) return Precondition("the shared weights are already being shown");
  std::vector<std::vector<std::byte>> own(sharing.shared != nullptr ? weights_.size() : 0);
  const auto copy = [&] {
    for (size_t i = 0; i < own.size(); ++i) {
      own[i].resize(BytesOf(weights_[i]).size());
      if (!own[i].empty()) THRESHER_RETURN_IF_ERROR(backend_.Download(weights_[i].data, own[i]));
    }
    return absl::OkStatus();
  };
  THRESHER_RETURN_IF_ERROR(Borrowing(backend_, weights_, copy));
  aside_ = std::move(own);
  return absl::OkStatus();
}

absl::Status Holding::PutBack() {
  if (!aside_) return Precondition("the shared weights are not being shown");
  const auto copy = [&] {
    for (size_t i = 0; i < aside_->size(); ++i) {
      const std::vector<std::byte>& own = (*aside_)[i];
      if (!own.empty()) THRESHER_RETURN_IF_ERROR(backend_.Upload(own, weights_[i].data));
    }
    return absl::OkStatus();
  };
  THRESHER_RETURN_IF_ERROR(Borrowing(backend_, weights_, copy));
  aside_.reset();
  return absl::OkStatus();
}

absl::Status Holding::Save(const Sharing& sharing, bool detached, Extent extent,
                           ReplicaState& state) {
  return Borrowing(backend_, weights_, [&] {
    for (const Tensor& tensor : layout_.tensors()) {
      const Place place = {*this, sharing, state.tensors.size()};
      Arrays& arrays = state.tensors.emplace_back(Arrays{tensor.name});
      for (const auto& [name, array] : kReplicaArrays) {
        const bool portable = array == &Arrays::shared || array == &Arrays::momentum;
        if (extent == Extent::kExact || (extent == Extent::kPortable && portable)) {
          THRESHER_RETURN_IF_ERROR(place.Save(array, detached, arrays.*array));
        }
      }
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<float>> Holding::SaveArray(const Sharing& sharing, bool detached,
                                                      size_t tensor, ReplicaState::Array array) {
  if (tensor >= weights_.size()) {
    return Invalid("there is no tensor %d; the replica has %d", tensor, weights_.size());
  }
  std::vector<float> values;
  const auto save = [&] { return Place{*this, sharing, tensor}.Save(array, detached, values); };
  THRESHER_RETURN_IF_ERROR(Borrowing(backend_, {&weights_[tensor], 1}, save));
  return values;
}

absl::Status Holding::Check(const ReplicaState& state) const {
  THRESHER_RETURN_IF_ERROR(ArraysIn(state).status());
  std::vector<std::string> names;
  for (const Arrays& arrays : state.tensors) names.push_back(arrays.name);
  THRESHER_ASSIGN_OR_RETURN(const std::vector<size_t> places, layout_.FindAll(names));
  for (size_t i = 0; i < places.size(); ++i) {
    const uint64_t size = layout_.tensors()[places[i]].size;
    THRESHER_RETURN_IF_ERROR(
        WithContext(CheckArrays(state.tensors[i], size, state), "tensor " + Quote(names[i])));
  }
  return absl::OkStatus();
}

absl::Status Holding::Load(const Sharing& sharing, const ReplicaState& state) {
  return Borrowing(backend_, weights_, [&] {
    for (const Arrays& arrays : state.tensors) {
      THRESHER_RETURN_IF_ERROR((Place{*this, sharing, *layout_.Find(arrays.name)}.Load(arrays)));
    }
    return absl::OkStatus();
  });
}

}  // namespace thresher
