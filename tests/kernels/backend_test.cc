// One suite for every back end: each must give the reference's bits.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "common/hash.h"
#include "common/job/job_spec.h"
#include "common/wire/codec.h"
#include "common/wire/index_messages.h"
#include "kernels/coding.h"
#include "kernels/norms.h"
#include "kernels/reference.h"
#include "kernels/top.h"
#include "tests/kernels/subjects.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

using testing::ElementsAre;

constexpr std::array kDTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
constexpr std::array kWires = {WireType::kBFloat16, WireType::kFloat32, WireType::kInt8,
                               WireType::kInt4, WireType::kInt2};
constexpr std::array<uint32_t, 6> kGrains = {2, 4, 8, 16, 32, 64};
// Around the widths of a vector, a word of marks and a block, and long enough for three threads.
constexpr std::array<uint64_t, 9> kSizes = {1, 7, 16, 17, 63, 64, 65, 4099, 400'009};

std::vector<uint8_t> Encode(std::span<const float> values, DType dtype) {
  std::vector<uint8_t> bytes(values.size() * SizeOf(dtype));
  Dispatch(dtype, [&]<typename G>(G) {
    std::ranges::transform(values, reinterpret_cast<G*>(bytes.data()), [](float value) {
      if (std::isnan(value)) return NotANumber<G>();
      if constexpr (std::is_same_v<G, Float16>) {
        if (std::isinf(value)) return G{static_cast<uint16_t>(value > 0 ? 0x7c00 : 0xfc00)};
      }
      return RoundTo<G>(std::isinf(value) ? value : Saturate(value, kLargest<G>));
    });
  });
  return bytes;
}

struct Input {
  std::vector<float> gradient;
  std::vector<float> residual;
  std::vector<Piece> layout;  // Without data.
  Scaling scaling;
  uint32_t grain = 1;

  uint64_t num_grains() const { return (gradient.size() + grain - 1) / grain; }
};

Input PlainInput(std::vector<float> gradient, DType dtype = DType::kFloat32) {
  const uint64_t size = gradient.size();
  return {std::move(gradient), std::vector<float>(size), {{{0, size}, nullptr, dtype}}, {}};
}

// Pieces of mixed types, and values that include ties, zeros, subnormals and the largest floats.
Input AwkwardInput(uint64_t size, uint64_t seed, uint32_t grain = 1) {
  std::mt19937_64 random(seed);
  Input input = {Noise(size, seed), Noise(size, seed + 1), {}, {}, grain};
  if (seed % 2 == 1) input.scaling = {1 / 3.0F, 3};
  constexpr std::array kSpecial = {0.0F,   -0.0F,    1.0F,    -1.0F,   1e-7F,
                                   1e-40F, 65504.0F, 3.4e38F, -3.4e38F};
  for (uint64_t i = random() % 5; i < size; i += 1 + random() % 40) {
    input.gradient[i] = kSpecial[random() % kSpecial.size()];
    input.residual[i] = kSpecial[random() % kSpecial.size()];
  }
  for (uint64_t begin = 0; begin < size;
       begin = (input.layout.back().range.end + grain - 1) / grain * grain) {
    const uint64_t longest = random() % 3 == 0 ? 9 : size;
    input.layout.push_back({{begin, std::min(size, begin + 1 + random() % longest)},
                            nullptr,
                            kDTypes[random() % kDTypes.size()],
                            input.layout.size() % 5 == 3});
    if (input.layout.size() % 3 == 2) input.layout.back().boost = 2;
  }
  return input;
}

// Candidates in a form that can be compared and printed.
struct Found {
  explicit Found(const Candidates& candidates, ScanResult result = {})
      : scan(result), indices(candidates.Indices()), magnitudes(candidates.Magnitudes()) {}

  ScanResult scan;
  std::vector<uint64_t> indices;
  std::vector<float> magnitudes;
};

// An input, loaded into a back end.
struct Loaded {
  Loaded(const Subject& subject, const Input& input)
      : backend(subject.make(input.num_grains(), input.grain)),
        pieces(input.layout),
        gradient{pieces, input.scaling} {
    for (Piece& piece : pieces) {
      EXPECT_OK(backend->WriteResidual(
          piece.range.begin,
          std::span(input.residual).subspan(piece.range.begin, piece.range.size())));
      const std::span values =
          std::span(input.gradient).subspan(piece.range.begin, piece.range.size());
      piece.data = memory.emplace_back(subject.upload(Encode(values, piece.dtype)))->data();
    }
  }

  // Gives most pieces weights, of another type than their own, and a threshold.
  void AddWeights(const Subject& subject) {
    for (size_t p = 0; p < pieces.size(); ++p) {
      Piece& piece = pieces[p];
      piece.threshold = static_cast<float>(p % 3) * 2;
      if (p % 4 == 2) continue;
      piece.weight_dtype = kDTypes[(piece.range.end + p) % kDTypes.size()];
      const std::vector<float> values = AwkwardInput(piece.range.size(), p).gradient;
      piece.weights =
          memory.emplace_back(subject.upload(Encode(values, piece.weight_dtype)))->data();
    }
  }

  // Feeds the odd pieces first, as a backward pass might.
  ScanResult Find(const ScanRule& rule) {
    EXPECT_OK(backend->BeginScan(rule));
    for (const size_t first : {1U, 0U}) {
      std::vector<Piece> part;
      for (size_t i = first; i < pieces.size(); i += 2) part.push_back(pieces[i]);
      EXPECT_OK(backend->Scan({part, gradient.scaling}));
    }
    return backend->FinishScan().value();
  }

  Found Scan(const ScanRule& rule) {
    const ScanResult result = Find(rule);
    return Found(backend->TakeCandidates().value(), result);
  }

  // Without a scan, so that it has to look by itself.
  Found Largest(Range range, uint64_t count) {
    Find({});
    EXPECT_OK(backend->KeepLargest(gradient, range, count));
    return Found(backend->TakeCandidates().value());
  }

  std::vector<uint8_t> Gather(const Selection& selection, WireType wire) const {
    std::vector<uint8_t> values(SizeOf(wire, selection.size() * backend->grain()));
    EXPECT_OK(backend->Gather(gradient, selection, wire, values.data()));
    return values;
  }

  std::vector<double> SumScores() const {
    std::vector<Moments> moments(pieces.size());
    EXPECT_OK(backend->SumScores(gradient, moments));
    std::vector<double> sums;
    for (const Moments& piece : moments) sums.insert(sums.end(), {piece.sum, piece.squares});
    return sums;
  }

  std::vector<float> Residual() const {
    std::vector<float> values(backend->num_grains() * backend->grain());
    EXPECT_OK(backend->ReadResidual(0, values));
    return values;
  }

  // Makes the pieces a replica's weights, and the residual its unsent change, which becomes the
  // gradient. The variants differ in the arrays' type, the outer step, and whether weights are
  // held.
  void Replicate(int variant) {
    sharing = {.dtype = variant % 2 == 0 ? DType::kFloat32 : DType::kBFloat16,
               .look_ahead = 0.3F,
               .step = {1.7F, 0.9F, 0.6F, variant % 3 == 0 ? 0.5F : 0},
               .kept = variant == 2 ? 1 : 0.97F,
               .holds_weights = variant == 5};
    const std::vector<float> unsent = Residual();
    const auto fill = [&](const VectorArray& array, std::span<const float> values) {
      Dispatch(array.type, [&]<typename T>(T) {
        std::vector<T> rounded;
        for (const float each : values) rounded.push_back(RoundedForArray<T>(each));
        EXPECT_OK(backend->Upload(std::as_bytes(std::span(rounded)), array.data));
      });
      return array;
    };
    const auto add = [&](ArrayType type, std::span<const float> values) {
      return fill({backend->AddArray(type).value(), type}, values);
    };
    sharing.shared = backend->TakeResidual();
    fill({sharing.shared}, Noise(unsent.size(), 1));
    const VectorArray array = add(ArrayTypeOf(sharing.dtype), unsent);
    sharing.unsent = array.data;
    if (variant > 1) {
      sharing.momentum =
          add(variant > 3 ? ArrayType::kFloat8 : array.type, Noise(unsent.size(), 2));
    }
    if (variant > 2) {
      sharing.advance = static_cast<Float8*>(add(ArrayType::kFloat8, Noise(unsent.size(), 3)).data);
      sharing.advance_rate = 1.3F;
    }
    for (Piece& piece : pieces) {
      piece.idle = false;
      weights.push_back(
          std::exchange(piece, {piece.range, array.At(piece.range.begin), sharing.dtype}));
    }
    gradient.scaling = {};
  }

  Survey Run(Sweep sweep) const { return backend->SweepWeights(sweep, weights, sharing).value(); }

  absl::Status Commit(std::span<const Update> updates, WireType wire) const {
    return weights.empty() ? backend->Commit(gradient, updates, wire)
                           : backend->Share(weights, sharing, updates, wire);
  }

  // The bytes of the residual, or else of a replica's arrays.
  std::vector<std::byte> Arrays() const {
    std::vector<std::byte> all;
    for (const VectorArray& array :
         {VectorArray{backend->residual()}, VectorArray{sharing.shared}, sharing.unsent_array(),
          sharing.advance_array(), sharing.momentum}) {
      if (array.data == nullptr) continue;
      const size_t size_bytes = backend->num_grains() * backend->grain() * SizeOf(array.type);
      all.resize(all.size() + size_bytes);
      EXPECT_OK(backend->Download(array.data, std::span(all).last(size_bytes)));
    }
    return all;
  }

  std::vector<uint8_t> GradientBytes() const {
    std::vector<uint8_t> bytes;
    for (const auto& piece : memory) std::ranges::copy(piece->Read(), std::back_inserter(bytes));
    return bytes;
  }

  std::unique_ptr<Backend> backend;
  std::vector<std::unique_ptr<Memory>> memory;
  std::vector<Piece> pieces;
  Gradient gradient;
  std::vector<Piece> weights;
  Sharing sharing;
};

Subject Reference() {
  return {.name = "Reference", .activate = {}, .make = reference::MakeBackend};
}

class BackendTest : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override {
    if (const std::string obstacle = GetParam().activate(); !obstacle.empty()) {
      GTEST_SKIP() << obstacle;
    }
  }

  static void ExpectTop(const Input& input, Range range, uint64_t count) {
    const Found wanted = Loaded(Reference(), input).Largest(range, count);
    Loaded actual(GetParam(), input);
    for (const Found& top : {Found(Top(*actual.backend, actual.gradient, range, count).value()),
                             actual.Largest(range, count)}) {
      ASSERT_EQ(top.indices, wanted.indices) << count << " of " << range.size();
      ASSERT_EQ(top.magnitudes, wanted.magnitudes);
    }
  }

  static void ExpectScans(const Input& input) {
    const uint64_t size = input.num_grains();
    const float high = 2 + std::sqrt(static_cast<float>(input.grain));
    Loaded expected(Reference(), input);
    Loaded actual(GetParam(), input);
    for (const ScanRule& rule :
         {ScanRule{{0, size}, high, size}, ScanRule{{size / 3, size - size / 5}, high - 1, size},
          ScanRule{{size - size / 9, size}, 0, size}, ScanRule{{0, size}, high, size / 500},
          ScanRule{{0, size}, kLargest<float>, size}, ScanRule{{size / 2, size / 2}, 0, 0}}) {
      const Found wanted = expected.Scan(rule);
      const Found found = actual.Scan(rule);
      ASSERT_TRUE(found.scan.finite);
      ASSERT_EQ(found.scan.count, wanted.scan.count) << size;
      ASSERT_EQ(found.indices, wanted.indices) << size;
      ASSERT_EQ(found.magnitudes, wanted.magnitudes) << size;
    }
  }

  // What an owner does: it scans, cuts twice, sums up and deals.
  static void ExpectPicks(const Input& input, float threshold, uint64_t count, uint32_t shards) {
    const uint64_t size = input.num_grains();
    const Range range = {size / 7, size - size / 9};
    const Dealing dealing = {Stripes(size, shards, count, input.grain), range,
                             shards == 2 ? std::nullopt : std::optional(shards % 5)};
    const auto pick = [&](const Subject& subject) {
      Loaded loaded(subject, input);
      loaded.Find({range, threshold, size});
      EXPECT_OK(loaded.backend->KeepLargest(loaded.gradient, range, count));
      const CandidateSummary summary = loaded.backend->Summarise().value();
      EXPECT_OK(
          loaded.backend->KeepLargest(loaded.gradient, range, summary.count - summary.count / 3));
      std::vector<std::string> messages;
      const std::vector<CodedList> lists = loaded.backend->Deal(dealing).value();
      for (const CodedList& list : lists) {
        Message message;
        WritePicks(list, message);
        messages.push_back(message.header.SerializeAsString());
        messages.emplace_back(list.bytes().bytes().begin(), list.bytes().bytes().end());
      }
      return std::pair(summary, messages);
    };
    ASSERT_EQ(pick(GetParam()), pick(Reference())) << count << " of " << size;
  }

  // Commits one grain in so many at each of two shards, or with 0 all of them. With a
  // `variant`, does so as a replica whose weights are the input's gradient; see Loaded::Replicate.
  static void ExpectStep(const Input& input, WireType wire, uint64_t one_in, int variant = 0) {
    Loaded expected(Reference(), input);
    Loaded actual(GetParam(), input);
    if (variant > 0) {
      expected.Replicate(variant);
      actual.Replicate(variant);
    }
    const std::vector<std::byte> before = actual.Arrays();
    std::mt19937_64 random(one_in);
    const Stripes stripes(input.num_grains(), 2, input.num_grains() / (1 + one_in), input.grain);
    std::array<Selection, 2> selections = {Selection{stripes, 0}, Selection{stripes, 1}};
    std::array<std::vector<uint8_t>, 2> sent;
    std::array<std::vector<uint8_t>, 2> means;
    const std::vector<float> refunds = AwkwardInput(input.num_grains() * input.grain, 5).residual;
    std::vector<Update> updates;
    for (const uint32_t shard : {0U, 1U}) {
      Selection& selection = selections[shard];
      std::vector<uint64_t> grains;
      for (uint64_t i = 0; i < selection.size() && one_in > 0; ++i) {
        if (random() % one_in == 0) grains.push_back(i);
      }
      if (one_in > 0) selection.list = CodedList::Of(grains, {0, selection.size()});
      sent[shard] = actual.Gather(selection, wire);
      ASSERT_EQ(sent[shard], expected.Gather(selection, wire));
      const uint64_t count = selection.size() * input.grain;
      std::vector<float> others = AwkwardInput(count + 32, 9).residual;
      const float limit = Dispatch(wire, [](auto codec) { return codec.Limit(INFINITY); });
      for (float& value : others) value = Saturate(value, limit);
      means[shard].resize(sent[shard].size());
      EncodeValues(wire, others.data(), count, means[shard].data());
      updates.push_back({&selection, sent[shard].data(), means[shard].data(),
                         shard == 0 ? nullptr : refunds.data()});
    }
    ASSERT_OK(expected.Commit(updates, wire));
    // Reading the residual makes a device forget its gathers, and commit by another way.
    if (input.gradient.size() % 2 == 0 || one_in == 0) {
      ASSERT_EQ(actual.Arrays(), before);
    }
    ASSERT_OK(actual.Commit(updates, wire));
    ASSERT_EQ(actual.Arrays(), expected.Arrays());
    ASSERT_EQ(actual.GradientBytes(), expected.GradientBytes());
  }
};

