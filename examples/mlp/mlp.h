// A 784-512-256-10 perceptron with ReLU and a softmax loss: 535,818 parameters.
#pragma once

#include <thresher/client.h>

#include <cstdint>
#include <span>
#include <vector>

#include "fashion_mnist.h"

namespace example {

class Mlp {
 public:
  // The same seed gives the same weights.
  explicit Mlp(uint32_t seed);

  // The parts of gradient(), in order.
  static std::vector<thresher::Tensor> Tensors();

  // Sets gradient() for a batch, and returns the batch's mean loss.
  float Backward(const Images& images, std::span<const size_t> batch);
  std::span<float> gradient() { return gradient_; }
  std::span<float> weights() { return weights_; }

  // One step of SGD along gradient().
  void Update(float learning_rate, float momentum, bool nesterov = false);

  double Accuracy(const Images& images) const;

 private:
  std::vector<float> weights_;
  std::vector<float> gradient_;
  std::vector<float> velocity_;
};

}  // namespace example
