// How long an exchange holds up the loops of two C++ replicas, beside a copy of their weights.
#include <barrier>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "absl/strings/str_format.h"
#include "bench/micro/measure.h"
#include "common/log.h"
#include "thresher/replica.h"
#include "thresher/server.h"

namespace thresher::bench {
namespace {

constexpr uint64_t kSize = 25'600'000;
constexpr int kWarmupExchanges = 10;
constexpr int kExchanges = 10;
// Stands for a step's computing, during which the exchange goes on in the background.
constexpr std::chrono::milliseconds kPause(250);

void RunRank(const ReplicaOptions& options, std::barrier<>& together) {
  const std::vector<float> noise = Noise(2 * kSize);
  std::vector<float> weights(noise.begin(), noise.begin() + kSize);
  std::vector<float> copy(kSize);
  Replica replica = Replica::Create(options, {{"weights", Buffer::Of(weights)}}).value();
  std::mt19937 random(static_cast<unsigned>(options.rank));
  const auto at_once = [&](auto work) {
    together.arrive_and_wait();
    const double seconds = Seconds(work);
    together.arrive_and_wait();
    return seconds;
  };
  std::vector<double> held;
  std::vector<double> copies;
  for (int exchange = -kWarmupExchanges; exchange < kExchanges; ++exchange) {
    double seconds = 0;
    for (int step = 0; step < options.every; ++step) {
      std::this_thread::sleep_for(kPause);
      const float* const change = noise.data() + random() % kSize;
      for (uint64_t i = 0; i < kSize; ++i) weights[i] += 1e-3F * change[i];
      seconds += at_once([&] { Check(replica.AfterStep().status()); });
    }
    if (exchange < 0) continue;
    held.push_back(seconds);
    std::this_thread::sleep_for(kPause);
    copies.push_back(at_once([&] { std::ranges::copy(weights, copy.begin()); }));
  }
  Check(replica.Finish(/*exact=*/false));
  absl::PrintF("%4d %12.1f %9.1f %6.2f\n", options.rank, 1e3 * Median(held), 1e3 * Median(copies),
               Median(held) / Median(copies));
}

void Measure() {
  ServerOptions listening;
  listening.listen = "127.0.0.1:0";
  listening.logger = WarningsOnlyLogger();
  const Server shard = Server::Start(listening).value();
  ReplicaOptions options;
  options.servers = {shard.address()};
  options.world_size = 2;
  options.threads = 1;
  std::barrier<> together(options.world_size);
  const std::jthread first(RunRank, options, std::ref(together));
  options.rank = 1;
  RunRank(options, together);
}

}  // namespace
}  // namespace thresher::bench

int main() try {
  std::cout << "rank held up (ms) copy (ms)  ratio\n";
  thresher::bench::Measure();
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
