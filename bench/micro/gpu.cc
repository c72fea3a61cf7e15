// The device's passes beside a device-to-device copy, and a whole exchange. Takes vector sizes.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "bench/micro/measure.h"
#include "kernels/cuda/backend.h"
#include "kernels/top.h"
#include "thresher/client.h"
#include "thresher/server.h"

namespace thresher::bench {
namespace {

constexpr uint64_t kOneIn = 100;
constexpr int kSteps = 15;
constexpr uint64_t kExchanges = 7;
// A billion fresh values would take the host longer than all the rest.
constexpr uint64_t kNoisePeriod = 30'000'001;

void CheckCuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// A gradient on the device, and the noise that refills it.
class Workload {
 public:
  explicit Workload(uint64_t size) : size_(size) {
    CheckCuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    CheckCuda(cudaEventCreateWithFlags(&start_, cudaEventDefault));
    CheckCuda(cudaEventCreateWithFlags(&stop_, cudaEventDefault));
    CheckCuda(cudaMalloc(&gradient_, size * sizeof(float)));
    size += kExchanges;
    CheckCuda(cudaMalloc(&noise_, size * sizeof(float)));
    const std::vector<float> noise = Noise(std::min(size, kNoisePeriod));
    for (uint64_t begin = 0; begin < size; begin += kNoisePeriod) {
      CheckCuda(cudaMemcpyAsync(static_cast<float*>(noise_) + begin, noise.data(),
                                std::min(size - begin, kNoisePeriod) * sizeof(float),
                                cudaMemcpyHostToDevice, stream_));
    }
    CheckCuda(cudaStreamSynchronize(stream_));
  }
  ~Workload() {
    cudaFree(gradient_);
    cudaFree(noise_);
    cudaEventDestroy(start_);
    cudaEventDestroy(stop_);
    cudaStreamDestroy(stream_);
  }

  Buffer buffer() const { return Buffer::OnCuda(gradient_, size_, DType::kFloat32, 0, stream_); }

  // Returns how long the copy took. Each `shift`, up to kExchanges, gives another gradient.
  double Refill(uint64_t shift = 0) {
    return StreamMilliseconds([&] {
      CheckCuda(cudaMemcpyAsync(gradient_, static_cast<float*>(noise_) + shift,
                                size_ * sizeof(float), cudaMemcpyDeviceToDevice, stream_));
    });
  }

  // From the stream's point of view, so the host's part of `work` counts where the device waits.
  template <typename Work>
  double StreamMilliseconds(Work work) {
    CheckCuda(cudaEventRecord(start_, stream_));
    work();
    CheckCuda(cudaEventRecord(stop_, stream_));
    CheckCuda(cudaStreamSynchronize(stream_));
    float milliseconds = 0;
    CheckCuda(cudaEventElapsedTime(&milliseconds, start_, stop_));
    return milliseconds;
  }

