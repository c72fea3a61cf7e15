// Writes the safetensors format: the length of a JSON header, the header, and each tensor's bytes.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "proto/wire.pb.h"

namespace thresher::cli {

struct SavedTensor {
  const wire::ModelTensor* form = nullptr;
  // In the order of its strides. They need be valid only until the next tensor's are asked for.
  std::function<std::span<const uint8_t>()> bytes;
};

// A tensor is written once for each of its keys, since the format has no ties.
absl::Status WriteSafetensors(FILE* file, std::vector<SavedTensor> tensors,
                              const std::map<std::string, std::string>& metadata);

}  // namespace thresher::cli
