#include "tests/support/scenario.h"

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace thresher::test {
namespace {

// From "w0>s1", "s1>w0", or one end alone.
Path PathOf(const std::string& text) {
  Path path = {.up = text[0] == 'w'};
  for (const std::string& end : Words(absl::StrSplit(text, '>'))) {
    const auto number = static_cast<uint32_t>(std::stoul(end.substr(1)));
    if (end[0] == 'w') path.rank = number;
    if (end[0] == 's') path.shard = number;
  }
  return path;
}

Move::Verb VerbOf(const std::string& word, const std::string& target) {
  if (word == "drop") return Move::kDrop;
  if (word == "sever") return Move::kSever;
  if (word == "repeat") return Move::kRepeat;
  if (word == "close") return Move::kClose;
  if (word == "start") return Move::kStartShard;
  if (word == "freeze") return Move::kFreezeWorker;
  if (word == "kill") return target[0] == 'w' ? Move::kKillWorker : Move::kKillShard;
  throw std::invalid_argument("there is no command " + word);
}

}  // namespace

Words ScenarioNames() {
  Words names;
  for (const auto& entry : std::filesystem::directory_iterator(DataPath("../scenarios"))) {
    if (entry.path().extension() == ".txt") names.push_back(entry.path().stem());
  }
  return names;
}

std::vector<ScriptLine> ReadScenario(const std::string& name) {
  const Words lines = absl::StrSplit(ReadAll(DataPath("../scenarios/" + name + ".txt")), '\n');
  std::vector<ScriptLine> script;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (absl::StartsWith(lines[i], "  => ")) {
      script.at(script.size() - 1).expected.push_back(lines[i].substr(5));
    } else if (!lines[i].empty() && lines[i][0] != '#') {
      script.push_back({i + 1, absl::StrSplit(lines[i], ' ')});
    }
  }
  return script;
}

Words Scenario::Run(const Words& command) {
  const std::string& verb = command[0];
  if (verb == "job") {
    StartJob(command);
  } else if (verb == "step") {
    Step(PathOf(command[1]).rank, std::span(command).subspan(2));
  } else if (verb == "hold") {
    held_.insert(PathOf(command[1]));
  } else if (verb == "release") {
    held_.erase(PathOf(command[1]));
  } else if (verb == "wait") {
    for (absl::Duration left = absl::Seconds(std::stod(command[1])) / haste_;
         left > absl::ZeroDuration(); left -= Network::kTick) {
      Play({Move::kTick});
      Settle();
    }
  } else {
    Play({VerbOf(verb, command[1]), PathOf(command[1])});
  }
  Settle();
  return std::exchange(events_, {});
}

void Scenario::StartJob(const Words& command) {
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
  options.heartbeat_timeout = *options.heartbeat_timeout / haste_;
  options.close_timeout /= haste_;
  const auto shards = static_cast<uint32_t>(std::stoul(set["shards"]));
  const std::vector<Tensor> tensors = {{"v", std::stoul(set["values"])}};
  if (on_job) on_job(options, shards, tensors[0].size);
  network_.emplace(options, shards, tensors, 1, chunk_bytes_);
  network_->on_log = [this](const std::string& text) { events_.push_back(text); };
  ranks_.assign(network_->num_workers(), {});
  held_.clear();
  if (set.contains("hold")) held_.insert(PathOf(set["hold"]));
}

void Scenario::Step(size_t number, std::span<const std::string> values) {
  Rank& rank = ranks_[number];
  rank.gradient.clear();
  for (const std::string& value : values) rank.gradient.push_back(std::stof(value));
  Play({Move::kStep, {.rank = number}});
  rank.stepping = true;
}

void Scenario::Play(Move move) {
  if (on_move) on_move(move);
  const absl::Status status = Make(move, *network_, ranks_.at(move.path.rank).gradient);
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

void Scenario::Settle() {
  while (true) {
    for (size_t number = 0; number < ranks_.size(); ++number) Report(number);
    std::vector<Path> paths = network_->Pending();
    std::erase_if(paths, [&](Path path) { return held_.contains(path); });
    if (paths.empty()) return;
    Play({Move::kDeliver, paths[0]});
  }
}

void Scenario::Report(size_t number) {
  Rank& rank = ranks_[number];
  Worker& worker = network_->worker(number);
  if (worker.waiting() || rank.reported || !(rank.stepping || worker.ended())) return;
  const absl::StatusOr<StepStats> stats = worker.Finish();
  rank.stepping = false;
  rank.reported = !stats.ok();
  std::string& event = events_.emplace_back(absl::StrCat("w", number));
  if (!stats.ok()) {
    absl::StrAppend(&event, " ends: ", stats.status().message());
    if (const Fault fault = CauseOf(stats.status()); fault.rank) {
      absl::StrAppend(&event, " [", NameOf(fault.cause), ", rank ", *fault.rank, "]");
    }
    return;
  }
  absl::StrAppend(&event, " gets");
  for (const float value : rank.gradient) absl::StrAppend(&event, " ", value);
}

}  // namespace thresher::test
