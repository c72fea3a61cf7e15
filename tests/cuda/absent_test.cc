#include "tests/support/cluster.h"
#include "tests/support/matchers.h"

namespace thresher::test {
namespace {

TEST(WithoutCuda, DeviceBufferIsRefusedAndTheClientGoesOn) {
  const Cluster cluster(1, 1);
  Client client = cluster.Connect(0, {{"v", 1}});
  std::vector<float> gradient = {1};
  EXPECT_TRUE(
      FailsWith(client.AllReduce(Buffer::OnCuda(gradient.data(), 1, DType::kFloat32, 3, nullptr)),
                {"CUDA device 3", "built without CUDA"}));
  EXPECT_OK(client.AllReduce(Buffer::Of(gradient)));
}

}  // namespace
}  // namespace thresher::test
