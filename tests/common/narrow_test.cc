// The narrow codecs, block by block.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "common/wire/codec.h"

namespace thresher::test {
namespace {

using Block = std::array<float, 32>;

template <typename Codec>
auto Encoded(const Block& values) {
  std::array<uint8_t, Codec::kBlockBytes> bytes{};
  Codec::Encode(values.data(), bytes.data());
  return bytes;
}

template <typename Codec>
Block Decoded(std::span<const uint8_t> bytes) {
  Block values{};
  for (size_t i = 0; i < values.size(); ++i) values[i] = ValueAt<Codec>(bytes.data(), i);
  return values;
}

// With heavy tails, as gradients have.
Block RandomBlock(std::mt19937_64& random, float scale = 1) {
  std::student_t_distribution<float> draw(4);
  Block values{};
  std::ranges::generate(values, [&] { return scale * draw(random); });
  return values;
}

template <typename Codec>
class NarrowTest : public testing::Test {};
using Codecs = testing::Types<UniformCodec<8>, UniformCodec<4>, TwoLevelCodec>;
TYPED_TEST_SUITE(NarrowTest, Codecs, testing::internal::DefaultNameGenerator);

TYPED_TEST(NarrowTest, ZerosStayZero) {
  EXPECT_THAT(Encoded<TypeParam>({}), testing::Each(0));
  EXPECT_THAT(Decoded<TypeParam>(Encoded<TypeParam>({})), testing::Each(0));
}

TYPED_TEST(NarrowTest, ZerosStayZeroAmongOtherValues) {
  std::mt19937_64 random(4);
  double along = 0;
  double size = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    Block values = RandomBlock(random);
    for (int zero = 0; zero <= trial % 40; ++zero)
      values[random() % 32] = zero % 2 == 1 ? -0.0F : 0.0F;
    const Block decoded = Decoded<TypeParam>(Encoded<TypeParam>(values));
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_TRUE(values[i] != 0 || decoded[i] == 0) << "trial " << trial;
      along += double{decoded[i]} * values[i];
      size += double{values[i]} * values[i];
    }
  }
  EXPECT_NEAR(along / size, 1, 0.03);  // int2 gives up a little length for a smaller error.
}

// Or error feedback could make a residual grow.
TYPED_TEST(NarrowTest, ErrorIsSmallerThanTheBlockAtEveryScale) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 20'000; ++trial) {
    Block values = RandomBlock(random, std::ldexp(1.0F, trial % 210 - 90));
    const auto kept = static_cast<ptrdiff_t>(1 + random() % 32);
    if (trial % 3 == 0) std::fill(values.begin() + kept, values.end(), 0);
    for (float& value : values) value = Saturate(value, TypeParam::Limit(INFINITY));
    const auto bytes = Encoded<TypeParam>(values);
    ASSERT_TRUE(TypeParam::IsValid(bytes.data()));
    const Block decoded = Decoded<TypeParam>(bytes);
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      error += std::pow(double{decoded[i]} - values[i], 2);
      size += std::pow(double{values[i]}, 2);
    }
    ASSERT_LE(error, 0.6 * size) << "trial " << trial;
  }
}

// A mean's rounding is not given back, so it must not shorten the update.
TYPED_TEST(NarrowTest, BlocksKeepTheirLengthAlongThemselves) {
  std::mt19937_64 random(2);
  double along = 0;
  double size = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const Block values = RandomBlock(random);
    const Block decoded = Decoded<TypeParam>(Encoded<TypeParam>(values));
    for (size_t i = 0; i < values.size(); ++i) {
      along += double{decoded[i]} * values[i];
      size += double{values[i]} * values[i];
    }
  }
  EXPECT_NEAR(along / size, 1, 0.01);
}

TYPED_TEST(NarrowTest, AnyValidBlockCanBeSummedOverTheMostWorkers) {
  std::mt19937_64 random(3);
  int valid = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    std::array<uint8_t, TypeParam::kBlockBytes> bytes{};
    std::ranges::generate(bytes, [&] { return static_cast<uint8_t>(random()); });
    if (!TypeParam::IsValid(bytes.data())) continue;
    ++valid;
    for (const float value : Decoded<TypeParam>(bytes)) ASSERT_TRUE(IsFinite(value * 0x1p14F));
  }
  EXPECT_GT(valid, 5000);
}

TEST(Narrow, HasTheDocumentedBytes) {
  Block values = {7, -1, 2.5};
  values[16] = -7;
  using testing::ElementsAre;
  EXPECT_THAT(Encoded<UniformCodec<4>>(values),
              ElementsAre(0x80, 0x3f, 0x97, 0x0f, 0x02, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0));
  values = {127, -1};
  const auto wide = Encoded<UniformCodec<8>>(values);
  EXPECT_THAT(std::vector(wide.begin(), wide.begin() + 5), ElementsAre(0x80, 0x3f, 127, 0xff, 0));
  values.fill(0.25);
  values[0] = -1;
  values[9] = 1;
  EXPECT_THAT(Encoded<TwoLevelCodec>(values), ElementsAre(0x04, 0x7f, 1, 0, 0, 0, 1, 2, 0, 0));
}

}  // namespace
}  // namespace thresher::test