TEST_P(BackendTest, ScanMatchesReference) {
  for (const uint64_t size : kSizes) ExpectScans(AwkwardInput(size, size));
}

TEST_P(BackendTest, GrainsMatchReference) {
  for (const uint32_t grain : kGrains) {
    for (const uint64_t size : {1U, 65U, 4099U, grain == 4 ? 400'009U : 20'000U}) {
      SCOPED_TRACE(absl::StrCat("grain ", grain, ", size ", size));
      const Input input = AwkwardInput(size, size + grain, grain);
      ExpectScans(input);
      ExpectTop(input, {input.num_grains() / 5, input.num_grains()}, 1 + size / 50 / grain);
      for (const WireType wire : {WireType::kInt2, kWires[(size + grain / 2) % 4]}) {
        ExpectStep(input, wire, size < 100 ? 2 : 7);
      }
    }
  }
}

TEST_P(BackendTest, GrainIsChosenByItsNormAndEndsWithItsPiece) {
  Input input = PlainInput({3, 0, 0, 4, 0, 4.5, 0, 0, 6, NAN, NAN, NAN, 1, 1, 1, 1});
  input.grain = 4;
  input.layout = {{.range = {0, 9}}, {.range = {12, 16}}};
  const Found found = Loaded(GetParam(), input).Scan({{0, 4}, 2, 4});
  EXPECT_TRUE(found.scan.finite);
  EXPECT_THAT(found.magnitudes, ElementsAre(5, 4.5, 6, 2));
}

