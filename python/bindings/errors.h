// From absl::Status to Python exceptions.
#pragma once

#include <stdexcept>
#include <string>

#include "absl/status/statusor.h"

namespace thresher::python {

// thresher.Error
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A bad argument becomes a ValueError.
inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(message);
  throw Error(message);
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace thresher::python
