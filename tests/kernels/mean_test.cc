#include "kernels/mean.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "common/wire/codec.h"
#include "kernels/coding.h"
#include "kernels/reference.h"
#include "tests/kernels/subjects.h"
#include "tests/support/data.h"

namespace thresher::test {
namespace {

class MeanTest : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override { ASSERT_EQ(GetParam().activate(), ""); }
};

// The mean as floats, or nothing if it is refused.
template <typename W>
std::vector<float> MeanBy(decltype(Mean) kernel, const Vectors& ranks) {
  std::vector<std::vector<W>> values;
  std::vector<const void*> inputs;
  for (const std::vector<float>& rank : ranks) {
    std::ranges::transform(rank, std::back_inserter(values.emplace_back()), RoundTo<W>);
    inputs.push_back(values.back().data());
  }
  std::vector<W> out(ranks[0].size());
  const WireType wire = sizeof(W) == 4 ? WireType::kFloat32 : WireType::kBFloat16;
  if (!kernel(inputs, out.size(), wire, out.data())) return {};
  std::vector<float> means(out.size());
  std::ranges::transform(out, means.begin(), [](W mean) { return ToFloat(mean); });
  return means;
}

TEST_P(MeanTest, MatchesReference) {
  for (const uint64_t size : {0U, 1U, 15U, 16U, 17U, 5003U}) {
    for (int n = 1; n <= 9; ++n) {
      const Vectors ranks = NoiseForRanks(n, size, size);
      EXPECT_EQ(Bits(MeanBy<float>(Mean, ranks)), Bits(MeanBy<float>(reference::Mean, ranks)));
      EXPECT_EQ(Bits(MeanBy<BFloat16>(Mean, ranks)),
                Bits(MeanBy<BFloat16>(reference::Mean, ranks)));
    }
  }
}

TEST_P(MeanTest, IsLengthenedOnlyInTheBlocksWhereTheInputsDiffer) {
  // In the five blocks the inputs are equal, orthogonal, nearly opposite, zeros, and too large to
  // be squared.
  Vectors ranks(4, std::vector<float>(4 * 32 + 5));
  std::vector<float> expected(ranks[0].size());
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t rank = 0; rank < 4; ++rank) {
      const std::array<float, 5> values = {3, i % 4 == rank ? 8.0F : 0, rank % 2 == 0 ? 9.0F : -8,
                                           0, rank == 0 ? 0x1p100F : 0};
      ranks[rank][i] = values[i / 32];
    }
    expected[i] = std::array<float, 5>{3, 6, 1.5, 0, 0x1p98F}[i / 32];
  }
  const auto lengthened = [](std::span<const void* const> inputs, uint64_t count, WireType wire,
                             void* out) {
    return WeightedMean(inputs, {}, count, wire, /*most_gain=*/3, out);
  };
  EXPECT_EQ(MeanBy<float>(lengthened, ranks), expected);
  EXPECT_EQ(MeanBy<BFloat16>(lengthened, ranks), expected);
  ranks[2][40] = NAN;
  EXPECT_TRUE(MeanBy<float>(lengthened, ranks).empty());
}

TEST_P(MeanTest, WeighsEachInputAndLengthensOnlyWhereTheyDiffer) {
  // In the first 32 values, the first input is that of three times the steps and so agrees.
  Vectors ranks(2, std::vector(64, 4.0F));
  std::fill_n(ranks[0].begin(), 32, 12.0F);
  std::fill_n(ranks[1].begin() + 32, 32, -2.0F);
  const auto weighted = [](std::span<const void* const> inputs, uint64_t count, WireType wire,
                           void* out) {
    constexpr std::array<Term, 2> kTerms = {{{0.5F, 0.75F}, {0.5F, 0.25F}}};
    return WeightedMean(inputs, kTerms, count, wire, /*most_gain=*/3, out);
  };
  const std::vector<float> means = MeanBy<float>(weighted, ranks);
  ASSERT_EQ(means.size(), 64U);
  EXPECT_FLOAT_EQ(means[0], 8);
  EXPECT_FLOAT_EQ(means[63], 3);
}

TEST_P(MeanTest, NarrowMatchesReferenceAndRefusesABadScale) {
  for (const WireType wire : {WireType::kInt8, WireType::kInt4, WireType::kInt2}) {
    for (const uint64_t size : {32U, 5024U}) {
      std::vector<std::vector<uint8_t>> ranks;
      std::vector<const void*> inputs;
      std::vector<uint8_t> actual(SizeOf(wire, size));
      std::vector<uint8_t> expected = actual;
      for (std::vector<float>& values : NoiseForRanks(5, size, size)) {
        EncodeValues(wire, values.data(), size, ranks.emplace_back(actual.size()).data());
        inputs.push_back(ranks.back().data());
        ASSERT_TRUE(Mean(inputs, size, wire, actual.data()));
        ASSERT_TRUE(reference::Mean(inputs, size, wire, expected.data()));
        EXPECT_EQ(actual, expected);
      }
      ranks[3][actual.size() - BlockBytes(wire) + 1] = 0xff;
      EXPECT_FALSE(Mean(inputs, size, wire, actual.data()));
      EXPECT_FALSE(AreValid(wire, ranks[3].data(), size));
    }
  }
}

TEST_P(MeanTest, AddsInRankOrderAndDividesAfter) {
  const Vectors ranks = {std::vector(33, 0x1p24F), std::vector(33, 1.0F), std::vector(33, -0x1p24F),
                         std::vector(33, 2.0F)};
  EXPECT_EQ(MeanBy<float>(Mean, ranks), std::vector(33, 0.5F));
  EXPECT_EQ(MeanBy<float>(Mean, Vectors(8, std::vector(33, 0x1p-149F))),
            std::vector(33, 0x1p-149F));
}

TEST_P(MeanTest, FiniteInputsGiveAFiniteMean) {
  const std::vector<float> largest(33, kLargest<BFloat16>);
  EXPECT_EQ(MeanBy<float>(Mean, Vectors(7, largest)), largest);
  EXPECT_EQ(MeanBy<BFloat16>(Mean, Vectors(7, largest)), largest);
}

TEST_P(MeanTest, RefusesInfAnywhere) {
  for (size_t position = 0; position < 33; ++position) {
    Vectors ranks = NoiseForRanks(3, 33, 1);
    ranks[position % 3][position] = INFINITY;
    EXPECT_TRUE(MeanBy<float>(Mean, ranks).empty());
    EXPECT_TRUE(MeanBy<BFloat16>(Mean, ranks).empty());
  }
}

INSTANTIATE_TEST_SUITE_P(All, MeanTest, testing::ValuesIn(Subjects()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace thresher::test
