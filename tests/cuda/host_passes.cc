// The device passes, compiled by the C++ compiler for Thrust's host system.
#include "kernels/cuda/passes.cu"
