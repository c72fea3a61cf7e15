// Takes the place of CUDA's header of this name, so that a host compiler accepts a kernel.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cstring>
#include <utility>

#include "tests/cuda/emulator/fault.h"
#include "tests/cuda/emulator/runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the names are CUDA's.

#undef __launch_bounds__
#define __launch_bounds__(...)
// One copy serves, since one block runs at a time. As on a GPU, it starts with what was left there.
#undef __shared__
#define __shared__ static

inline const uint3& threadIdx = thresher::emulator::running.thread;
inline const uint3& blockIdx = thresher::emulator::running.block;

#define __syncthreads() ::thresher::emulator::Barrier({__FILE__, __LINE__})
#define __ballot_sync(...) ::thresher::emulator::Ballot({__FILE__, __LINE__}, __VA_ARGS__)
#define __shfl_sync(...) ::thresher::emulator::Shuffle({__FILE__, __LINE__}, __VA_ARGS__)

namespace thresher::emulator {

inline uint32_t Ballot(Site site, uint32_t mask, bool vote) {
  uint64_t votes = 0;
  for (const uint64_t bit : ShareInWarp(site, mask, vote ? 1U << threadIdx.x % kWarpSize : 0)) {
    votes |= bit;
  }
  return static_cast<uint32_t>(votes);
}

template <typename T>
T Shuffle(Site site, uint32_t mask, T value, int source) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  const uint32_t lane = static_cast<uint32_t>(source) % kWarpSize;
  if ((mask >> lane & 1) == 0)
    Fault("lane %d is not in the mask at %s:%d", lane, site.file, site.line);
  uint64_t word = 0;
  std::memcpy(&word, &value, sizeof(T));
  std::memcpy(&value, &ShareInWarp(site, mask, word)[lane], sizeof(T));
  return value;
}

// Through void, since the compiler may assume that a T* is aligned.
inline void CheckAlignment(const void* address, size_t size_bytes) {
  auto number = reinterpret_cast<uintptr_t>(address);
  asm("" : "+r"(number));
  if (number % size_bytes != 0) Fault("a misaligned access of %d bytes", size_bytes);
}

}  // namespace thresher::emulator

inline int __popc(uint32_t word) { return std::popcount(word); }

// No other thread runs in between.
inline unsigned long long atomicAdd(unsigned long long* sum, unsigned long long value) {
  return std::exchange(*sum, *sum + value);
}

inline double atomicAdd(double* sum, double value) { return std::exchange(*sum, *sum + value); }

inline unsigned long long atomicMax(unsigned long long* most, unsigned long long value) {
  return std::exchange(*most, value > *most ? value : *most);
}

inline unsigned long long atomicOr(unsigned long long* word, unsigned long long bits) {
  return std::exchange(*word, *word | bits);
}

template <typename T>
T __ldcg(const T* address) {
  thresher::emulator::CheckAlignment(address, sizeof(T));
  return *address;
}

template <typename T>
void __stcg(T* address, T value) {
  thresher::emulator::CheckAlignment(address, sizeof(T));
  *address = value;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return thresher::emulator::Launch(*config, [=] { kernel(arguments...); });
}

template <typename... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Parameters...)) {
  *attributes = {};
  return cudaSuccess;
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
