// A sparse vector.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace thresher {

struct Pairs {
  size_t size() const { return indices.size(); }
  void Add(uint64_t index, float value) {
    indices.push_back(index);
    values.push_back(value);
  }
  void Resize(size_t size) {
    indices.resize(size);
    values.resize(size);
  }

  std::vector<uint64_t> indices;  // Strictly ascending.
  std::vector<float> values;      // Finite.
};

}  // namespace thresher
