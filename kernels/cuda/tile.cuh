// How a block moves its tile of g and of e, 16 bytes at a time.
//
// Tiles are cut so that e is aligned. The caller's g can lie anywhere, and can be half as wide. So
// each is loaded at its own alignment, and g reaches the threads that hold e through shared memory.
#pragma once

#include "kernels/cuda/kernel.cuh"

namespace thresher::gpu {

inline constexpr uint32_t kVectorBytes = sizeof(uint4);

// The values [first, last) after `base`, which is a multiple of kTileSize.
struct Tile {
  __device__ explicit Tile(const DeviceGradient& gradient, uint32_t block = blockIdx.x)
      : number(FindNumber<&DevicePiece::first_block>(gradient, block)),
        piece(gradient.pieces[number]),
        base((piece.begin / kTileSize + (block - piece.first_block)) * kTileSize),
        first(piece.begin > base ? static_cast<uint32_t>(piece.begin - base) : 0),
        last(piece.end < base + kTileSize ? static_cast<uint32_t>(piece.end - base) : kTileSize) {}

  __device__ bool Has(uint32_t offset) const { return offset >= first && offset < last; }

  uint32_t number;  // Of the piece.
  DevicePiece piece;
  uint64_t base;
  uint32_t first;
  uint32_t last;
};

// One vector more than a tile, since g keeps its offset from a multiple of 16 bytes.
template <typename G>
struct SharedTileOf {
  uint4 vectors[kTileSize * sizeof(G) / kVectorBytes + 1];
};
using SharedTile = SharedTileOf<float>;  // It has room for any type.

// A thread's part of the tile's g: whole vectors, and at most one of the values at the two ends
// that fill no vector. Nothing outside the tile is touched.
template <typename G>
class GradientPart {
 public:
  __device__ explicit GradientPart(const Tile& tile)
      : GradientPart(tile, static_cast<G*>(tile.piece.data), tile.piece.begin) {}
  // For another array, whose first value has the index `origin`.
  __device__ GradientPart(const Tile& tile, G* data, uint64_t origin)
      : data_(data + (tile.base + tile.first - origin)),
        first_(tile.first),
        size_(tile.last - tile.first),
        shift_(static_cast<uint32_t>(reinterpret_cast<uintptr_t>(data_) / sizeof(G)) % kWidth),
        head_((kWidth - shift_) % kWidth < size_ ? (kWidth - shift_) % kWidth : size_),
        num_vectors_((size_ - head_) / kWidth) {}

  // Issues every load before any is used, which keeps memory busy.
  __device__ void Load() {
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      if (Vector(i) < num_vectors_) vectors_[i] = __ldcg(Body() + Vector(i));
    }
    if (Edge() < size_) edge_ = data_[Edge()];
  }

  __device__ bool AllFinite() const {
    bool finite = IsFinite(ToFloat(edge_));
#pragma unroll
    for (const uint4& v : vectors_) {
      finite &= (NonFinite(v.x) | NonFinite(v.y) | NonFinite(v.z) | NonFinite(v.w)) == 0;
    }
    return finite;
  }

