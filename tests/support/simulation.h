// Whole steps on a simulated network without faults. The seed decides the order of arrival.
#pragma once

#include <vector>

#include "tests/support/network.h"

namespace thresher::test {

class Simulation : public Network {
 public:
  using Network::Network;

  // One step of every rank, in place. Throws if any of them fails.
  std::vector<StepStats> Step(Vectors& gradients);
  // The same for ranks that have pushed by themselves.
  std::vector<StepStats> Exchange();

  ClientState State(size_t rank);
  // The residuals, with the tensors joined.
  Vectors Residuals();
};

}  // namespace thresher::test
