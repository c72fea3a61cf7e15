// The real CUDA runtime, with or without a driver.
#include <cuda_runtime_api.h>

#include "tests/support/cluster.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

TEST(RealRuntime, DeviceThatIsNotThereIsRefusedAndHostBuffersStillWork) {
  int count = 0;
  const cudaError_t driver = cudaGetDeviceCount(&count);
  const Cluster cluster(1, 1);
  Client client = cluster.Connect(0, {{"v", 1}});
  std::vector<float> gradient = {1};
  EXPECT_TRUE(
      FailsWith(client.AllReduce(Buffer::OnCuda(gradient.data(), 1, DType::kFloat32, 999, nullptr)),
                {"opening device 999",
                 cudaGetErrorString(driver == cudaSuccess ? cudaErrorInvalidDevice : driver)}));
  EXPECT_OK(client.AllReduce(Buffer::Of(gradient)));
}

}  // namespace
}  // namespace thresher::test
