// Writes the safetensors format: the length of a JSON header, the header, and each tensor's bytes.
#pragma once

#include <cstdint>
#include <cstdio>
#include <map>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/wire.pb.h"

namespace thresher::cli {

// Tensors can be written in any order, and overwritten. A tensor is stored once for each of its
// keys, since the format has no ties.
class SafetensorsWriter {
 public:
  // `file` and the forms outlive this. Only `step` is left for Finish to add to the metadata.
  static absl::StatusOr<SafetensorsWriter> Create(
      FILE* file, std::vector<const wire::ModelTensor*> forms,
      const std::map<std::string, std::string>& metadata);

  // `bytes` is as much of the tensor as has arrived, in the order of its strides. Earlier calls
  // have already been given its first `num_known` bytes.
  absl::Status Write(const wire::ModelTensor& form, std::span<const uint8_t> bytes,
                     uint64_t num_known = 0);
  absl::Status Finish(uint64_t step);

 private:
  explicit SafetensorsWriter(FILE* file) : file_(file) {}

  std::string HeaderFor(uint64_t step);
  absl::Status WriteAt(uint64_t offset, std::span<const uint8_t> bytes);

  FILE* file_ = nullptr;
  nlohmann::json header_;
  uint64_t header_bytes_ = 0;
  std::map<const wire::ModelTensor*, uint64_t> offsets_;  // After the header.
  uint64_t unflushed_bytes_ = 0;
};

}  // namespace thresher::cli
