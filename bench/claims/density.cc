// How well `trim` holds its density on the demo's real gradients, also when their scale jumps.
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_format.h"
#include "bench/claims/training.h"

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

// Returns whether no step was over k, and at least 99% were within 1% of it.
bool Measure(const ClientOptions& options, const example::Images& images, const Phase& phase) {
  Training training = {.steps = phase.end};
  training.scale = [&](size_t step) { return step < phase.begin ? 1 : phase.scale; };
  double over = 0;
  double near = 0;
  double topped_up = 0;
  for (const Trained& rank : Train(options, images, training)) {
    for (const StepStats& stats : std::span(rank.steps).subspan(phase.begin)) {
      over += stats.selected > stats.target ? 1 : 0;
      near += 100 * stats.selected >= 99 * stats.target ? 1 : 0;
      topped_up += stats.load * 4 * kWorkers < 5 * stats.target ? 1 : 0;
    }
  }
  const auto total = static_cast<double>((phase.end - phase.begin) * kWorkers);
  absl::PrintF("%8g %-22s %6d %7.2f%% %11.2f%% %9.1f%%\n", *options.density, phase.name,
               phase.end - phase.begin, 100 * over / total, 100 * near / total,
               100 * topped_up / total);
  return over == 0 && near >= 0.99 * total;
}

bool MeasureAll() {
  const example::Images images = example::Images::Load(example::DataDirectory(), "train").value();
  ClientOptions options;
  options.world_size = kWorkers;
  absl::PrintF("%8s %-22s %6s %8s %12s %10s\n", "density", "gradients", "steps", "over k",
               "within 1%", "topped up");
  bool held = true;
  for (const double density : {0.01, 0.001}) {
    options.density = density;
    for (const Phase& phase :
         {Phase{"as they come", 0, kSteps, 1}, Phase{"after x1000 at step 300", 300, 500, 1e3F},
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
