// The causes of errors, and the text in their messages.
#include "common/faults.h"

#include "common/job/limits.h"
#include "common/status.h"
#include "common/wire/message.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

TEST(Faults, SurviveContextAndTheWire) {
  for (const Fault& fault : {Fault{Cause::kRankLost, 0}, Fault{Cause::kLimit, std::nullopt, 0},
                             Fault{Cause::kShardSlow, 3, 2}, Fault{Cause::kMismatch}}) {
    const absl::Status error = WithContext(Blame(absl::AbortedError("why"), fault), "where");
    wire::Header header;
    ASSERT_TRUE(Parse(Serialise(MakeRefusal(error).header), header));
    const absl::Status received = RefusalError(header.refusal());
    EXPECT_EQ(CauseOf(received), fault);
    EXPECT_EQ(received.message(), "where: why");
    EXPECT_TRUE(absl::IsAborted(received));
  }
}

TEST(Faults, WithAnUnknownCauseKeepTheirRank) {
  for (const uint32_t number : {200U, 256U + static_cast<uint32_t>(Cause::kLimit)}) {
    wire::Fault fault;
    fault.set_cause(number);
    fault.set_rank(4);
    EXPECT_EQ(FromWire(fault), (Fault{Cause::kUnknown, 4}));
  }
}

TEST(Faults, OfARankThatLeavesAreItsOwnUnlessItNamesAnother) {
  wire::Bye bye;
  EXPECT_EQ(CauseOf(DepartureError(1, bye)), (Fault{Cause::kRankClosed, 1}));
  bye.set_error("why");
  EXPECT_EQ(CauseOf(DepartureError(1, bye)), (Fault{Cause::kRankFailed, 1}));
  *bye.mutable_fault() = ToWire(Fault{Cause::kInterrupted});
  EXPECT_EQ(CauseOf(DepartureError(1, bye)), (Fault{Cause::kRankFailed, 1}));
  *bye.mutable_fault() = ToWire(Fault{Cause::kRankLate, 2});
  EXPECT_EQ(CauseOf(DepartureError(1, bye)), (Fault{Cause::kRankLate, 2}));
}

TEST(Text, KeepsLettersAndEscapesWhatCannotBeSeen) {
  EXPECT_EQ(Quote("größe 上海"), "'größe 上海'");
  EXPECT_EQ(Quote("a'b\\c\n\x1b"), R"('a\'b\\c\n\x1b')");
  EXPECT_EQ(Quote("gr\xf6\xdf"), R"('gr\xf6\xdf')");
  EXPECT_EQ(Quote("\u009b\u200b"), R"('\xc2\x9b\xe2\x80\x8b')");
}

TEST(Text, OfAPeerStaysUtf8WhenItIsCut) {
  EXPECT_EQ(CleanReason("größe\n\xff"), "größe??");
  const std::string filler(kMaxReasonBytes - 1, 'x');
  EXPECT_EQ(CleanReason(filler + "ö"), filler + "?");
}

}  // namespace
}  // namespace thresher::test