TEST_P(BackendTest, PicksMatchReference) {
  for (uint32_t trial = 0; const uint64_t size : {1U, 17U, 4099U, 20'000U, 100'003U}) {
    for (const uint32_t grain : {1U, 8U}) {
      Input input = AwkwardInput(size, size, grain);
      // Enough candidates, too few, and none.
      for (const float threshold : {1.0F, 1e4F, INFINITY}) {
        ExpectPicks(input, threshold, 1 + input.num_grains() / 20, 1 + trial++ % 7);
      }
      for (uint64_t i = 0; i < size; ++i) {
        if (i % 500 != 0) input.gradient[i] = input.residual[i] = 0;
      }
      ExpectPicks(input, 1e-3F, 1 + input.num_grains() / 10, 3);
    }
  }
}

TEST_P(BackendTest, GatherRefusesASelectionThatDoesNotAscend) {
  const Loaded loaded(GetParam(), PlainInput(Noise(100, 1)));
  Selection selection = Selection::Of(std::vector<uint64_t>{4, 5}, 100);
  std::vector<uint8_t> code(selection.list->bytes().bytes().begin(),
                            selection.list->bytes().bytes().end());
  code[0] |= 2;  // The first becomes 6.
  selection.list = CodedList::FromPeer(selection.list->shape(), Payload(code)).value();
  std::array<float, 2> values{};
  EXPECT_TRUE(FailsWith(
      loaded.backend->Gather(loaded.gradient, selection, WireType::kFloat32, values.data()),
      {"ascend"}));
}

