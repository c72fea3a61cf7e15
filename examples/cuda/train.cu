// One rank of a least-squares fit whose weights, gradient and residual all stay on the GPU.
// Start it once for each rank, with THRESHER_SERVERS, RANK and WORLD_SIZE set.
#include <thresher/client.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

namespace {

constexpr uint32_t kWeights = 1 << 16;
constexpr uint32_t kBatch = 1 << 14;
constexpr uint32_t kFeatures = 8;  // The weights that one sample depends on.
constexpr uint32_t kBlock = 256;
constexpr int kSteps = 600;
constexpr float kLearningRate = 0.02F;

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(std::string(result.status().message()));
  return *std::move(result);
}

__device__ uint32_t Hash(uint64_t x) {
  x = (x ^ (x >> 31)) * 0x9e3779b97f4a7c15;
  return static_cast<uint32_t>(((x ^ (x >> 29)) * 0xbf58476d1ce4e5b9) >> 32);
}

// Each thread makes up one sample, labels it with the true weights, and adds its gradient.
__global__ void Backward(const float* weights, uint64_t batch, float* gradient, float* loss) {
  const uint64_t sample = batch * kBatch + blockIdx.x * kBlock + threadIdx.x;
  const auto draw = [&](uint32_t j) { return Hash(sample * kFeatures + j); };
  const auto input = [](uint32_t bits) { return bits >> 31 ? 1.0F : -1.0F; };
  float error = 0;
  for (uint32_t j = 0; j < kFeatures; ++j) {
    const uint32_t i = draw(j) % kWeights;
    error += input(draw(j)) * (weights[i] - sinf(static_cast<float>(i)));
  }
  for (uint32_t j = 0; j < kFeatures; ++j) {
    atomicAdd(&gradient[draw(j) % kWeights], error * input(draw(j)));
  }
  atomicAdd(loss, error * error / kBatch);
}

__global__ void Update(float* weights, float* gradient) {
  const uint32_t i = blockIdx.x * kBlock + threadIdx.x;
  weights[i] -= kLearningRate * gradient[i];
  gradient[i] = 0;
}

float* Zeros(size_t count, cudaStream_t stream) {
  float* memory = nullptr;
  Check(cudaMalloc(&memory, count * sizeof(float)));
  Check(cudaMemsetAsync(memory, 0, count * sizeof(float), stream));
  return memory;
}

// Returns whether the loss fell at least tenfold.
bool Train() {
  thresher::ClientOptions options = OrThrow(thresher::ClientOptions::FromEnv());
  options.density = 0.05;
  int num_devices = 0;
  Check(cudaGetDeviceCount(&num_devices));
  const int device = options.rank % num_devices;
  Check(cudaSetDevice(device));
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreate(&stream));
  float* weights = Zeros(kWeights, stream);
  float* gradient = Zeros(kWeights, stream);
  float* losses = Zeros(kSteps, stream);

  thresher::Client client = OrThrow(thresher::Client::Create(options, {{"weights", kWeights}}));
  const auto buffer =
      thresher::Buffer::OnCuda(gradient, kWeights, thresher::DType::kFloat32, device, stream);
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t batch = static_cast<uint64_t>(step) * options.world_size + options.rank;
    Backward<<<kBatch / kBlock, kBlock, 0, stream>>>(weights, batch, gradient, losses + step);
    // No synchronisation on either side: the client orders itself with the stream.
    OrThrow(client.AllReduce(buffer));
    Update<<<kWeights / kBlock, kBlock, 0, stream>>>(weights, gradient);
    Check(cudaGetLastError());
  }

  std::vector<float> history(kSteps);
  Check(cudaMemcpy(history.data(), losses, kSteps * sizeof(float), cudaMemcpyDeviceToHost));
  std::printf("rank %d: loss %.4f -> %.4f\n", options.rank, history.front(), history.back());
  for (float* memory : {weights, gradient, losses}) Check(cudaFree(memory));
  return history.back() < history.front() / 10;
}

}  // namespace

int main() try {
  return Train() ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::fprintf(stderr, "train_cuda: %s\n", error.what());
  return EXIT_FAILURE;
}
