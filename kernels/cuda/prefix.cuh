// A prefix sum over items that are computed as they are read.
//
// Each thread adds up the weights of a batch of consecutive items, cub::DeviceScan turns those sums
// into running totals, and each thread then does its batch's work. CUB thus sees only a plain
// array, and its kernel, which is large, is compiled once for all kinds of items.
//
// `Items` has Weight(i), Place(batch), and kLeastBatch. Batches are longer than that only if their
// sums would not fit the PrefixSpace.
#pragma once

#include <algorithm>

#include "kernels/cuda/kernel.cuh"

namespace thresher::gpu {

struct Batch {
  uint64_t begin;
  uint64_t end;
  uint64_t before;  // The sum of the weights of the items before `begin`.
  uint64_t after;   // The same, before `end`.
};

template <typename Items>
__global__ void __launch_bounds__(kThreads)
    WeighKernel(Items items, uint64_t size, uint64_t batch_size, uint64_t* sums) {
  const uint32_t batch = blockIdx.x * kThreads + threadIdx.x;
  const uint64_t begin = batch * batch_size;
  if (begin >= size) return;
  const uint64_t end = begin + batch_size < size ? begin + batch_size : size;
  uint64_t sum = 0;
#pragma unroll 1
  for (uint64_t i = begin; i < end; ++i) sum += items.Weight(i);
  sums[batch] = sum;
}

// Left to aim at more blocks on a multiprocessor, ptxas spills registers.
template <typename Items>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    PlaceKernel(Items items, uint64_t size, uint64_t batch_size, const uint64_t* sums,
                uint64_t* total) {
  const uint32_t batch = blockIdx.x * kThreads + threadIdx.x;
  const uint64_t begin = batch * batch_size;
  if (begin >= size) return;
  const uint64_t end = begin + batch_size < size ? begin + batch_size : size;
  if (end == size && total != nullptr) *total = sums[batch];
  items.Place({begin, end, batch == 0 ? 0 : sums[batch - 1], sums[batch]});
}

template <typename... Items>
cudaError_t LoadPrefix() {
  return Load(WeighKernel<Items>..., PlaceKernel<Items>...);
}

// Sets `total` to the sum of all weights, unless it is null or there are no items.
template <typename Items>
cudaError_t LaunchPrefix(cudaStream_t stream, Items items, uint64_t size, PrefixSpace space,
                         uint64_t* total = nullptr) {
  const uint64_t batch_size = std::max(Items::kLeastBatch, BlockSize(size, space.num_sums));
  const auto batches = static_cast<uint32_t>(BlockSize(size, batch_size));
  const uint32_t blocks = BlocksFor(batches);
  cudaError_t error =
      Launch(stream, blocks, WeighKernel<Items>, items, size, batch_size, space.sums);
  if (error == cudaSuccess) error = LaunchRunningTotals(stream, space, batches);
  if (error != cudaSuccess) return error;
  return Launch(stream, blocks, PlaceKernel<Items>, items, size, batch_size, space.sums, total);
}

}  // namespace thresher::gpu
