#include "worker/replica/host_weights.h"

#include "kernels/cpu_sum.h"
#include "kernels/cpu_sweep.h"
#include "worker/replica/options.h"

namespace thresher {

HostWeights::HostWeights(const Config& config) : config_(config) {
  const bool has_momentum = HasMomentum(config.spec.replication());
  bytes_.resize(num_values() * (sizeof(float) + (has_momentum ? SizeOf(MomentumType(config)) : 0)));
  arrays_.push_back({bytes_.data(), ArrayType::kFloat32});
  if (has_momentum) arrays_.push_back({arrays_[0].At(num_values()), MomentumType(config)});
  for (size_t tensor = 0; tensor < config.layout.tensors().size(); ++tensor) {
    const Range values = config.layout.RangeOf(tensor);
    if (!values.empty()) shared_.push_back({values, arrays_[0].At(values.begin)});
  }
}

uint64_t HostWeights::Fingerprint() const {
  return SweepRange(Sweep::kSurvey, {}, shared_, {0, num_values()}).fingerprint;
}

std::span<float> HostWeights::Tensor(size_t tensor) const {
  const Range values = config_.layout.RangeOf(tensor);
  return {static_cast<float*>(arrays_[0].At(values.begin)), values.size()};
}

void HostWeights::Apply(const Results& results, Range values) {
  if (results.header.skipped()) return;
  Apply(results.Updates(), static_cast<int>(results.header.workers()),
        results.header.replica_status(), values);
}

void HostWeights::Apply(std::span<const Update> updates, int workers,
                        const wire::ReplicaStatus& all, Range values) {
  const Sharing arrays = {.shared = static_cast<float*>(arrays_[0].data),
                          .momentum = arrays_.size() > 1 ? arrays_[1] : VectorArray(),
                          .holds_weights = true};
  const Gradient weights = {shared_, {}};
  const CpuSum sum = {passes_, weights, nullptr, config_.shape.grain(), config_.shape.wire()};
  sum.Share(ForResult(arrays, config_, workers, all), updates, values);
}

}  // namespace thresher
