// Trains once, and prints the accuracy and every rank's statistics as JSON, for draw.py.
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "bench/claims/training.h"

namespace thresher::bench {
namespace {

void PrintTrace(const ClientOptions& options, const Training& training) {
  const auto load = [](const char* part) {
    return example::Images::Load(example::DataDirectory(), part).value();
  };
  const std::vector<Trained> ranks = Train(options, load("train"), training);
  const auto step = [](std::string* out, const StepStats& stats) {
    absl::StrAppendFormat(
        out,
        R"({"selected": %d, "target": %d, "density": %g, "load": %d, "select_ms": %g, )"
        R"("mesh_rounds": %d, "mesh_words": %d})",
        stats.selected, stats.target, stats.density, stats.load,
        absl::ToDoubleMilliseconds(stats.select_time), stats.mesh_rounds, stats.mesh_words);
  };
  const auto rank = [&](std::string* out, const Trained& trained) {
    absl::StrAppend(out, "[", absl::StrJoin(trained.steps, ", ", step), "]");
  };
  absl::PrintF("{\"accuracy\": %g, \"ranks\": [%s]}\n", ranks[0].model.Accuracy(load("t10k")),
               absl::StrJoin(ranks, ", ", rank));
}

}  // namespace
}  // namespace thresher::bench

int main(int argc, char** argv) try {
  thresher::ClientOptions options;
  thresher::bench::Training training;
  std::string topology = "servers";
  std::string wire = "bf16";
  CLI::App app("Trains the demo's perceptron and prints its statistics");
  app.add_option("--workers", options.world_size);
  app.add_option("--method", options.method);
  app.add_option("--option", options.method_options, "A name and a value");
  app.add_option("--topology", topology);
  app.add_option("--wire", wire);
  app.add_option_function<double>("--density", [&](double density) { options.density = density; });
  app.add_option("--steps", training.steps);
  app.add_option("--batch-size", training.batch_size);
  app.add_option("--learning-rate", training.learning_rate);
  app.add_option("--momentum", training.momentum);
  app.add_option("--seed", training.seed);
  CLI11_PARSE(app, argc, argv);
  options.topology = thresher::ParseTopology(topology).value();
  options.wire = thresher::ParseWireType(wire).value();
  thresher::bench::PrintTrace(options, training);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
