// The cases in tests/data: `controller` and `plan` ones through those rules alone, and `rounds`
// ones through real clients and shards.
#include <nlohmann/json.hpp>

#include "server/controllers/controller.h"
#include "tests/support/cluster.h"
#include "tests/support/matchers.h"
#include "worker/config.h"
#include "worker/methods/deft_plan.h"
#include "worker/methods/method.h"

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
  for (const std::string method : {"micro", "exdyna", "deft", "spardl"}) {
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
  options.density = golden.data["density"].get<double>();
  options.wire = WireType::kFloat32;
  for (const char* option : {"balance", "variant"}) {
    if (golden.data.contains(option)) options.method_options[option] = golden.data[option];
  }
  if (golden.data.contains("teams")) options.method_options["teams"] = golden.data["teams"].dump();
}

std::vector<Tensor> TensorsOf(const json& data) {
  std::vector<Tensor> tensors;
  for (const uint64_t size : data.value("tensors", json::array({data["N"]}))) {
    tensors.push_back({std::to_string(tensors.size()), size});
  }
  return tensors;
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
  EXPECT_EQ(Cases("controller").size() + Cases("plan").size() + Cases("rounds").size(), 54U);
}

using GoldenController = testing::TestWithParam<Case>;

TEST_P(GoldenController, Passes) {
  const json& data = GetParam().data;
  ClientOptions options;
  options.servers = {"shard:7470"};
  Configure(GetParam(), options);
  Config config = Config::Create(options, {{"vector", data["N"]}}).value();
  if (data.contains("block_size")) {
    EXPECT_EQ(Blocks(data["N"]).size, data["block_size"]);
  }
  const std::unique_ptr<Controller> controller = MakeController(config.spec).value();
  const uint64_t k = config.shape.TargetCount(0);
  Loads loads = {MakeMethod(config.spec).value()->FirstPlan(config.shape), {}, k, k};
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

using GoldenPlan = testing::TestWithParam<Case>;

TEST_P(GoldenPlan, Passes) {
  const json& data = GetParam().data;
  const uint32_t n = data["n"];
  const std::vector<Range> segments = deft::Segments(Layout(TensorsOf(data)), n);
  std::vector<uint64_t> sizes(segments.size());
  std::ranges::transform(segments, sizes.begin(), &Range::size);
  ASSERT_EQ(json(sizes), data["segments"]);
  const auto k = static_cast<uint64_t>(data["density"].get<double>() * data["N"].get<double>());
  for (size_t t = 0; const json& step : data["steps"]) {
    std::vector<std::vector<uint64_t>> quotas;
    for (const auto& norms : step["norms"].get<Vectors>()) {
      quotas.push_back(deft::Quotas(segments, norms, k));
    }
    EXPECT_EQ(json(quotas), step["quotas"]);
    const deft::Packing packing = deft::Pack(segments, quotas[t % n], n);
    EXPECT_EQ(json(packing.bins), step["bins"]);
    EXPECT_EQ(json(packing.common), step["common"]);
    uint64_t selected = 0;
    for (const size_t j : packing.common) selected += sizes[j];
    for (size_t rank = 0; rank < n; ++rank) {
      for (const size_t j : packing.bins[(t + rank) % n]) selected += quotas[rank][j];
    }
    EXPECT_EQ(selected, step["selected"]);
    ++t;
  }
}

INSTANTIATE_TEST_SUITE_P(All, GoldenPlan, testing::ValuesIn(Cases("plan")),
                         testing::PrintToStringParamName());

void ExpectRank(Client& client, const std::vector<float>& result, const json& step) {
  std::vector<float> update(result.size());
  for (size_t i = 0; i < step["indices"].size(); ++i)
    update[step["indices"][i]] = step["update"][i];
  EXPECT_EQ(result, update);
  const ClientState state = client.SaveState().value();
  const auto rank = static_cast<uint32_t>(state.rank);
  std::vector<float> residual;
  for (const auto& part : state.residuals) std::ranges::copy(part.values, back_inserter(residual));
  EXPECT_EQ(residual, step["residuals"][rank].get<std::vector<float>>());
  if (step.contains("h")) {
    EXPECT_EQ(state.method_state.at(0), step["h"][rank % step["h"].size()]);
  }
  if (!step.contains("bounds")) return;
  const size_t p = (rank + state.step) % static_cast<size_t>(state.world_size);
  EXPECT_NEAR(state.threshold / step["threshold"].get<double>(), 1, 1e-12);
  EXPECT_EQ(state.partition_begin, step["bounds"][p]);
  EXPECT_EQ(state.partition_end, step["bounds"][p + 1]);
}

void ExpectRounds(const Case& golden, int shards, Topology topology) {
  Cluster cluster(shards, golden.data["n"]);
  Configure(golden, cluster.options);
  cluster.options.topology = topology;
  std::vector<Client> clients = cluster.ConnectAll(TensorsOf(golden.data));
  for (const json& step : golden.data["steps"]) {
    auto gradients = step["gradients"].get<Vectors>();
    const Outcomes outcomes = StepAll(clients, gradients);
    for (size_t rank = 0; rank < clients.size(); ++rank) {
      EXPECT_EQ(outcomes[rank].value().selected, step["indices"].size());
      ExpectRank(clients[rank], gradients[rank], step);
    }
  }
}

using GoldenRounds = testing::TestWithParam<Case>;

TEST_P(GoldenRounds, Pass) {
  const json& data = GetParam().data;
  if (data.contains("shards")) return ExpectRounds(GetParam(), data["shards"], Topology::kServers);
  for (const int shards : {1, 3}) {
    ExpectRounds(GetParam(), shards, Topology::kMesh);
    if (!data.contains("teams")) ExpectRounds(GetParam(), shards, Topology::kServers);
  }
}

INSTANTIATE_TEST_SUITE_P(All, GoldenRounds, testing::ValuesIn(Cases("rounds")),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace thresher::test
