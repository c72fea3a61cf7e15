#include "hub/keeper/journal.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "tests/support/data.h"

namespace thresher {
namespace {

// The sample of version 1, with two more states after it.
class JournalTest : public testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::copy_file(test::DataPath("hub_v1/test-f79a66e349617f95.job"), path_);
    Journal journal(path_, {});
    const std::unique_ptr<KeptState> state = journal.Read().value();
    for (uint64_t step = 1; step <= 3; ++step) {
      state->header.set_step(step);
      state->program = state->bulk = Payload(std::vector<uint8_t>(40, static_cast<uint8_t>(step)));
      const absl::Status status = step == 1 ? journal.Replace(*state)
                                            : journal.Append(*state, {.all = false, .bulk = true});
      ASSERT_EQ(status, absl::OkStatus());
      ends_.push_back(std::filesystem::file_size(path_));
    }
  }

  // 0 if the file is refused.
  uint64_t ReadStep() const {
    const absl::StatusOr<std::unique_ptr<KeptState>> state = Journal(path_, {}).Read();
    if (!state.ok()) return 0;
    const uint64_t step = (*state)->header.step();
    EXPECT_THAT((*state)->program.bytes(), testing::ElementsAreArray(std::vector(40, step)));
    EXPECT_THAT((*state)->bulk.bytes(), testing::ElementsAreArray(std::vector(40, step)));
    return step;
  }
  uint64_t NumStatesBefore(uint64_t offset) const {
    return static_cast<uint64_t>(std::ranges::upper_bound(ends_, offset) - ends_.begin());
  }
  void Flip(uint64_t offset) const {
    std::fstream file(path_, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(static_cast<int64_t>(offset)).get();
    file.seekp(static_cast<int64_t>(offset)).put(static_cast<char>(byte ^ 0x10));
  }

  const test::TemporaryDirectory directory_;
  const std::string path_ = directory_.path() / "test.job";
  std::vector<uint64_t> ends_;  // Of each state.
};

TEST_F(JournalTest, AWriteThatIsCutAtAnyByteLeavesTheStateBefore) {
  for (uint64_t size = ends_.back(); size + 8 > ends_[0]; --size) {
    std::filesystem::resize_file(path_, size);
    ASSERT_EQ(ReadStep(), NumStatesBefore(size)) << size << " bytes";
  }
}

TEST_F(JournalTest, AFlippedBitNeverGivesAWrongState) {
  // The first 16 bytes have the version, and 4 that are not used.
  for (uint64_t offset = 16; offset < ends_.back(); offset += offset < ends_[0] - 50 ? 37U : 1U) {
    Flip(offset);
    ASSERT_EQ(ReadStep(), NumStatesBefore(offset)) << "at byte " << offset;
    Flip(offset);
  }
}

TEST_F(JournalTest, TheNextWriteReplacesOneThatWasCut) {
  std::filesystem::resize_file(path_, ends_[2] - 5);
  Journal journal(path_, {});
  const std::unique_ptr<KeptState> state = journal.Read().value();
  state->header.set_step(7);
  state->program = state->bulk = Payload(std::vector<uint8_t>(40, 7));
  ASSERT_EQ(journal.Append(*state, {.all = false, .bulk = true}), absl::OkStatus());
  EXPECT_EQ(ReadStep(), 7);
  EXPECT_EQ(Journal::Summarise(path_).value().last.step(), 7);
}

}  // namespace
}  // namespace thresher