TEST_P(BackendTest, ScanHoldsExactlyItsCapacity) {
  Loaded loaded(GetParam(), PlainInput({1, -2, 0.5, 3}));
  EXPECT_THAT(loaded.Scan({{0, 4}, 1, 3}).indices, ElementsAre(0, 1, 3));
  const Found overflowed = loaded.Scan({{0, 4}, 1, 2});
  EXPECT_EQ(overflowed.scan.count, 3U);
  EXPECT_THAT(overflowed.indices, ElementsAre());
}

TEST_P(BackendTest, AbandonedScanLeavesNoTrace) {
  Loaded loaded(GetParam(), PlainInput({5, NAN}));
  ASSERT_OK(loaded.backend->BeginScan({{0, 2}, 1, 2}));
  ASSERT_OK(loaded.backend->Scan(loaded.gradient));
  EXPECT_TRUE(ScanRange(*loaded.backend, loaded.gradient, {{0, 1}, 1, 2}).value().finite);
  EXPECT_THAT(loaded.backend->TakeCandidates().value().Indices(), ElementsAre(0));
}

TEST_P(BackendTest, ScanFindsInfAndNanAtEveryPosition) {
  constexpr uint64_t kSize = 203;
  for (const DType dtype : kDTypes) {
    for (uint64_t position = 0; position < kSize; ++position) {
      std::vector<float> gradient(kSize, kLargest<float>);
      gradient[position] = std::array{NAN, INFINITY, -INFINITY}[position % 3];
      Loaded loaded(GetParam(), PlainInput(gradient, dtype));
      ASSERT_FALSE(loaded.Find({{70, 140}, 1, kSize}).finite) << position;
    }
  }
}

