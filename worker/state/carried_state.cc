#include "worker/state/carried_state.h"

#include <algorithm>
#include <numeric>

#include "common/status.h"
#include "kernels/cpu_backend.h"
#include "kernels/cuda/backend.h"

namespace thresher {
namespace {

constexpr uint64_t kMoveChunk = uint64_t{1} << 20;

Assignment AssignmentOf(const ClientState& state) {
  return {state.threshold, {state.partition_begin, state.partition_end}};
}

// The method as it runs: at density 1 every method is `dense`, and has no plan.
std::string EffectiveMethod(const Config& config) {
  return config.shape.dense() ? "dense" : config.spec.method();
}

// A dense job has no plan.
uint32_t PlanGrain(const Config& config) { return config.shape.dense() ? 1 : config.shape.grain(); }

// Sets `out` to a = c * g + e, for the values from `begin`, which begins a grain.
absl::Status Accumulate(Backend& backend, Gradient gradient, uint64_t begin, std::span<float> out) {
  gradient.scaling.out = 0x1p-126F;  // Lifts the limit that the gradient's own type would set.
  const uint64_t grain = backend.grain();
  std::vector<uint64_t> grains;
  std::vector<float> values;
  for (uint64_t first = 0; first < out.size(); first += kMoveChunk) {
    const uint64_t count = std::min(kMoveChunk, out.size() - first);
    grains.resize((count + grain - 1) / grain);
    std::iota(grains.begin(), grains.end(), (begin + first) / grain);
    values.resize(grains.size() * grain);
    THRESHER_RETURN_IF_ERROR(backend.Gather(gradient, Selection::Of(grains, backend.num_grains()),
                                            WireType::kFloat32, values.data()));
    std::copy_n(values.data(), count, out.data() + first);
  }
  return absl::OkStatus();
}

absl::Status CheckOwner(const Config& config, const ClientState& state) {
  if (int64_t{state.world_size} != config.shape.world_size()) {
    return Invalid("its world_size is %d and this client's is %d; only a portable state can move",
                   state.world_size, config.shape.world_size());
  }
  if (int64_t{state.rank} != config.rank) {
    return Invalid("its rank is %d and this client's is %d; each rank saves and loads its own",
                   state.rank, config.rank);
  }
  if (state.method != EffectiveMethod(config)) {
    return Invalid("its method is %s and this client's is %s", Quote(state.method),
                   Quote(EffectiveMethod(config)));
  }
  return absl::OkStatus();
}

absl::Status CheckResiduals(const Layout& layout, const ClientState& state) {
  std::vector<std::string> names;
  for (const ClientState::Residual& residual : state.residuals) names.push_back(residual.name);
  THRESHER_ASSIGN_OR_RETURN(const std::vector<size_t> places, layout.FindAll(names));
  for (size_t i = 0; const ClientState::Residual& residual : state.residuals) {
    const size_t tensor = places[i++];
    const std::string name = Quote(residual.name);
    if (residual.values.size() != layout.tensors()[tensor].size) {
      return Invalid("its tensor %s has %d values and this client's has %d", name,
                     residual.values.size(), layout.tensors()[tensor].size);
    }
    if (!std::ranges::all_of(residual.values, IsFinite)) {
      return Invalid("its tensor %s holds Inf or NaN", name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string DescribeDevice(std::optional<int> device) {
  return device ? absl::StrCat("on CUDA device ", *device) : "in host memory";
}

std::optional<int> DeviceOf(std::span<const Buffer> buffers) {
  const auto first = std::ranges::find_if(buffers, &Buffer::size);
  return first != buffers.end() ? first->cuda_device : std::nullopt;
}

CudaOptions CudaOptionsFor(const Config& config) {
  const JobShape& shape = config.shape;
  // A few megabytes, so that the samples of many small tensors fit one launch.
  const uint64_t least = std::min<uint64_t>(shape.num_grains(), (1 << 18) / shape.grain());
  return {.num_grains = shape.num_grains(),
          .grain = shape.grain(),
          // The warm-up's larger selections are brief, and not worth memory for the whole run.
          .selected = std::max(least, shape.TargetCount(config.spec.warmup_steps())),
          .wire = shape.wire(),
          .pieces = config.most_pieces,
          .offload = config.offload,
          .timeout = config.timeout,
          .interrupted = config.interrupted};
}

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::optional<int> device, CudaOptions options,
                                                     int threads) {
  if (!device) return MakeCpuBackend(options.num_grains, options.grain, threads);
  options.device = *device;
  return MakeCudaBackend(options);
}

CarriedState::CarriedState(const Config& config, std::unique_ptr<Backend> backend, Plan first_plan)
    : config_(config), first_plan_(std::move(first_plan)), backend_(std::move(backend)) {
  progress_.assignment = first_plan_.ForPartition(config.rank);
  progress_.density = config.spec.replication().first_density();
}

absl::Status CarriedState::MoveTo(std::optional<int> device) {
  if (device == device_) return absl::OkStatus();
  const JobShape& shape = config_.shape;
  const uint64_t size = shape.num_grains() * shape.grain();
  THRESHER_ASSIGN_OR_RETURN(std::unique_ptr<Backend> next,
                            MakeBackend(device, CudaOptionsFor(config_), config_.threads));
  const bool all_zero = progress_.step == 0 && !loaded_;
  std::vector<float> chunk;
  for (uint64_t begin = 0; begin < size && !all_zero; begin += chunk.size()) {
    chunk.resize(std::min(size - begin, kMoveChunk));
    THRESHER_RETURN_IF_ERROR(backend_->ReadResidual(begin, chunk));
    THRESHER_RETURN_IF_ERROR(next->WriteResidual(begin, chunk));
  }
  backend_ = std::move(next);
  device_ = device;
  return absl::OkStatus();
}

absl::Status CarriedState::ClearResidual() {
  if (backend_->residual() == nullptr) return absl::OkStatus();
  const uint64_t size = backend_->num_grains() * backend_->grain();
  const std::vector<float> zeros(std::min(size, kMoveChunk));
  for (uint64_t begin = 0; begin < size; begin += kMoveChunk) {
    THRESHER_RETURN_IF_ERROR(
        backend_->WriteResidual(begin, std::span(zeros).first(std::min(size - begin, kMoveChunk))));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> CarriedState::Residual(size_t tensor, const Gradient& started) {
  const Range range = config_.layout.RangeOf(tensor);
  std::vector<float> values(range.size());
  THRESHER_RETURN_IF_ERROR(backend_->ReadResidual(range.begin, values));
  bool used = false;
  started.ForEachPart(range, [&](const Piece& part) { used = !part.idle; });
  if (used) THRESHER_RETURN_IF_ERROR(Accumulate(*backend_, started, range.begin, values));
  return values;
}

ClientState CarriedState::SaveProgress() const {
  ClientState state = {.rank = static_cast<int>(config_.rank),
                       .world_size = static_cast<int>(config_.shape.world_size()),
                       .method = EffectiveMethod(config_),
                       .step = progress_.step,
                       .threshold = progress_.assignment.threshold,
                       .partition_begin = progress_.assignment.partition.begin,
                       .partition_end = progress_.assignment.partition.end,
                       .residuals = {},
                       .method_state = progress_.method_state,
                       .slice = static_cast<int>(config_.slice),
                       .num_slices = static_cast<int>(config_.shape.num_slices()),
                       .grain = static_cast<int>(PlanGrain(config_))};
  return config_.elastic() ? WithoutOwner(std::move(state)) : state;
}

absl::StatusOr<ClientState> CarriedState::Save(const Gradient& started) {
  ClientState state = SaveProgress();
  for (const Tensor& tensor : config_.layout.tensors()) {
    THRESHER_ASSIGN_OR_RETURN(std::vector<float> values, Residual(state.residuals.size(), started));
    state.residuals.push_back({tensor.name, std::move(values)});
  }
  return state;
}

absl::Status CarriedState::Load(const ClientState& state) {
  THRESHER_RETURN_IF_ERROR(
      WithContext(Check(state, [&] { return CheckResiduals(config_.layout, state); }),
                  "cannot load the state"));
  for (const ClientState::Residual& residual : state.residuals) {
    const Range range = config_.layout.RangeOf(*config_.layout.Find(residual.name));
    THRESHER_RETURN_IF_ERROR(backend_->WriteResidual(range.begin, residual.values));
  }
  LoadProgress(state);
  return absl::OkStatus();
}

void CarriedState::LoadProgress(const ClientState& state) {
  loaded_ = true;
  progress_ = {state.step, AssignmentAfter(state), state.method_state, {}, progress_.density};
}

Assignment CarriedState::AssignmentAfter(const ClientState& state) const {
  // Without a controller the plan follows from the options, which may have changed.
  if (!config_.shape.steered()) return progress_.assignment;
  const bool same_grain = int64_t{state.grain} == PlanGrain(config_);
  if (!state.portable() && same_grain) return AssignmentOf(state);
  Assignment fresh =
      first_plan_.ForPartition(config_.shape.OwnedPartition(config_.rank, state.step));
  if (state.method == EffectiveMethod(config_) && same_grain) fresh.threshold = state.threshold;
  return fresh;
}

absl::Status CarriedState::Check(const ClientState& state,
                                 absl::FunctionRef<absl::Status()> check_tensors) const {
  if (int64_t{state.slice} != config_.slice ||
      int64_t{state.num_slices} != config_.shape.num_slices()) {
    return Invalid("it is slice %d of %d and this client is slice %d of %d", state.slice,
                   state.num_slices, config_.slice, config_.shape.num_slices());
  }
  if (!state.portable() && !config_.elastic()) THRESHER_RETURN_IF_ERROR(CheckOwner(config_, state));
  THRESHER_RETURN_IF_ERROR(check_tensors());
  THRESHER_RETURN_IF_ERROR(ValidateGrain(state.grain));
  const JobShape& shape = config_.shape;
  if (int64_t{state.grain} != shape.grain())
    return Validate(AssignmentOf(state), shape.num_values());
  const bool pick_anywhere = shape.steered() && !shape.partitioned() && !state.portable();
  return Validate(AssignmentOf(state), shape.num_grains(), pick_anywhere);
}

}  // namespace thresher
