// The `thresher` program as a function, so that the Python package can offer it too.
#pragma once

#include <span>

namespace thresher::cli {

// Returns the exit status: 0, 1 for a failure, or 2 for bad usage.
int Main(std::span<const char* const> argv);

}  // namespace thresher::cli
