#include "common/address.h"

#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

TEST(Address, ParsesWhatPeopleWrite) {
  EXPECT_EQ(Address::Parse(" TCP://Shard-0.Example:7470\r\n").value().ToString(),
            "shard-0.example:7470");
  EXPECT_EQ(Address::Parse("[::1]:0").value().host, "::1");
  EXPECT_EQ(Address::Parse("[::1]:80").value().ToString(), "[::1]:80");
}

TEST(Address, NamesWhatIsWrong) {
  for (const char* text : {"", "host", "[::1]"}) {
    EXPECT_TRUE(FailsWith(Address::Parse(text), {"no port"})) << text;
  }
  for (const char* text : {"host:", "host:65536", "host:-1", "host:+1", "host:http"}) {
    EXPECT_TRUE(FailsWith(Address::Parse(text), {"the port of", text}));
  }
  for (const char* text : {":1", "a b:1", "::1:80", "http://host:1", "a:1,b:2"}) {
    EXPECT_TRUE(FailsWith(Address::Parse(text), {"the host of", text}));
  }
}

TEST(Address, ResolvesLocalhost) {
  EXPECT_TRUE(Address::Parse("localhost:1").value().Resolve().value().IsLoopback());
  EXPECT_FALSE(Address::Parse("0.0.0.0:1").value().Resolve().value().IsLoopback());
}

}  // namespace
}  // namespace thresher::test
