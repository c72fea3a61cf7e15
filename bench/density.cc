// How well `trim` holds its density on the demo's real gradients, also when their scale jumps.
#include <algorithm>
#include <cstdlib>
#include <future>
#include <iostream>

#include "absl/strings/str_format.h"
#include "mlp.h"
#include "thresher/server.h"

namespace thresher::bench {
namespace {

constexpr int kWorkers = 4;
constexpr size_t kSteps = 1400;

struct Phase {
  const char* name;
  size_t begin;
  size_t end;
  float scale;
};

// Every rank's statistics. The gradients are multiplied by the phase's scale from its start on.
std::vector<StepStats> Train(const ClientOptions& options, const example::Images& images,
                             Phase phase) {
  Client client = Client::Create(options, example::Mlp::Tensors()).value();
  example::Sampler sampler(images.labels.size(), options.rank, kWorkers, 64, 1);
  example::Mlp model(1);
  std::vector<StepStats> stats;
  for (size_t step = 0; step < phase.end; ++step) {
    const float scale = step < phase.begin ? 1 : phase.scale;
    model.Backward(images, sampler.NextBatch());
    for (float& value : model.gradient()) value *= scale;
    stats.push_back(client.AllReduce(Buffer::Of(model.gradient())).value());
    const float decay = 1 - static_cast<float>(step) / kSteps;
    model.Update(0.4F * decay / std::max(scale, 1.0F), 0);
  }
  return stats;
}

// Returns whether no step was over k, and at least 99% were within 1% of it.
bool Measure(ClientOptions options, const example::Images& images, const Phase& phase) {
  std::vector<std::future<std::vector<StepStats>>> runs;
  for (; options.rank < kWorkers; ++options.rank) {
    runs.push_back(std::async(std::launch::async, Train, options, std::cref(images), phase));
  }
  double over = 0;
  double near = 0;
  double topped_up = 0;
  for (auto& run : runs) {
    const std::vector<StepStats> all = run.get();
    for (const StepStats& stats : std::span(all).subspan(phase.begin)) {
      over += stats.selected > stats.target ? 1 : 0;
      near += 100 * stats.selected >= 99 * stats.target ? 1 : 0;
      topped_up += stats.load * 4 * kWorkers < 5 * stats.target ? 1 : 0;
    }
  }
  const auto total = static_cast<double>((phase.end - phase.begin) * kWorkers);
  absl::PrintF("%8g %-22s %6d %7.2f%% %11.2f%% %9.1f%%\n", options.density, phase.name,
               phase.end - phase.begin, 100 * over / total, 100 * near / total,
               100 * topped_up / total);
  return over == 0 && near >= 0.99 * total;
}

bool MeasureAll() {
  ServerOptions listen;
  listen.listen = "127.0.0.1:0";
  const Server first = Server::Start(listen).value();
  const Server second = Server::Start(listen).value();
  const example::Images images =
      example::Images::Load(example::kDebianDataDirectory, "train").value();
  ClientOptions options;
  options.servers = {first.address(), second.address()};
  options.world_size = kWorkers;
  absl::PrintF("%8s %-22s %6s %8s %12s %10s\n", "density", "gradients", "steps", "over k",
               "within 1%", "topped up");
  bool held = true;
  for (const double density : {0.01, 0.001}) {
    options.density = density;
    for (const Phase& phase :
         {Phase{"as in the demo", 0, kSteps, 1}, Phase{"after x1000 at step 300", 300, 500, 1e3F},
          Phase{"after /1000 at step 300", 300, 500, 1e-3F}}) {
      held &= Measure(options, images, phase);
    }
  }
  return held;
}

}  // namespace
}  // namespace thresher::bench

int main() try {
  return thresher::bench::MeasureAll() ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
