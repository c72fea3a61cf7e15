// The tensors of a job's model, as its JobSpec describes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "worker/config.h"

namespace thresher {

// As safetensors has it.
const char* NameInFiles(DType dtype);

// Whether its shape and strides reach each of that many values once.
bool IsDense(const wire::ModelTensor& tensor, uint64_t num_values);

// What a follower needs of a config, for a spec that has come from elsewhere.
absl::StatusOr<Config> ConfigOfSpec(const std::string& job, const wire::JobSpec& spec);

// Fails unless the state of a job with the first spec can be used in one with the second.
absl::Status CheckSameModel(const wire::JobSpec& first, const wire::JobSpec& second);

// Whether the shards' results alone keep a copy of the weights up to date.
inline bool MovesByResults(const Config& config) {
  return !config.spec.replication().sends_gradients() &&
         config.shape.summing() == wire::Scheme::SUMMING_VALUES;
}

inline uint32_t NumUntrained(const Config& config) {
  return static_cast<uint32_t>(config.spec.replication().model_size() - config.spec.tensors_size());
}
inline const wire::ModelTensor& Untrained(const Config& config, uint32_t number) {
  return config.spec.replication().model(config.spec.tensors_size() + static_cast<int>(number));
}
inline const wire::ModelTensor& Trained(const Config& config, size_t tensor) {
  return config.spec.replication().model(static_cast<int>(tensor));
}
// Of all trained tensors, in their own types.
uint64_t TrainedBytes(const Config& config);

// Rounds shared weights to a trained tensor's type, as a replica does when it shows them.
void ToOwnType(const wire::ModelTensor& tensor, std::span<const float> values, void* out);
size_t ValueBytes(const wire::ModelTensor& tensor);

}  // namespace thresher
