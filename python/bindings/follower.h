// The follower, for thresher.torch.follow.
#pragma once

#include <nanobind/nanobind.h>

namespace thresher::python {

void BindFollower(nanobind::module_& module);

}  // namespace thresher::python
