#include "common/values.h"

#include <gtest/gtest.h>

#include <Eigen/Core>
#include <cmath>

namespace thresher {
namespace {

// Eigen's conversions are the independent reference.
template <typename Ours, typename Theirs>
void CheckEveryValueAndEveryTie() {
  for (uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    const Ours value = {static_cast<uint16_t>(bits)};
    const float expected = Eigen::numext::bit_cast<Theirs>(value.bits);
    ASSERT_EQ(IsFinite(ToFloat(value)), std::isfinite(expected)) << bits;
    if (!std::isfinite(expected)) continue;
    ASSERT_EQ(BitsOf(ToFloat(value)), BitsOf(expected)) << bits;
    ASSERT_EQ(RoundTo<Ours>(expected).bits, bits);
    if (std::abs(expected) == kLargest<Ours>) continue;
    const float tie = expected + (ToFloat(Ours{static_cast<uint16_t>(bits + 1)}) - expected) / 2;
    for (const float x : {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
      ASSERT_EQ(RoundTo<Ours>(x).bits, Eigen::numext::bit_cast<uint16_t>(Theirs(x))) << x;
    }
  }
}

TEST(Values, BFloat16MatchesEigen) { CheckEveryValueAndEveryTie<BFloat16, Eigen::bfloat16>(); }

TEST(Values, Float16MatchesEigen) { CheckEveryValueAndEveryTie<Float16, Eigen::half>(); }

TEST(Values, KeysOrderAsMagnitudes) {
  EXPECT_EQ(KeyOf(0), 0);
  EXPECT_EQ(KeyOf(kLargest<float>), kLargestKey);
  EXPECT_EQ(FromKey(KeyOf(1.5F)), 1.5F);
  EXPECT_EQ(KeyOf(1.003F), KeyOf(1));
  EXPECT_EQ(KeyOf(1.004F), KeyOf(1) + 1);
}

}  // namespace
}  // namespace thresher
