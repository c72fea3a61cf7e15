// Arrays between Python and the client, without copies.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>
#include <vector>

#include "thresher/buffer.h"

namespace thresher::python {

namespace nb = nanobind;

// Keeps the memory behind `buffer` alive. Destroy it with the GIL held.
struct BorrowedArray {
  // Consumes a DLPack capsule. `what` names the array in errors.
  BorrowedArray(const std::string& what, nb::handle capsule, uintptr_t stream, bool written);

  nb::ndarray<nb::ro> array;
  Buffer buffer;
};

using FloatArray = nb::ndarray<nb::numpy, float, nb::ndim<1>>;
FloatArray ToNumPy(std::vector<float> values);

}  // namespace thresher::python
