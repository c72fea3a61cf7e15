// What every kernel uses: its shape, its launch, and single values of a gradient.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/passes.h"

namespace thresher::gpu {

inline constexpr uint32_t kThreads = 256;  // Of every block.
inline constexpr uint32_t kLanes = 32;
inline constexpr uint32_t kWarps = kThreads / kLanes;
inline constexpr uint32_t kAllLanes = 0xffffffff;

// The blocks of a pass that each multiprocessor holds at once. With one more, registers spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr uint32_t kResidentBlocks = 3;
#else
inline constexpr uint32_t kResidentBlocks = 4;
#endif

// Unlike <<<>>> and cudaGetLastError, returns no error that other code has left behind.
template <typename... Parameters>
cudaError_t Launch(cudaStream_t stream, uint32_t blocks, void (*kernel)(Parameters...),
                   std::type_identity_t<Parameters>... arguments) {
  if (blocks == 0) return cudaSuccess;
  cudaLaunchConfig_t config = {};
  config.gridDim = blocks;
  config.blockDim = kThreads;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// The blocks that have a thread for each of `count` items.
inline uint32_t BlocksFor(uint32_t count) { return (count + kThreads - 1) / kThreads; }

// Asking about a kernel makes the runtime load it.
template <typename... Kernels>
cudaError_t Load(Kernels... kernels) {
  cudaError_t error = cudaSuccess;
  cudaFuncAttributes attributes;
  ((error = error == cudaSuccess ? cudaFuncGetAttributes(&attributes, kernels) : error), ...);
  return error;
}

// The number of the last piece whose `kField` is at most `key`, or else 0.
template <uint64_t DevicePiece::*kField>
__device__ inline uint32_t FindNumber(const DeviceGradient& gradient, uint64_t key) {
  uint32_t low = 0;
  for (uint32_t size = gradient.num_pieces; size > 1; size -= size / 2) {
    if (gradient.pieces[low + size / 2].*kField <= key) low += size / 2;
  }
  return low;
}

// The piece that holds that index of the vector, if any does.
__device__ inline DevicePiece PieceAt(const DeviceGradient& gradient, uint64_t index) {
  return gradient.pieces[FindNumber<&DevicePiece::begin>(gradient, index)];
}

__device__ inline float ResidualAt(const DeviceGradient& gradient, uint64_t index) {
  return gradient.residual != nullptr ? gradient.residual[index] : 0;
}

// Dispatch, for device code.
template <typename Visitor>
__device__ inline void VisitType(DType dtype, Visitor visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  visit(Float16{});
}

__device__ inline float LoadAsFloat(const void* data, DType dtype, uint64_t offset) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[offset];
  if (dtype == DType::kBFloat16) return ToFloat(static_cast<const BFloat16*>(data)[offset]);
  return ToFloat(static_cast<const Float16*>(data)[offset]);
}

// The score at `index` of the vector, where |a| is `magnitude`.
__device__ inline float Score(const DevicePiece& piece, uint64_t index, float magnitude) {
  if (piece.weights == nullptr) return magnitude;
  return Importance(magnitude, LoadAsFloat(piece.weights, piece.weight_dtype, index - piece.begin));
}

__device__ inline uint64_t StartOf(const DeviceRuns& runs, uint64_t run) {
  return runs.wide ? static_cast<const uint64_t*>(runs.starts)[run]
                   : static_cast<const uint32_t*>(runs.starts)[run];
}

// The index in the vector of one of the runs' positions.
__device__ inline uint64_t IndexAt(const DeviceRuns& runs, uint32_t position) {
  return StartOf(runs, position >> runs.length_bits) + (position & ((1U << runs.length_bits) - 1));
}

}  // namespace thresher::gpu
