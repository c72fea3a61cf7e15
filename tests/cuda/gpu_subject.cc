#include "tests/cuda/device_memory.h"

namespace thresher::test {

std::vector<Subject> Subjects() { return {CudaSubject("Gpu")}; }

}  // namespace thresher::test
