// Runs the scripts in tests/scenarios, whose README gives the commands.
#include <set>

#include "absl/strings/str_split.h"
#include "tests/support/matchers.h"
#include "tests/support/network.h"

namespace thresher::test {
namespace {

using Words = std::vector<std::string>;

class Scenario {
 public:
  // Returns what happened until nothing more could.
  Words Run(const Words& command) {
    const std::string& verb = command[0];
    if (verb == "job") {
      StartJob(command);
    } else if (verb == "step") {
      Step(Number(command[1]), std::span(command).subspan(2));
    } else if (verb == "hold" || verb == "release") {
      verb == "hold" ? static_cast<void>(held_.insert(PathOf(command[1])))
                     : static_cast<void>(held_.erase(PathOf(command[1])));
    } else if (verb == "wait") {
      for (double left = std::stod(command[1]); left > 0;
           left -= absl::ToDoubleSeconds(Network::kTick)) {
        network_->Tick();
        Settle();
      }
    } else {
      Strike(verb, command[1]);
    }
    Settle();
    return std::exchange(events_, {});
  }

 private:
  struct Rank {
    std::vector<float> gradient;
    bool stepping = false;
    bool reported = false;
  };

  static uint32_t Number(const std::string& name) {
    return static_cast<uint32_t>(std::stoul(name.substr(1)));
  }

  static Path PathOf(const std::string& text) {
    const Words ends = absl::StrSplit(text, '>');
    const bool up = ends[0][0] == 'w';
    return {Number(ends[up ? 1 : 0]), Number(ends[up ? 0 : 1]), up};
  }

  void StartJob(const Words& command) {
    std::map<std::string, std::string> set = {{"shards", "1"},
                                              {"method", "dense"},
                                              {"density", "0.5"},
                                              {"values", "1"},
                                              {"topology", "servers"}};
    for (const std::string& word : command) {
      const std::pair<std::string, std::string> setting = absl::StrSplit(word, '=');
      set[setting.first] = setting.second;
    }
    ClientOptions options;
    options.world_size = std::stoi(set["workers"]);
    options.method = set["method"];
    options.topology = ParseTopology(set["topology"]).value();
    options.density = std::stod(set["density"]);
    options.wire = WireType::kFloat32;
    const std::vector<Tensor> tensors = {{"v", std::stoul(set["values"])}};
    network_.emplace(options, std::stoul(set["shards"]), tensors, 1);
    network_->on_log = [this](const std::string& text) { events_.push_back(text); };
    ranks_.assign(network_->num_workers(), {});
    held_.clear();
  }

  void Step(size_t number, std::span<const std::string> values) {
    Rank& rank = ranks_[number];
    rank.gradient.clear();
    for (const std::string& value : values) rank.gradient.push_back(std::stof(value));
    ASSERT_OK(network_->Push(number, rank.gradient));
    ASSERT_OK(network_->worker(number).Start(network_->now()));
    rank.stepping = true;
  }

  void Strike(const std::string& verb, const std::string& target) {
    if (verb == "drop")
      return network_->Disconnect(PathOf(target).shard, PathOf(target).rank, true);
    if (verb == "repeat") return network_->Deliver(PathOf(target), /*repeat=*/true);
    const uint32_t number = Number(target);
    if (verb == "close") return network_->worker(number).Close(network_->now());
    if (verb == "start") return network_->StartShard(number);
    ASSERT_THAT(verb, testing::AnyOf("kill", "freeze"));
    if (target[0] == 'w') return network_->KillWorker(number, verb == "freeze");
    network_->Pending();
    for (size_t rank = 0; rank < ranks_.size(); ++rank) network_->Disconnect(number, rank, true);
    network_->StopShard(number);
  }

  void Settle() {
    while (true) {
      for (size_t number = 0; number < ranks_.size(); ++number) Report(number);
      std::vector<Path> paths = network_->Pending();
      std::erase_if(paths, [&](Path path) { return held_.contains(path); });
      if (paths.empty()) return;
      network_->Deliver(paths[0]);
    }
  }

  void Report(size_t number) {
    Rank& rank = ranks_[number];
    Worker& worker = network_->worker(number);
    if (worker.waiting() || rank.reported || !(rank.stepping || worker.ended())) return;
    const absl::StatusOr<StepStats> stats = worker.Finish();
    rank.stepping = false;
    rank.reported = !stats.ok();
    std::string& event = events_.emplace_back(absl::StrCat("w", number));
    if (!stats.ok()) return absl::StrAppend(&event, " ends: ", stats.status().message());
    absl::StrAppend(&event, " gets");
    for (const float value : rank.gradient) absl::StrAppend(&event, " ", value);
  }

  std::optional<Network> network_;
  std::vector<Rank> ranks_;
  std::set<Path> held_;
  Words events_;
};

// "..." stands for any text.
MATCHER(Matches, "") {
  const auto& [event, pattern] = arg;
  size_t at = 0;
  for (const absl::string_view part : absl::StrSplit(pattern, "...")) {
    const size_t found = event.find(std::string(part), at);
    if (found == std::string::npos || (at == 0 && found != 0)) return false;
    at = found + part.size();
  }
  return at == event.size() || absl::EndsWith(pattern, "...");
}

Words ScenarioNames() {
  Words names;
  for (const auto& entry : std::filesystem::directory_iterator(DataPath("../scenarios"))) {
    if (entry.path().extension() == ".txt") names.push_back(entry.path().stem());
  }
  return names;
}

using Scenarios = testing::TestWithParam<std::string>;

TEST_P(Scenarios, Play) {
  const std::string script = ReadAll(DataPath("../scenarios/" + GetParam() + ".txt"));
  const Words lines = absl::StrSplit(script, '\n');
  Scenario scenario;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].empty() || lines[i][0] == '#') continue;
    SCOPED_TRACE(absl::StrCat("line ", i + 1, ": ", lines[i]));
    const Words events = scenario.Run(absl::StrSplit(lines[i], ' '));
    Words expected;
    while (i + 1 < lines.size() && absl::StartsWith(lines[i + 1], "  => ")) {
      expected.push_back(lines[++i].substr(5));
    }
    ASSERT_THAT(events, testing::UnorderedPointwise(Matches(), expected));
  }
}

INSTANTIATE_TEST_SUITE_P(All, Scenarios, testing::ValuesIn(ScenarioNames()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace thresher::test
