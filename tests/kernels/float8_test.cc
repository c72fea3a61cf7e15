#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

#include "kernels/sharing.h"
#include "kernels/vector_array.h"

namespace thresher::test {
namespace {

TEST(Float8, EachValueComesBackWithItsBits) {
  for (uint32_t bits = 0; bits < 256; ++bits) {
    const float value = ToFloat(Float8{static_cast<uint8_t>(bits)});
    if (value != 0 && std::abs(value) < kLeastFloat8) continue;  // Nothing is rounded to these.
    for (const uint32_t dither : {0U, kDitherToNearest, ~0U}) {
      EXPECT_EQ(CutToFloat8(value, dither).bits, bits);
    }
  }
}

TEST(Float8, CutsTowardsZeroAndSaturates) {
  EXPECT_EQ(ToFloat(CutToFloat8(1.49F)), 1.25F);
  EXPECT_EQ(ToFloat(CutToFloat8(-1.49F)), -1.25F);
  EXPECT_EQ(ToFloat(CutToFloat8(1.49F, kDitherToNearest)), 1.5F);
  EXPECT_EQ(ToFloat(CutToFloat8(kLeastFloat8)), kLeastFloat8);
  EXPECT_EQ(ToFloat(CutToFloat8(0.99F * kLeastFloat8, ~0U)), 0);
  EXPECT_EQ(ToFloat(CutToFloat8(-kLargest<float>, ~0U)), -14);
}

TEST(Float8, AMomentumThatDecaysSlowlyFollowsAnExactOne) {
  constexpr OuterStep kStep = {.decay = 0.98F, .momentum_rate = 0.01F};
  constexpr int kValues = 2000;
  std::mt19937 random(1);
  std::normal_distribution<float> weights(0, 0.02F);
  // Its mean after 200 equal results, and after 50 more that are a tenth as large.
  const auto means = [&]<typename M>(M) {
    std::array<double, 2> sums = {};
    for (int i = 0; i < kValues; ++i) {
      float shared = weights(random);
      M momentum = {};
      for (int step = 0; step < 250; ++step) {
        shared = TakeOuterStep(kStep, shared, momentum, step < 200 ? 1e-4F : 1e-5F);
        if (step == 199 || step == 249) sums[step < 200 ? 0 : 1] += ToFloat(momentum);
      }
    }
    return sums;
  };
  const auto exact = means(float{});
  const auto small = means(Float8{});
  EXPECT_NEAR(small[0] / exact[0], 1, 0.03);
  EXPECT_NEAR(small[1] / exact[1], 1, 0.03);
}

}  // namespace
}  // namespace thresher::test
