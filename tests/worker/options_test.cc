#include <cmath>
#include <cstdlib>
#include <functional>

#include "tests/support/cluster.h"
#include "tests/support/matchers.h"
#include "thresher/recipe.h"
#include "worker/config.h"

namespace thresher::test {
namespace {

using Tensors = std::vector<Tensor>;

auto Method(const std::string& name, const std::map<std::string, std::string>& own,
            Topology topology = Topology::kServers) {
  return [=](ClientOptions& options, Tensors&) {
    options.world_size = 6;
    options.method = name;
    options.method_options = own;
    options.topology = topology;
  };
}

TEST(Options, BadOnesAreNamedWithTheirValue) {
  const ReservedPort port;
  const std::vector<std::pair<std::function<void(ClientOptions&, Tensors&)>, std::string>> cases = {
      {[](auto& o, auto&) { o.servers = {}; }, "servers lists 0 shards"},
      {[](auto& o, auto&) { o.servers = {"localhost"}; }, "servers: 'localhost' has no port"},
      {[](auto& o, auto&) { o.servers = {"localhost:0"}; }, "has port 0"},
      {[](auto& o, auto&) { o.servers.push_back("tcp://" + o.servers[0]); }, "twice"},
      {[](auto& o, auto&) { o.job = ""; }, "job is empty"},
      {[](auto& o, auto&) { o.job = "a\nb"; }, "job is 'a\\nb'"},
      {[](auto& o, auto&) { o.run = std::string(129, 'x'); }, "run has 129 bytes"},
      {[](auto& o, auto&) { o.world_size = 0; }, "world_size is 0"},
      {[](auto& o, auto&) { o.world_size = 1 << 20; }, "world_size is 1048576"},
      {[](auto& o, auto&) { o.rank = 1; }, "rank is 1; expected 0 to 0"},
      {[](auto& o, auto&) { o.rank = -1; }, "rank is -1"},
      {[](auto& o, auto&) { o.density = 0; }, "density is 0;"},
      {[](auto& o, auto&) { o.density = 1.5; }, "density is 1.5;"},
      {[](auto& o, auto&) { o.density = NAN; }, "density is nan"},
      {[](auto& o, auto&) { o.warmup_density = -1; }, "warmup_density is -1"},
      {[](auto& o, auto&) { o.timeout = absl::InfiniteDuration(); }, "timeout is inf"},
      {[](auto& o, auto&) { o.timeout = {}; }, "timeout is 0"},
      {[](auto& o, auto&) { o.heartbeat_timeout = *o.heartbeat_timeout / 100; },
       "heartbeat_timeout is 300ms"},
      {[](auto& o, auto&) { o.heartbeat_timeout = absl::InfiniteDuration(); },
       "heartbeat_timeout is inf;"},
      {[](auto& o, auto&) { o.heartbeat_timeout = absl::Hours(2000); },
       "heartbeat_timeout is 2000h;"},
      {[](auto& o, auto&) { o.heartbeat_timeout = absl::Seconds(-1); },
       "heartbeat_timeout is -1s;"},
      {[](auto& o, auto&) { o.key = "a.key"; }, "needs both key and server_keys"},
      {[](auto& o, auto&) {
         o.server_ranks = {0, 1};
       },
       "server_ranks lists 2 ranks"},
      {[](auto& o, auto&) { o.slice = 1; }, "slice is 1 and num_slices is 1"},
      {[](auto& o, auto&) { o.slice = -1; }, "slice is -1"},
      {[](auto& o, auto&) { o.num_slices = 0; }, "num_slices is 0"},
      {[](auto& o, auto&) { o.num_slices = 257; }, "num_slices is 257; expected 1 to 256"},
      {[](auto& o, auto&) { o.max_grad_norm = -1; }, "max_grad_norm is -1"},
      {[](auto& o, auto&) { o.max_grad_norm = NAN; }, "max_grad_norm is nan"},
      {[](auto& o, auto&) { o.threads = 0; }, "threads is 0"},
      {[](auto& o, auto&) { o.method = "top"; }, "'top'; expected one of deft, dense, exdyna"},
      {Method("spardl", {{"variant", "bsag"}}), "use topology=mesh with variant bsag or rsag, or"},
      {Method("spardl", {{"teams", "2"}}), "topology=servers, variant=server and teams=2; use"},
      {Method("spardl", {{"variant", "server"}}, Topology::kMesh), "cannot run with topology=mesh"},
      {Method("spardl", {{"teams", "4"}}, Topology::kMesh), "teams is 4; expected a divisor"},
      {Method("spardl", {{"teams", "3"}, {"variant", "rsag"}}, Topology::kMesh), "a power of two"},
      {Method("spardl", {{"teams", "1.5"}}), "teams is '1.5'; expected a whole number from 1 to 6"},
      {Method("spardl", {{"team", "2"}}), "the options of spardl are: variant, teams"},
      {Method("importance", {{"tau0", "nan"}}), "tau0 is 'nan'; expected a number from"},
      {[](auto& o, auto&) { o.method_options["balance"] = "prefix"; }, "options of trim are: none"},
      {[](auto& o, auto&) {
         o.method = "exdyna";
         o.method_options["balance"] = "even";
       },
       "balance is 'even'; expected neighbour or prefix"},
      {[](auto&, auto& t) { t.clear(); }, "tensors hold no values"},
      {[](auto&, auto& t) { t.push_back(t[0]); }, "two tensors are named 'w'"},
      {[](auto&, auto& t) { t[0].name = ""; }, "name of tensor 0 has 0 bytes"},
      {[](auto&, auto& t) { t[0].size = UINT64_MAX; }, "past the limit"},
  };
  for (const auto& [spoil, message] : cases) {
    ClientOptions options;
    options.servers = {port.address()};
    Tensors tensors = {{"w", 10}};
    spoil(options, tensors);
    const absl::StatusOr<Client> client = Client::Create(options, tensors);
    EXPECT_TRUE(FailsWith(client, {message}));
    EXPECT_TRUE(absl::IsInvalidArgument(client.status())) << message;
  }
}

TEST(Options, ServerListsWorkAsPeopleTypeThem) {
  for (const char* list :
       {"a:1,b:2", " a:1 , b:2, ", "tcp://A:1,TCP://b:2/", "a:1\r\nb:2\r\n", "\ufeffa:1 b:2"}) {
    ClientOptions options;
    options.servers = SplitServers(list);
    EXPECT_THAT(Config::Create(options, {{"w", 1}}).value().spec.servers(),
                testing::ElementsAre("a:1", "b:2"))
        << list;
  }
}

TEST(Options, EntriesOfAListAreReadAsOneStringIs) {
  for (const std::vector<std::string>& list : std::vector<std::vector<std::string>>{
           {"a:1\n", "\n", "b:2\r\n", ""}, {"\ufeffa:1", "  ", "b:2,"}, {"a:1, b:2"}}) {
    ClientOptions options;
    options.servers = list;
    EXPECT_THAT(Config::Create(options, {{"w", 1}}).value().spec.servers(),
                testing::ElementsAre("a:1", "b:2"));
  }
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs.
TEST(Options, ComeFromTheEnvironmentOnRequest) {
  for (const char* name :
       {"THRESHER_SERVERS", "THRESHER_RANK", "THRESHER_WORLD_SIZE", "RANK", "WORLD_SIZE"}) {
    unsetenv(name);
  }
  EXPECT_TRUE(FailsWith(ClientOptions::FromEnv(), {"THRESHER_SERVERS is not set"}));
  setenv("THRESHER_SERVERS", " a:1 , b:2,", 1);
  setenv("RANK", "2", 1);
  EXPECT_TRUE(FailsWith(ClientOptions::FromEnv(), {"nor WORLD_SIZE"}));
  setenv("WORLD_SIZE", "four", 1);
  EXPECT_TRUE(FailsWith(ClientOptions::FromEnv(), {"WORLD_SIZE is 'four'"}));
  setenv("THRESHER_WORLD_SIZE", "4", 1);
  const ClientOptions options = ClientOptions::FromEnv().value();
  EXPECT_THAT(options.servers, testing::ElementsAre("a:1", "b:2"));
  EXPECT_EQ(options.rank, 2);
  EXPECT_EQ(options.world_size, 4);
}
// NOLINTEND(concurrency-mt-unsafe)

auto SettingsAre(double learning_rate, double momentum, bool nesterov = false) {
  return testing::FieldsAre(testing::DoubleNear(learning_rate, 1e-12), momentum, nesterov);
}

TEST(Recipe, CutsMomentumAndRaisesTheRate) {
  ClientOptions sparse;
  sparse.density = 0.01;
  EXPECT_THAT(AdaptSgd({0.1, 0.9}, sparse), SettingsAre(0.2, 0.7, true));
  EXPECT_THAT(AdaptSgd({0.01, 0.99}, sparse), SettingsAre(0.2, 0.7, true));
  EXPECT_THAT(AdaptSgd({0.1, 0.75}, sparse), SettingsAre(0.1, 0.7, true));
  EXPECT_THAT(AdaptSgd({0.1, 0.6}, sparse), SettingsAre(0.1, 0.6, true));
  EXPECT_THAT(AdaptAdam({0.001, 0.9}, sparse), SettingsAre(0.002, 0));
}

TEST(Recipe, AboveOnePercentSgdOnlyLooksAhead) {
  ClientOptions sparse;
  sparse.density = 0.011;
  EXPECT_THAT(AdaptSgd({0.1, 0.9}, sparse), SettingsAre(0.1, 0.9, true));
  EXPECT_THAT(AdaptAdam({0.001, 0.9}, sparse), SettingsAre(0.002, 0));
}

TEST(Recipe, LeavesDenseTrainingAndMildMomentumAlone) {
  ClientOptions whole;
  whole.density = 1;
  ClientOptions dense;
  dense.method = "dense";
  for (const auto adapt : {AdaptSgd, AdaptAdam}) {
    EXPECT_THAT(adapt({0.1, 0.9}, whole), SettingsAre(0.1, 0.9));
    EXPECT_THAT(adapt({0.1, 0.9}, dense), SettingsAre(0.1, 0.9));
    EXPECT_THAT(adapt({0.1, 0.3}, {}), SettingsAre(0.1, 0.3));
    EXPECT_THAT(adapt({0.1, 0}, {}), SettingsAre(0.1, 0));
  }
}

}  // namespace
}  // namespace thresher::test