TEST_P(BackendTest, GatherAndCommitMatchReference) {
  for (const uint64_t size : kSizes) {
    for (const WireType wire : kWires) {
      SCOPED_TRACE(absl::StrCat(NameOf(wire), ", size ", size));
      const uint64_t length = IsNarrow(wire) ? std::min<uint64_t>(size, 30'001) : size;
      const Input input = AwkwardInput(length, size + BlockBytes(wire) / 2);
      ExpectStep(input, wire, size < 100 ? 2 : 7);
      ExpectStep(input, wire, 0);
    }
  }
}

TEST_P(BackendTest, ShareMatchesReference) {
  for (int i = 0; i < 15; ++i) {
    const auto n = static_cast<size_t>(i);
    SCOPED_TRACE(i);
    const uint64_t size = i == 7 ? 400'009 : 4099 + n;
    ASSERT_NO_FATAL_FAILURE(ExpectStep(AwkwardInput(size, n, i % 2 == 0 ? 1 : 4),
                                       kWires[n % kWires.size()], n % 4 * 3, 1 + i % 6));
  }
}

TEST_P(BackendTest, SweepsMatchReference) {
  using enum Sweep;
  for (const int variant : {1, 2, 3, 4, 5}) {
    const Input input = AwkwardInput(variant == 3 ? 400'009 : 9001, static_cast<uint64_t>(variant));
    Loaded expected(Reference(), input);
    Loaded actual(GetParam(), input);
    expected.Replicate(variant);
    actual.Replicate(variant);
    for (const Sweep sweep : {kSurvey, kAbsorb, kAbsorb, kShow, kAbsorb, kAdopt, kRevert}) {
      const Survey found = actual.Run(sweep);
      const Survey wanted = expected.Run(sweep);
      ASSERT_EQ(found.fingerprint, wanted.fingerprint);
      ASSERT_EQ(found.largest_bits, wanted.largest_bits);
      ASSERT_EQ(found.num_steady, wanted.num_steady);
      ASSERT_EQ(found.num_turned, wanted.num_turned);
      ASSERT_EQ(actual.Arrays(), expected.Arrays());
      ASSERT_EQ(actual.GradientBytes(), expected.GradientBytes());
    }
  }
}

TEST_P(BackendTest, ScalesOnlyTheSelectedValuesOfThePiecesGiven) {
  for (const int variant : {1, 2}) {
    const Input input = AwkwardInput(variant == 1 ? 300'007 : 9001, 4);
    Loaded expected(Reference(), input);
    Loaded actual(GetParam(), input);
    const Stripes stripes(input.num_grains(), 2, input.num_grains() / 3, input.grain);
    std::vector<uint64_t> grains;
    for (uint64_t i = 0; i < stripes.ShardSize(1); i += 1 + i % 3) grains.push_back(i);
    const Selection selection = {stripes, 1, CodedList::Of(grains, {0, stripes.ShardSize(1)})};
    for (Loaded* loaded : {&expected, &actual}) {
      loaded->Replicate(variant);
      const std::vector<std::byte> before = loaded->Arrays();
      std::vector<Piece> parts;
      loaded->gradient.ForEachPart(
          loaded->backend->ValuesOf({input.num_grains() / 5, input.num_grains() / 2}),
          [&](const Piece& part) { parts.push_back(part); });
      ASSERT_OK(loaded->backend->Scale({parts, {}}, selection, 0.25F));
      ASSERT_NE(loaded->Arrays(), before);
    }
    ASSERT_EQ(actual.Arrays(), expected.Arrays());
  }
}

TEST_P(BackendTest, AbsorbingPassesOverOnlyTheBlockWhoseChangeExceedsTheLimit) {
  Input input = PlainInput(Noise(3 * kSweepBlock, 1));
  for (float& weight : input.gradient) weight += 1;
  input.gradient[kSweepBlock + 77] += 2;
  Loaded loaded(GetParam(), input);
  loaded.Replicate(1);
  loaded.sharing.limit = 2;
  EXPECT_NEAR(loaded.Run(Sweep::kAbsorb).largest(), 3, 1e-5);
  const std::vector<uint8_t> bytes = loaded.GradientBytes();
  for (uint64_t i = 0; i < input.gradient.size(); ++i) {
    const float shrunk = input.gradient[i] - reinterpret_cast<const float*>(bytes.data())[i];
    ASSERT_NEAR(shrunk, i / kSweepBlock == 1 ? 0 : 1 - loaded.sharing.look_ahead, 1e-5) << i;
  }
}

TEST_P(BackendTest, ReplicaPicksFromItsUnsentChangeWithTheBoosts) {
  Input input = PlainInput(std::vector<float>(6));
  input.residual = {8, -7, 6, 1, -2, 0};
  input.layout = {{.range = {0, 3}}, {.range = {3, 6}}};
  Loaded loaded(GetParam(), input);
  loaded.Replicate(1);
  loaded.pieces[1].boost = 8;
  EXPECT_THAT(loaded.Scan({{0, 6}, 8, 6}).magnitudes, ElementsAre(8, 8, 16));
  EXPECT_THAT(loaded.Largest({0, 6}, 2).indices, ElementsAre(0, 4));
  EXPECT_EQ(loaded.Gather({Stripes(6, 1, 6)}, WireType::kFloat32),
            Encode(input.residual, DType::kFloat32));
  EXPECT_EQ(ResidualNorm(*loaded.backend, loaded.gradient).value(), std::sqrt(154));
}

TEST_P(BackendTest, SweepsMeasureTheDistanceAndFindInfAndNanAtEveryPosition) {
  Loaded loaded(GetParam(), PlainInput(std::vector<float>(5000)));
  loaded.Replicate(1);
  double squares = 0;
  for (const double value : Noise(5000, 1)) squares += value * value;
  const Survey survey = loaded.Run(Sweep::kAbsorb);
  EXPECT_NEAR(survey.gap_squares, squares, 1e-4 * squares);
  EXPECT_NEAR(survey.shared_squares, squares, 1e-4 * squares);
  for (size_t position = 0; position <= 40; ++position) {
    Input input = PlainInput(std::vector<float>(40), kDTypes[position % kDTypes.size()]);
    if (position < 40) input.gradient[position] = position % 2 == 0 ? NAN : -INFINITY;
    Loaded spoilt(GetParam(), input);
    spoilt.Replicate(3);
    const std::vector<std::byte> before = spoilt.Arrays();
    EXPECT_EQ(IsFinite(spoilt.Run(Sweep::kAbsorb).largest()), position == 40);
    EXPECT_EQ(spoilt.Arrays() == before, position < 40);
  }
}

TEST_P(BackendTest, RoundsEveryKindOfMeanToEveryType) {
  // All finite fp16 values, and the ties between them.
  std::vector<float> means;
  for (uint16_t bits = 0; bits < 0x7bff; ++bits) {
    const float value = ToFloat(Float16{bits});
    means.insert(means.end(),
                 {value, -(value + ToFloat(Float16{static_cast<uint16_t>(bits + 1)})) / 2});
  }
  const Selection all = {Stripes(means.size(), 1, means.size())};
  for (const DType dtype : kDTypes) {
    const Loaded loaded(GetParam(), PlainInput(means, dtype));
    const std::vector<uint8_t> sent = loaded.Gather(all, WireType::kFloat32);
    const Update update = {&all, sent.data(), means.data()};
    ASSERT_OK(loaded.backend->Commit(loaded.gradient, {&update, 1}, WireType::kFloat32));
    EXPECT_EQ(loaded.GradientBytes(), Encode(means, dtype));
  }
}

TEST_P(BackendTest, ExcessAndRoundingStayInTheResidual) {
  Input input = PlainInput({60000, 1, 2}, DType::kFloat16);
  input.residual = {60000, 0x1p-9F, 0.5};
  const Loaded loaded(GetParam(), input);
  const Selection selection = Selection::Of(std::vector<uint64_t>{0, 1}, 3);
  const std::vector<uint8_t> sent = loaded.Gather(selection, WireType::kBFloat16);
  EXPECT_EQ(sent, Encode(std::vector<float>{65280, 1}, DType::kBFloat16));
  const Update update = {&selection, sent.data(), sent.data()};
  ASSERT_OK(loaded.backend->Commit(loaded.gradient, {&update, 1}, WireType::kBFloat16));
  EXPECT_THAT(loaded.Residual(), ElementsAre(120000 - 65280, 0x1p-9F, 2.5));
  EXPECT_EQ(loaded.GradientBytes(), Encode(std::vector<float>{65280, 1, 0}, DType::kFloat16));
}

TEST_P(BackendTest, FillWithNanLeavesTheResidual) {
  for (const uint64_t size : kSizes) {
    Input input = AwkwardInput(size, size);
    const Loaded loaded(GetParam(), input);
    ASSERT_OK(loaded.backend->FillWithNan(loaded.gradient));
    std::ranges::fill(input.gradient, NAN);
    EXPECT_EQ(loaded.GradientBytes(), Loaded(Reference(), input).GradientBytes());
    EXPECT_EQ(Bits(loaded.Residual()), Bits(input.residual));
  }
}

TEST_P(BackendTest, TopMatchesReference) {
  for (const uint64_t size : kSizes) {
    const Input input = AwkwardInput(size, size);
    ExpectTop(input, {0, size}, 1 + size / 50);
    for (const uint64_t count : {uint64_t{0}, uint64_t{1}, size}) {
      ExpectTop(input, {size / 2, size - size / 3}, count);
    }
  }
}

TEST_P(BackendTest, TopIsExactWhereASampleMisleads) {
  constexpr uint64_t kSize = 60'000;
  std::vector<float> ramp(kSize);
  std::iota(ramp.begin(), ramp.end(), 0.0F);
  std::vector<float> few(kSize);
  few[kSize - 1] = few[777] = 1;
  std::vector<float> late_plateau(kSize);
  std::fill(late_plateau.begin() + kSize / 2, late_plateau.end(), 2);
  // Large only where the sample looks, so that its threshold is too high.
  std::vector<float> sampled = Noise(kSize, 1);
  for (uint64_t cell = 0; cell < kSize / 16; ++cell) sampled[16 * cell + Mix(cell) % 16] *= 1e6F;
  for (const std::vector<float>& values :
       {std::vector<float>(kSize), ramp, few, late_plateau, sampled}) {
    for (const uint64_t count : {5U, 1000U}) ExpectTop(PlainInput(values), {0, kSize}, count);
  }
}

TEST_P(BackendTest, TopOfEachMatchesReference) {
  for (const uint64_t size : kSizes) {
    Input input = AwkwardInput(size, size + 1);
    std::mt19937_64 random(size);
    std::vector<TopRequest> requests;
    for (uint64_t begin = 0; begin < size; begin = requests.back().range.end + random() % 2) {
      const Range range = Intersect({0, size}, {begin, begin + random() % (2 + size / 8)});
      requests.push_back({range, range.size() / (1 + random() % 200) + random() % 3});
      // A segment of zeros, with a few values among them.
      for (uint64_t i = range.begin; i < range.end && requests.size() % 4 == 0; ++i) {
        if (i % 997 != 0) input.gradient[i] = input.residual[i] = 0;
      }
    }
    Loaded expected(Reference(), input);
    const Loaded actual(GetParam(), input);
    const std::vector<Candidates> tops =
        TopOfEach(*actual.backend, actual.gradient, requests).value();
    for (size_t r = 0; r < requests.size(); ++r) {
      const Found wanted = expected.Largest(requests[r].range, requests[r].count);
      ASSERT_EQ(tops[r].Indices(), wanted.indices) << "size " << size << ", request " << r;
      ASSERT_EQ(tops[r].Magnitudes(), wanted.magnitudes);
    }
  }
}

TEST_P(BackendTest, SumsOfScoresAndMarksMatchReference) {
  for (const uint64_t size : kSizes) {
    const Input input = AwkwardInput(size, size);
    Loaded expected(Reference(), input);
    Loaded actual(GetParam(), input);
    expected.AddWeights(Reference());
    actual.AddWeights(GetParam());
    ASSERT_EQ(actual.SumScores(), expected.SumScores());
    for (const std::optional<uint64_t> key :
         {std::optional<uint64_t>(), std::optional(Mix(size))}) {
      const ScanRule rule = {{size / 9, size}, 1, size, key};
      const Found wanted = expected.Scan(rule);
      const Found found = actual.Scan(rule);
      ASSERT_EQ(found.indices, wanted.indices) << "size " << size;
      ASSERT_EQ(found.magnitudes, wanted.magnitudes);
    }
  }
}

TEST_P(BackendTest, SumsOfScoresAreTheNormsWithoutWeights) {
  Input input = PlainInput({3, -1, 7, 2});
  input.residual = {0, -3, 0, 0};
  input.layout = {{.range = {0, 2}}, {.range = {2, 3}, .idle = true}, {.range = {3, 4}}};
  EXPECT_THAT(Loaded(GetParam(), input).SumScores(), ElementsAre(7, 25, 0, 0, 2, 4));
}

TEST_P(BackendTest, NormsKeepTheGradientAndTheResidualApart) {
  Input input = PlainInput({6, 0, NAN, -8});
  input.residual = {2, -4, 5, 6};
  input.layout = {{.range = {0, 2}}, {.range = {2, 3}, .idle = true}, {.range = {3, 4}}};
  input.scaling = {0.5, 2};
  const Loaded with_nan(GetParam(), input);
  EXPECT_EQ(GradientNorm(*with_nan.backend, with_nan.gradient).value(), 5);
  input.gradient[2] = 7;
  const Loaded finite(GetParam(), input);
  EXPECT_EQ(ResidualNorm(*finite.backend, finite.gradient).value(), 9);
}

TEST_P(BackendTest, NormsOfHugeValuesAreFiniteAndMatchReference) {
  for (const uint64_t size : kSizes) {
    const Input input = AwkwardInput(size, size);
    const Loaded expected(Reference(), input);
    const Loaded actual(GetParam(), input);
    for (const auto norm : {GradientNorm, ResidualNorm}) {
      const double found = norm(*actual.backend, actual.gradient).value();
      EXPECT_TRUE(std::isfinite(found)) << "size " << size;
      EXPECT_EQ(found, norm(*expected.backend, expected.gradient).value()) << "size " << size;
    }
  }
}

TEST_P(BackendTest, MergeMatchesReference) {
  const std::unique_ptr<Backend> backend = GetParam().make(1, 1);
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::array<Pairs, 2> lists;
    for (Pairs& list : lists) {
      const uint64_t longest_gap = 1 + random() % 30;
      uint64_t index = (uint64_t{1} << 32) - 50;
      for (const float value : AwkwardInput(random() % 4 * (random() % 90), random()).gradient) {
        list.Add(index += 1 + random() % longest_gap, value);
      }
    }
    Pairs expected;
    Pairs actual = lists[0];
    ASSERT_OK(reference::MakeBackend(1, 1)->Merge(lists[0], lists[1], expected));
    ASSERT_OK(backend->Merge(lists[0], lists[1], actual));
    ASSERT_EQ(actual.indices, expected.indices);
    ASSERT_EQ(Bits(actual.values), Bits(expected.values));
  }
}

TEST_P(BackendTest, IdlePieceOnlyReceives) {
  Input input = PlainInput({NAN, 9, 1});
  input.residual = {5, 6, 1};
  input.layout = {{.range = {0, 2}, .idle = true}, {.range = {2, 3}}};
  for (const Selection& selection :
       {Selection::Of(std::vector<uint64_t>{0, 1, 2}, 3), Selection{Stripes(3, 1, 3)}}) {
    Loaded loaded(GetParam(), input);
    const Found found = loaded.Scan({{0, 3}, 0, 3});
    EXPECT_TRUE(found.scan.finite);
    EXPECT_THAT(found.indices, ElementsAre(2));
    const std::vector<uint8_t> sent = loaded.Gather(selection, WireType::kFloat32);
    EXPECT_EQ(sent, Encode(std::vector<float>{0, 0, 2}, DType::kFloat32));
    const std::vector<float> means = {0, 7, 8};
    const Update update = {&selection, sent.data(), means.data()};
    ASSERT_OK(loaded.backend->Commit(loaded.gradient, {&update, 1}, WireType::kFloat32));
    EXPECT_THAT(loaded.Residual(), ElementsAre(5, 6, 0));
    EXPECT_EQ(loaded.GradientBytes(), Encode(std::vector<float>{0, 7, 8}, DType::kFloat32));
  }
}

// Only a few pieces of the vector are given, and the rest of the residual is never touched.
TEST_P(BackendTest, ReachesPositionsBeyond32Bits) {
  constexpr uint64_t kSize = (uint64_t{1} << 32) + 100;
  const std::unique_ptr<Backend> backend = GetParam().make(kSize, 1);
  if (backend == nullptr) GTEST_SKIP() << "there is no room for a residual of 16 GiB";
  for (const DType dtype : kDTypes) {
    std::vector<std::unique_ptr<Memory>> memory;
    std::vector<Piece> pieces;
    std::vector<uint64_t> indices;
    for (const int bit : {15, 16, 31, 32}) {
      const uint64_t index = indices.emplace_back(uint64_t{1} << bit);
      memory.push_back(GetParam().upload(Encode(std::vector<float>{0, 100, 0}, dtype)));
      pieces.push_back({{index - 1, index + 2}, memory.back()->data(), dtype});
      ASSERT_OK(backend->WriteResidual(index, std::vector{static_cast<float>(bit)}));
    }
    ASSERT_OK(ScanRange(*backend, {pieces, {}}, {{0, kSize}, 1, 9}));
    const Selection selection = {Stripes(kSize, 1, 4), 0,
                                 backend->Deal({Stripes(kSize, 1, 4), {0, kSize}}).value()[0]};
    EXPECT_EQ(selection.list->Indices().value(), indices);
    std::vector<float> values(4);
    ASSERT_OK(backend->Gather({pieces, {}}, selection, WireType::kFloat32, values.data()));
    EXPECT_THAT(values, ElementsAre(115, 116, 131, 132));
    const Update update = {&selection, values.data(), values.data()};
    ASSERT_OK(backend->Commit({pieces, {}}, {&update, 1}, WireType::kFloat32));
    EXPECT_EQ(memory[3]->Read(), Encode(std::vector<float>{0, 132, 0}, dtype));
  }
}

INSTANTIATE_TEST_SUITE_P(All, BackendTest, testing::ValuesIn(Subjects()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace thresher::test
