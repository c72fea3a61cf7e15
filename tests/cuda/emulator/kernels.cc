// The kernels' own source, compiled for the host against the headers in include/.
#include "kernels/cuda/commit.cu"
#include "kernels/cuda/gather.cu"
#include "kernels/cuda/picks.cu"
#include "kernels/cuda/scan.cu"
#include "kernels/cuda/sums.cu"
#include "kernels/cuda/sweep.cu"
#include "kernels/cuda/totals.cu"
