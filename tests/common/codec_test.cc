// Elias-Fano, the payloads built on it, and framing.
#include <random>
#include <set>

#include "common/job/limits.h"
#include "common/net/framing.h"
#include "common/values.h"
#include "common/wire/bit_packing.h"
#include "common/wire/elias_fano.h"
#include "common/wire/index_messages.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

using testing::ElementsAre;

std::vector<uint64_t> RandomIndices(Range range, uint64_t draws, std::mt19937_64& random) {
  std::set<uint64_t> indices;
  for (; draws > 0; --draws) indices.insert(range.begin + random() % range.size());
  return {indices.begin(), indices.end()};
}

TEST(PackBits, StartsAtTheLowestBitAndStopsAtTheLastThatIsSet) {
  std::vector<bool> bits(100);
  EXPECT_EQ(PackBits(bits), "");
  bits[0] = bits[9] = true;
  EXPECT_EQ(PackBits(bits), "\x01\x02");
  for (const size_t place : {55U, 56U, 63U, 64U, 99U}) {
    bits[place] = true;
    std::vector<bool> read(bits.size(), true);
    UnpackBits(PackBits(bits), read);
    EXPECT_EQ(read, bits) << place;
  }
}

TEST(EliasFano, RoundTripsAtEveryScale) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const uint64_t begin = random() % 1000;
    const Range range = {begin, begin + 1 + random() % (uint64_t{1} << (trial % 40))};
    const std::vector<uint64_t> indices = RandomIndices(range, random() % 300, random);
    std::vector<uint8_t> code;
    EliasFanoEncode(indices, range, code);
    std::vector<uint64_t> decoded;
    ASSERT_OK(EliasFanoDecode(code, indices.size(), range, decoded));
    ASSERT_EQ(decoded, indices) << "trial " << trial;
  }
}

TEST(EliasFano, HasTheDocumentedBytes) {
  std::vector<uint8_t> code;
  EliasFanoEncode(std::vector<uint64_t>{12, 13, 21, 25}, {10, 26}, code);
  EXPECT_THAT(code, ElementsAre(0b11'11'11'10, 0b0101'0011));
}

TEST(EliasFano, TakesUnderNineBitsAtOnePercent) {
  std::mt19937_64 random(2);
  const std::vector<uint64_t> indices = RandomIndices({0, 1'000'000}, 10'000, random);
  std::vector<uint8_t> code;
  EliasFanoEncode(indices, {0, 1'000'000}, code);
  EXPECT_LT(8.0 * static_cast<double>(code.size()) / static_cast<double>(indices.size()), 8.6);
}

TEST(EliasFano, DamagedCodeIsRefusedOrStillValid) {
  std::mt19937_64 random(3);
  const Range range = {5, 900};
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const std::vector<uint64_t> indices = RandomIndices(range, 1 + random() % 200, random);
    std::vector<uint8_t> code;
    EliasFanoEncode(indices, range, code);
    code[random() % code.size()] = static_cast<uint8_t>(random());
    std::vector<uint64_t> decoded;
    if (!EliasFanoDecode(code, indices.size(), range, decoded).ok()) {
      ++refused;
      ASSERT_TRUE(decoded.empty());
      continue;
    }
    ASSERT_EQ(decoded.size(), indices.size());
    ASSERT_EQ(std::ranges::adjacent_find(decoded, std::greater_equal()), decoded.end());
    ASSERT_LT(decoded.back(), range.end);
  }
  EXPECT_GT(refused, 500);
}

TEST(EliasFano, ChecksTheCountBeforeAllocating) {
  std::vector<uint64_t> decoded;
  EXPECT_TRUE(FailsWith(EliasFanoDecode({}, kMaxVectorSize, {0, kMaxVectorSize}, decoded),
                        {"there are 0"}));
  EXPECT_TRUE(FailsWith(EliasFanoDecode({}, 5, {0, 4}, decoded), {"cannot lie in [0, 4)"}));
  EXPECT_TRUE(FailsWith(EliasFanoDecode({}, 0, {4, 0}, decoded), {"cannot lie"}));
}

TEST(Picks, RoundTripWithKeysOfEveryWidth) {
  std::mt19937_64 random(4);
  for (uint32_t bits = 0; bits <= 16; ++bits) {
    const std::vector<uint64_t> indices = RandomIndices({100, 5000}, 1 + random() % 400, random);
    std::vector<uint16_t> keys(indices.size());
    for (uint16_t& key : keys) {
      key = static_cast<uint16_t>(kLargestKey - random() % (1U << bits) % kLargestKey);
    }
    Message message;
    WritePicks(CodedList::Of(indices, {100, 5000}, keys), message);
    const CodedList read = ReadPicks(message, 5000).value();
    EXPECT_EQ(read.Indices().value(), indices);
    std::vector<uint16_t> read_keys(keys.size());
    read.ForEachKey(0, keys.size(),
                    [&](size_t i, uint32_t key) { read_keys[i] = static_cast<uint16_t>(key); });
    EXPECT_EQ(read_keys, keys);
    EXPECT_TRUE(FailsWith(ReadPicks(message, 4999), {"4999"}));
  }
}

TEST(EliasFano, ReaderSkipsToAnyPositionAndCountsFromBelow) {
  std::mt19937_64 random(5);
  for (int trial = 0; trial < 500; ++trial) {
    const Range range = {7, 8 + random() % (uint64_t{2} << (trial % 20))};
    const std::vector<uint64_t> indices = RandomIndices(range, 1 + random() % 900, random);
    const CodedList list = CodedList::Of(indices, range);
    const uint64_t position = random() % indices.size();
    EliasFanoReader reader = list.Reader();
    EXPECT_THAT(position - reader.CountWellBelow(indices[position]), testing::Le(128U));
    std::vector<uint64_t> rest(indices.size() - position);
    ASSERT_TRUE(reader.SkipTo(position) && reader.Read(rest));
    ASSERT_TRUE(std::ranges::equal(rest, std::span(indices).subspan(position))) << trial;
  }
}

TEST(Framing, CutsLargePayloadsAndRoundTrips) {
  for (const size_t size : {size_t{0}, size_t{1}, kMaxFrameBytes, 2 * kMaxFrameBytes + 3}) {
    std::vector<uint8_t> bytes(size);
    std::ranges::generate(bytes, std::independent_bits_engine<std::mt19937, 8, uint8_t>());
    Message message;
    message.header.set_job("job");
    message.SetPayload(Payload(bytes));
    std::vector<zmq::message_t> frames = ToFrames(message);
    EXPECT_EQ(frames.size(), 1 + (size + kMaxFrameBytes - 1) / kMaxFrameBytes);
    const Message read = FromFrames(frames).value();
    EXPECT_EQ(read.header.job(), "job");
    EXPECT_TRUE(std::ranges::equal(read.payload.bytes(), bytes));
  }
}

TEST(Framing, RefusesWhatIsNotAWholeMessage) {
  Message message;
  message.SetPayload(Payload(std::vector<uint8_t>(10)));
  std::vector<zmq::message_t> frames = ToFrames(message);
  frames.pop_back();
  EXPECT_TRUE(FailsWith(FromFrames(frames), {"announces 10 bytes, but 0 follow"}));
  frames[0] = zmq::message_t(std::string("GET / HTTP/1.1"));
  EXPECT_TRUE(FailsWith(FromFrames(frames), {"not a thresher header"}));
}

}  // namespace
}  // namespace thresher::test
