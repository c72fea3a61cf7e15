// Gives tensors whose changes are small, as with a low learning rate, their share of the selection.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/gradient.h"

namespace thresher {

// A tensor's peak is the key (see KeyOf) of its largest recent change. It fades slowly, so that a
// tensor that rests for a few steps is not taken for one with a low rate.
inline void UpdatePeaks(std::span<const uint32_t> largest_bits, std::vector<int64_t>& peaks) {
  constexpr int64_t kFading = 8;  // About 2% an exchange.
  peaks.resize(largest_bits.size());
  for (size_t i = 0; i < peaks.size(); ++i) {
    const int64_t faded = std::max(peaks[i], kFading) - kFading;
    peaks[i] = std::max<int64_t>(faded, KeyOf(FromBits(largest_bits[i])));
  }
}

// Boosts each tensor by the power of two that lifts its peak to a quarter of the typical one. That
// is the median over the values of all tensors that change.
inline void SetBoosts(std::span<const int64_t> peaks, std::span<Piece> pieces) {
  constexpr int kMostDoublings = 12;
  const auto exponent = [&](size_t i) {
    return i < peaks.size() ? static_cast<int>(std::clamp<int64_t>(peaks[i], 0, kLargestKey) >> 8)
                            : 0;
  };
  std::array<uint64_t, 256> sizes = {};
  uint64_t total = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (exponent(i) == 0) continue;
    sizes[static_cast<size_t>(exponent(i))] += pieces[i].range.size();
    total += pieces[i].range.size();
  }
  int typical = 0;
  for (uint64_t below = 0; 2 * below < total;) below += sizes[static_cast<size_t>(++typical)];
  for (size_t i = 0; i < pieces.size(); ++i) {
    const int doublings = exponent(i) == 0 ? 0 : typical - 2 - exponent(i);
    pieces[i].boost = static_cast<float>(1 << std::clamp(doublings, 0, kMostDoublings));
  }
}

}  // namespace thresher
