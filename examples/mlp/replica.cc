// Trains the perceptron as one replica of a job, with plain SGD. Start a shard, and then one of
// these for each rank:
//
//   THRESHER_SERVERS=127.0.0.1:7470 THRESHER_WORLD_SIZE=2 THRESHER_RANK=0 train_replica
//
// With --elastic, set THRESHER_JOB in place of the rank, and start and kill them as you like.
// With --score, it only scores a model that `thresher pull` has written.
#include <thresher/replica.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <stdexcept>
#include <string_view>
#include <thread>

#include "absl/strings/str_format.h"
#include "mlp.h"

namespace example {
namespace {

struct Settings {
  std::string data = DataDirectory();
  uint64_t steps = 2000;
  size_t batch_size = 32;
  int64_t step_microseconds = 0;
  bool elastic = false;
  bool report = false;
  std::string score;
};

void OrThrow(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

std::vector<thresher::Weights> WeightsOf(Mlp& model) {
  std::vector<thresher::Weights> weights;
  std::span<float> rest = model.weights();
  for (const auto& [name, size] : Mlp::Tensors()) {
    weights.push_back({name, thresher::Buffer::Of(rest.first(size))});
    rest = rest.subspan(size);
  }
  return weights;
}

// Each worker draws its own images, whoever else is there.
std::vector<size_t> DrawBatch(const thresher::Replica& replica, size_t size, size_t num_images) {
  std::seed_seq seed = {replica.step(), static_cast<uint64_t>(replica.member())};
  std::mt19937 random(seed);
  std::vector<size_t> batch(size);
  for (size_t& image : batch) image = random() % num_images;
  return batch;
}

// A safetensors file has the length of its header, the header in JSON, and the tensors' bytes.
Mlp Load(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  uint64_t header_bytes = 0;
  if (!file.read(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes))) {
    throw std::runtime_error("cannot read " + path);
  }
  nlohmann::json header;
  file >> header;
  Mlp model(0);
  char* next = reinterpret_cast<char*>(model.weights().data());
  for (const auto& [name, size] : Mlp::Tensors()) {
    const auto [begin, end] = header.at(name).at("data_offsets").get<std::pair<int64_t, int64_t>>();
    file.seekg(static_cast<int64_t>(sizeof(header_bytes) + header_bytes) + begin);
    if (std::cmp_not_equal(end - begin, size * sizeof(float)) || !file.read(next, end - begin)) {
      throw std::runtime_error(path + " has another model, or is cut short");
    }
    next += end - begin;
  }
  return model;
}

void Score(Mlp& model, const std::string& data, uint64_t traffic_bytes) {
  const Images images = OrThrow(Images::Load(data, "t10k"));
  std::vector<size_t> all(images.labels.size());
  std::iota(all.begin(), all.end(), size_t{0});
  const std::span<const std::byte> bytes = std::as_bytes(model.weights());
  const std::string_view bits(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  absl::PrintF(R"({"accuracy": %.4f, "test_loss": %.5f, "weights": "%x", "bytes": %d})"
               "\n",
               model.Accuracy(images), model.Backward(images, all),
               std::hash<std::string_view>()(bits), traffic_bytes);
}

void Train(const Settings& settings) {
  using thresher::ReplicaOptions;
  const ReplicaOptions options =
      OrThrow(settings.elastic ? ReplicaOptions::ElasticFromEnv() : ReplicaOptions::FromEnv());
  const Images images = OrThrow(Images::Load(settings.data, "train"));
  Mlp model(static_cast<uint32_t>(options.rank));  // Every replica then gets the job's weights.
  thresher::Replica replica = OrThrow(thresher::Replica::Create(options, WeightsOf(model)));
  OrThrow(replica.SetSamples(static_cast<double>(settings.batch_size)));
  while (replica.step() < settings.steps) {
    const auto began = std::chrono::steady_clock::now();
    const float loss =
        model.Backward(images, DrawBatch(replica, settings.batch_size, images.labels.size()));
    const float decay = 1 - static_cast<float>(replica.step()) / static_cast<float>(settings.steps);
    model.Update(0.001F * static_cast<float>(settings.batch_size) * decay, 0.9F);
    std::this_thread::sleep_until(began + std::chrono::microseconds(settings.step_microseconds));
    OrThrow(replica.AfterStep());
    OrThrow(replica.Log("loss", loss));
    if (!settings.report) continue;
    absl::PrintF(R"({"step": %d, "loss": %.4f, "workers": %d})"
                 "\n",
                 replica.step(), loss, replica.workers());
    std::fflush(stdout);
  }
  OrThrow(replica.Finish());
  Score(model, settings.data, replica.sent_bytes() + replica.received_bytes());
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) try {
  example::Settings settings;
  CLI::App app("Trains a perceptron on Fashion-MNIST as a replica");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", settings.data, "The directory of the data set");
  app.add_option("--steps", settings.steps, "Ranks may take different numbers");
  app.add_option("--batch-size", settings.batch_size, "The rate follows it")
      ->check(CLI::PositiveNumber);
  app.add_option("--step-microseconds", settings.step_microseconds,
                 "The least that a step takes, to stand in for a slower machine");
  app.add_option("--score", settings.score, "A safetensors file to score, in place of training");
  app.add_flag("--elastic", settings.elastic, "Lets workers come and go");
  app.add_flag("--report", settings.report, "Prints a line of JSON for each step");
  CLI11_PARSE(app, argc, argv);
  if (settings.score.empty()) {
    example::Train(settings);
  } else {
    example::Mlp model = example::Load(settings.score);
    example::Score(model, settings.data, /*traffic_bytes=*/0);
  }
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "train_replica: " << error.what() << '\n';
  return EXIT_FAILURE;
}
