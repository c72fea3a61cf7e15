// What a replica's weights are a part of, so that followers and `thresher pull` get a whole model.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace thresher {

// A tensor as a file of the model has it.
struct ModelTensor {
  // Its names in the file. Tied weights have several, and a tensor with none is left out.
  std::vector<std::string> keys;
  std::vector<uint64_t> shape;
  // In values. Empty if the last axis runs fastest, as it must in an untrained tensor.
  std::vector<uint64_t> strides = {};

  // The rest is only for an untrained tensor. The type is as safetensors names it, such as "F32"
  // or "I64", or empty if a file cannot hold the tensor.
  std::string dtype = {};
  uint64_t size_bytes = 0;
  // Unless it is 0: where the program's notes have the tensor. thresher only passes it to
  // followers.
  uint64_t place_in_notes = 0;
};

// All of it is optional, and the same on every worker.
struct Model {
  // By the names of the replica's weights. One that is not listed is flat, and keeps its name.
  std::map<std::string, ModelTensor> trained;

  // Frozen weights and buffers. Newcomers and followers get those that differ from their own. The
  // three functions know them by their places here, and run as those of Handover do.
  std::vector<ModelTensor> untrained;
  std::function<absl::StatusOr<std::vector<uint64_t>>()> fingerprints;  // A hash of each.
  std::function<absl::StatusOr<std::string>(uint64_t tensor)> read;
  std::function<absl::Status(uint64_t tensor, absl::string_view bytes)> write;
};

}  // namespace thresher