 private:
  uint64_t size_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
  void* gradient_ = nullptr;
  void* noise_ = nullptr;
};

// Medians, in milliseconds.
struct Passes {
  double kernels;    // By the device's clock.
  double transfers;  // Likewise.
  double elapsed;    // With the host's work between them.
};

// Scan, picks, gather and commit, for the owner of a quarter of the vector.
Passes TimePasses(Workload& workload) {
  const Buffer buffer = workload.buffer();
  const Piece piece = {{0, buffer.size}, buffer.data};
  const Gradient gradient = {{&piece, 1}, {}};
  const Range partition = {0, buffer.size / 4};
  const Selection selection = Selection::Of(RandomIndices(buffer.size, kOneIn), buffer.size);
  std::vector<BFloat16> means(selection.size());
  const Update update = {&selection, means.data(), means.data()};
  const std::unique_ptr<Backend> backend =
      MakeCudaBackend({.num_grains = buffer.size, .selected = selection.size()}).value();
  // Waits for the device first.
  const auto take_time = [&] {
    float value = 0;
    Check(backend->ReadResidual(0, {&value, 1}));
    return backend->TakeDeviceTime();
  };
  ScanResult scan;
  workload.Refill();
  const uint64_t expected = 2 * partition.size() / kOneIn;
  const ScanRule rule = {partition, Top(*backend, gradient, partition, expected).value().Smallest(),
                         4 * expected};
  std::vector<double> kernels;
  std::vector<double> transfers;
  std::vector<double> elapsed;
  for (int step = 0; step < kSteps; ++step) {
    take_time();
    workload.Refill();
    elapsed.push_back(workload.StreamMilliseconds([&] {
      Check(backend->Borrow(buffer));
      Check(backend->BeginScan(rule));
      Check(backend->Scan(gradient));
      scan = backend->FinishScan().value();
      Check(backend->Summarise().status());
      Check(backend->Deal({selection.stripes, partition, 0}).status());
      Check(backend->Gather(gradient, selection, WireType::kBFloat16, means.data()));
      Check(backend->Commit(gradient, {&update, 1}, WireType::kBFloat16));
      Check(backend->GiveBack());
    }));
    const DeviceTime time = take_time();
    kernels.push_back(absl::ToDoubleMilliseconds(time.work + time.commit - time.transfers));
    transfers.push_back(absl::ToDoubleMilliseconds(time.transfers));
    if (scan.count < expected) throw std::runtime_error("the scan missed candidates");
    // The same gradient with the other sign makes the residual zero again.
    workload.Refill();
    const Gradient negative = {{&piece, 1}, {.in = -1}};
    Check(backend->Gather(negative, selection, WireType::kBFloat16, means.data()));
    Check(backend->Commit(negative, {&update, 1}, WireType::kBFloat16));
  }
  return {Median(kernels), Median(transfers), Median(elapsed)};
}

// One worker and one shard, on loopback. Without a compression, at the default of 1%.
double ExchangeMilliseconds(Workload& workload, double compression) {
  ServerOptions listen;
  listen.listen = "127.0.0.1:0";
  const Server shard = Server::Start(listen).value();
  ClientOptions options;
  options.servers = {shard.address()};
  options.compression = compression;
  Client client = Client::Create(options, {{"vector", workload.buffer().size}}).value();
  std::vector<double> times;
  for (uint64_t step = 0; step < kExchanges; ++step) {
    workload.Refill(step);
    times.push_back(
        workload.StreamMilliseconds([&] { Check(client.AllReduce(workload.buffer()).status()); }));
  }
  return Median(times);
}

void Run(std::span<char*> arguments) {
  cudaDeviceProp device{};
  CheckCuda(cudaGetDeviceProperties(&device, 0));
  absl::PrintF("# %s, fp32 at 1%%, medians in ms\n", device.name);
  std::vector<uint64_t> sizes;
  for (const char* text : arguments) {
    if (!absl::SimpleAtoi(text, &sizes.emplace_back()) || sizes.back() < 1000) {
      throw std::runtime_error("expected sizes of 1000 or more");
    }
  }
  if (sizes.empty()) return;
  // Each row is flushed, so that a run that is cut short keeps what it has measured.
  absl::PrintF("%12s %8s %8s %8s %15s %8s %8s\n", "values", "copy", "kernels", "vs copy",
               "with transfers", "vs copy", "elapsed");
  for (const uint64_t size : sizes) {
    Workload workload(size);
    std::vector<double> copies(kSteps);
    std::ranges::generate(copies, [&] { return workload.Refill(); });
    const double copy = Median(copies);
    const Passes passes = TimePasses(workload);
    const double both = passes.kernels + passes.transfers;
    absl::PrintF("%12d %8.3f %8.3f %8.2f %15.3f %8.2f %8.3f\n", size, copy, passes.kernels,
                 passes.kernels / copy, both, both / copy, passes.elapsed);
    std::fflush(stdout);
  }
  absl::PrintF("%12s %15s %16s\n", "values", "exchange at 1%", "compression=150");
  for (const uint64_t size : sizes) {
    Workload workload(size);
    absl::PrintF("%12d %15.3f %16.3f\n", size, ExchangeMilliseconds(workload, 0),
                 ExchangeMilliseconds(workload, 150));
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace thresher::bench

int main(int argc, char** argv) try {
  thresher::bench::Run({argv + 1, argv + argc});
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "gpu_bench: " << error.what() << '\n';
  return EXIT_FAILURE;
}
