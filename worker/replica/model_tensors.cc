#include "worker/replica/model_tensors.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "common/faults.h"
#include "common/status.h"
#include "kernels/sharing.h"

namespace thresher {
namespace {

std::optional<DType> TypeOf(const wire::ModelTensor& tensor) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (tensor.dtype() == NameInFiles(dtype)) return dtype;
  }
  return std::nullopt;
}

}  // namespace

const char* NameInFiles(DType dtype) {
  if (dtype == DType::kFloat32) return "F32";
  return dtype == DType::kBFloat16 ? "BF16" : "F16";
}

bool IsDense(const wire::ModelTensor& tensor, uint64_t num_values) {
  if (std::ranges::count(tensor.shape(), 0) > 0) return num_values == 0;
  const bool has_strides = !tensor.strides().empty();
  if (has_strides && tensor.strides_size() != tensor.shape_size()) return false;
  std::vector<int> axes(static_cast<size_t>(tensor.shape_size()));
  std::iota(axes.begin(), axes.end(), 0);
  if (has_strides) std::ranges::sort(axes, {}, [&](int axis) { return tensor.strides(axis); });
  uint64_t reached = 1;
  for (const int axis : axes) {
    const uint64_t size = tensor.shape(axis);
    if (size > num_values / reached) return false;
    if (has_strides && size > 1 && tensor.strides(axis) != reached) return false;
    reached *= size;
  }
  return reached == num_values;
}

absl::StatusOr<Config> ConfigOfSpec(const std::string& job, const wire::JobSpec& spec) {
  THRESHER_RETURN_IF_ERROR(Validate(spec));
  if (!spec.has_replication()) {
    return Precondition(
        "it only averages gradients, and thresher never sees its weights; train "
        "with attach or a Replica");
  }
  const auto& model = spec.replication().model();
  std::vector<Tensor> tensors;
  for (int i = 0; const wire::Tensor& tensor : spec.tensors()) {
    tensors.push_back({tensor.name(), tensor.size()});
    const bool fits = i < model.size() && TypeOf(model[i]) && IsDense(model[i], tensor.size()) &&
                      model[i].size_bytes() == tensor.size() * ValueBytes(model[i]);
    if (!fits) return absl::DataLossError("the description of its model is damaged");
    ++i;
  }
  for (int i = spec.tensors_size(); i < model.size(); ++i) {
    if (!model[i].strides().empty())
      return absl::DataLossError("an untrained tensor of its model has strides");
  }
  const JobShape shape(job, spec);
  return Config{.job = job,
                .spec = spec,
                .shape = shape,
                .layout = Layout(std::move(tensors), shape.grain())};
}

absl::Status CheckSameModel(const wire::JobSpec& first, const wire::JobSpec& second) {
  wire::JobSpec mixed = second;
  *mixed.mutable_tensors() = first.tensors();
  *mixed.mutable_replication()->mutable_layout() = first.replication().layout();
  mixed.mutable_replication()->set_sends_gradients(first.replication().sends_gradients());
  std::optional<Difference> difference = FirstDifference(mixed, second);
  const int counts[] = {first.replication().model_size(), second.replication().model_size()};
  if (!difference && counts[0] != counts[1]) {
    difference = {"the number of tensors", absl::StrCat(counts[0]), absl::StrCat(counts[1])};
  }
  if (!difference) return absl::OkStatus();
  return Blame(Precondition("%s was %s and is now %s", difference->field, difference->first,
                            difference->second),
               {Cause::kMismatch});
}

uint64_t TrainedBytes(const Config& config) {
  uint64_t size_bytes = 0;
  for (size_t tensor = 0; tensor < config.layout.tensors().size(); ++tensor) {
    size_bytes += Trained(config, tensor).size_bytes();
  }
  return size_bytes;
}

void ToOwnType(const wire::ModelTensor& tensor, std::span<const float> values, void* out) {
  Dispatch(TypeOf(tensor).value_or(DType::kFloat32), [&]<typename T>(T) {
    for (auto* next = static_cast<std::byte*>(out); const float value : values) {
      const T rounded = Stored<T>(NearestFinite<T>(value));
      std::memcpy(next, &rounded, sizeof(T));  // After a tensor of another type, it is not aligned.
      next += sizeof(T);
    }
  });
}

size_t ValueBytes(const wire::ModelTensor& tensor) {
  return SizeOf(TypeOf(tensor).value_or(DType::kFloat32));
}

}  // namespace thresher
