// The cases in tests/data: `controller` ones through the controllers, `rounds` ones through real
// clients and shards.
#include <nlohmann/json.hpp>

#include "server/controllers/controller.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"
#include "worker/config.h"

namespace thresher::test {
namespace {

using nlohmann::json;

struct Case {
  std::string method;
  json data;
};

void PrintTo(const Case& golden, std::ostream* out) {
  *out << golden.method << "_" << golden.data["name"].get<std::string>();
}

std::vector<Case> Cases(const std::string& kind) {
  std::vector<Case> cases;
  for (const std::string method : {"micro", "exdyna"}) {
    const json file = json::parse(ReadAll(DataPath(method + ".json")));
    for (const json& data : file["cases"]) {
      if (data["kind"] == kind) cases.push_back({method, data});
    }
  }
  return cases;
}

void Configure(const Case& golden, ClientOptions& options) {
  options.method = golden.method;
  options.world_size = golden.data["n"];
  options.density = golden.data["density"];
  options.wire = WireType::kFloat32;
  if (golden.data.contains("balance")) options.method_options["balance"] = golden.data["balance"];
}

void ExpectPlan(const Plan& plan, const json& expected) {
  EXPECT_NEAR(plan.threshold / expected["threshold"].get<double>(), 1, 1e-12);
  EXPECT_EQ(plan.bounds, expected["bounds"].get<std::vector<uint64_t>>());
  if (!expected.contains("blocks")) return;
  const Blocks blocks(plan.bounds.back());
  uint64_t before = 0;
  for (uint32_t p = 0; p < plan.num_partitions(); ++p) {
    EXPECT_EQ(plan.bounds[p], before * blocks.size);
    before += expected["blocks"][p].get<uint64_t>();
  }
  EXPECT_EQ(before, blocks.count);
}

TEST(Golden, EveryCaseIsRun) {
  EXPECT_EQ(Cases("controller").size() + Cases("rounds").size(), 25U);
}

using GoldenController = testing::TestWithParam<Case>;

TEST_P(GoldenController, Passes) {
  const json& data = GetParam().data;
  ClientOptions options;
  options.servers = {"shard:7470"};
  Configure(GetParam(), options);
  const Config config = Config::Create(options, {{"vector", data["N"]}}).value();
  if (data.contains("block_size")) {
    EXPECT_EQ(Blocks(data["N"]).size, data["block_size"]);
  }
  const std::unique_ptr<Controller> controller = MakeController(config.spec).value();
  const uint64_t k = config.shape.TargetCount(0);
  Loads loads = {config.method->FirstPlan(config.shape), {}, k, k};
  ExpectPlan(loads.plan, data["start"]);
  for (const json& step : data["steps"]) {
    loads.reports.clear();
    for (const uint64_t load : step["loads"]) loads.reports.emplace_back().set_load(load);
    loads.plan = controller->NextPlan(loads);
    ExpectPlan(loads.plan, step);
  }
}

INSTANTIATE_TEST_SUITE_P(All, GoldenController, testing::ValuesIn(Cases("controller")),
                         testing::PrintToStringParamName());

void ExpectRank(Client& client, const std::vector<float>& result, const json& step) {
  std::vector<float> update(result.size());
  for (size_t i = 0; i < step["indices"].size(); ++i)
    update[step["indices"][i]] = step["update"][i];
  EXPECT_EQ(result, update);
  const ClientState state = client.SaveState().value();
  const auto rank = static_cast<uint32_t>(state.rank);
  EXPECT_EQ(state.residuals[0].values, step["residuals"][rank].get<std::vector<float>>());
  const size_t p = (rank + state.step) % static_cast<size_t>(state.world_size);
  EXPECT_NEAR(state.threshold / step["threshold"].get<double>(), 1, 1e-12);
  EXPECT_EQ(state.partition_begin, step["bounds"][p]);
  EXPECT_EQ(state.partition_end, step["bounds"][p + 1]);
}

using GoldenRounds = testing::TestWithParam<Case>;

TEST_P(GoldenRounds, Pass) {
  const json& data = GetParam().data;
  for (const int shards : {1, 3}) {
    Cluster cluster(shards, data["n"]);
    Configure(GetParam(), cluster.options);
    std::vector<Client> clients = cluster.ConnectAll({{"vector", data["N"]}});
    for (const json& step : data["steps"]) {
      auto gradients = step["gradients"].get<Vectors>();
      const Outcomes outcomes = StepAll(clients, gradients);
      for (size_t rank = 0; rank < clients.size(); ++rank) {
        EXPECT_EQ(outcomes[rank].value().selected, step["indices"].size());
        ExpectRank(clients[rank], gradients[rank], step);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, GoldenRounds, testing::ValuesIn(Cases("rounds")),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace thresher::test