  // A barrier must follow before In.
  template <typename Room>
  __device__ void Share(SharedTileOf<Room>& shared) const {
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      if (Vector(i) < num_vectors_) shared.vectors[SharedVector(i)] = vectors_[i];
    }
    if (Edge() < size_) reinterpret_cast<G*>(shared.vectors)[shift_ + Edge()] = edge_;
  }

  // Any value of the tile, by its offset from the base.
  template <typename Room>
  __device__ G& In(SharedTileOf<Room>& shared, uint32_t offset) const {
    return reinterpret_cast<G*>(shared.vectors)[shift_ + (offset - first_)];
  }

  // Writes back what is in `shared`. A barrier must come first.
  template <typename Room>
  __device__ void Store(SharedTileOf<Room>& shared) const {
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      if (Vector(i) < num_vectors_) __stcg(Body() + Vector(i), shared.vectors[SharedVector(i)]);
    }
    if (Edge() < size_) data_[Edge()] = In(shared, first_ + Edge());
  }

  __device__ void Fill(G value) const {
    uint32_t word = 0;
    if constexpr (std::is_same_v<G, float>) {
      word = BitsOf(value);
    } else {
      word = value.bits * 0x10001U;
    }
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      if (Vector(i) < num_vectors_) __stcg(Body() + Vector(i), uint4{word, word, word, word});
    }
    if (Edge() < size_) data_[Edge()] = value;
  }

 private:
  static constexpr uint32_t kWidth = kVectorBytes / sizeof(G);
  static constexpr uint32_t kVectors = kTileSize / kWidth / kThreads;

  // Not zero if a value in the word has all its exponent's bits set: adding one to such an
  // exponent carries into the sign's place.
  __device__ static uint32_t NonFinite(uint32_t word) {
    if constexpr (std::is_same_v<G, float>) return ((word & 0x7f800000) + 0x00800000) & 0x80000000;
    if constexpr (std::is_same_v<G, Float16>)
      return ((word & 0x7c007c00) + 0x04000400) & 0x80008000;
    return ((word & 0x7f807f80) + 0x00800080) & 0x80008000;
  }

  __device__ static uint32_t Vector(uint32_t i) { return i * kThreads + threadIdx.x; }
  __device__ uint32_t SharedVector(uint32_t i) const { return Vector(i) + (shift_ > 0 ? 1 : 0); }
  __device__ uint4* Body() const { return reinterpret_cast<uint4*>(data_ + head_); }
  // The offset of this thread's value outside the whole vectors. At least size_ if it has none.
  __device__ uint32_t Edge() const {
    return threadIdx.x < head_ ? threadIdx.x : threadIdx.x + num_vectors_ * kWidth;
  }

  G* data_;
  uint32_t first_;
  uint32_t size_;
  uint32_t shift_;  // The values from the last multiple of 16 bytes to data_.
  uint32_t head_;   // The values from data_ to the next one.
  uint32_t num_vectors_;
  uint4 vectors_[kVectors] = {};
  G edge_ = {};
};

// A thread's part of the tile's e: a few groups of neighbouring values. In the vector, every
// thread's first group comes before any second group, and so on.
struct ResidualPart {
  static constexpr uint32_t kWidth = kVectorBytes / sizeof(float);
  static constexpr uint32_t kGroups = kTileSize / kWidth / kThreads;
  static constexpr uint32_t kValues = kGroups * kWidth;

  // From the tile's base to values[i].
  __device__ static uint32_t Offset(uint32_t i) {
    return (i / kWidth * kThreads + threadIdx.x) * kWidth + i % kWidth;
  }

  __device__ static bool GroupIsWhole(const Tile& tile, uint32_t i) {
    return Offset(i) >= tile.first && Offset(i) + kWidth <= tile.last;
  }

  __device__ void Load(const Tile& tile, const float* residual, uint64_t origin = 0) {
    const float* base = residual + (tile.base - origin);
#pragma unroll
    for (uint32_t i = 0; i < kValues; i += kWidth) {
      if (GroupIsWhole(tile, i)) {
        const float4 group = __ldcg(reinterpret_cast<const float4*>(base + Offset(i)));
        values[i] = group.x;
        values[i + 1] = group.y;
        values[i + 2] = group.z;
        values[i + 3] = group.w;
        continue;
      }
#pragma unroll
      for (uint32_t j = i; j < i + kWidth; ++j) {
        if (tile.Has(Offset(j))) values[j] = base[Offset(j)];
      }
    }
  }

  // Turns e into a. The whole block calls it.
  template <typename G>
  __device__ void Absorb(const Tile& tile, const GradientPart<G>& g, float factor,
                         SharedTile& shared) {
    g.Share(shared);
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < kValues; ++i) {
      if (!tile.Has(Offset(i))) continue;
      values[i] = Accumulate(ToFloat(g.In(shared, Offset(i))), values[i], factor);
    }
  }

  __device__ void Store(const Tile& tile, float* residual) const {
    float* base = residual + tile.base;
#pragma unroll
    for (uint32_t i = 0; i < kValues; i += kWidth) {
      if (GroupIsWhole(tile, i)) {
        __stcg(reinterpret_cast<float4*>(base + Offset(i)),
               float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
        continue;
      }
#pragma unroll
      for (uint32_t j = i; j < i + kWidth; ++j) {
        if (tile.Has(Offset(j))) base[Offset(j)] = values[j];
      }
    }
  }

  float values[kValues] = {};
};

}  // namespace thresher::gpu
