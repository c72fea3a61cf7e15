// How a gradient is handed to thresher, and how its values travel.
#pragma once

#include <cstdint>
#include <span>

namespace thresher {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

enum class WireType : uint8_t { kBFloat16, kFloat32 };

// Contiguous, writable gradient values. Does not own them.
struct Buffer {
  static Buffer Of(std::span<float> values) { return {values.data(), values.size()}; }

  void* data = nullptr;
  uint64_t size = 0;  // In values.
  DType dtype = DType::kFloat32;
};

}  // namespace thresher
