// thresher._core.Client and the types of its arguments and results.
#pragma once

#include <nanobind/nanobind.h>

namespace thresher::python {

void BindClient(nanobind::module_& module);

}  // namespace thresher::python
