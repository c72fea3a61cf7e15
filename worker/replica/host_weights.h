// A copy of the job's shared weights in host memory, to which results can be applied.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/simd_passes.h"
#include "worker/config.h"
#include "worker/round/record.h"

namespace thresher {

// It has their momentum too, if the job does. Both begin as zeros.
class HostWeights {
 public:
  // `config` outlives this.
  explicit HostWeights(const Config& config);
  HostWeights(const HostWeights&) = delete;
  HostWeights& operator=(const HostWeights&) = delete;

  // As SharedWeights::arrays.
  std::span<const VectorArray> arrays() const { return arrays_; }
  uint64_t num_values() const { return config_.shape.num_grains() * config_.shape.grain(); }
  uint64_t size_bytes() const { return bytes_.size(); }
  uint64_t Fingerprint() const;
  std::span<float> Tensor(size_t tensor) const;
  // The arrays, end to end.
  std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(arrays_[0].data), size_bytes()};
  }

  // Applies a round's results to those values. `workers` and `all` are as in ForResult.
  void Apply(std::span<const Update> updates, int workers, const wire::ReplicaStatus& all,
             Range values);
  void Apply(const Results& results, Range values);

 private:
  const Config& config_;
  const SimdPasses passes_ = SimdPasses::Best();
  std::vector<std::byte> bytes_;  // The arrays, end to end.
  std::vector<VectorArray> arrays_;
  std::vector<Piece> shared_;  // The first array, tensor by tensor.
};

}  // namespace thresher
