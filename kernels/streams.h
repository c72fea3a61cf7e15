// Orders a back end's work with the streams of the buffers that it touches.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "common/status.h"
#include "kernels/backend.h"

namespace thresher {

// Backend::Borrow, once for each run of buffers on one stream.
inline absl::Status BorrowAll(Backend& backend, std::span<const Buffer> buffers) {
  std::optional<void*> stream;
  for (const Buffer& buffer : buffers) {
    if (buffer.size == 0 || std::exchange(stream, buffer.stream) == buffer.stream) continue;
    THRESHER_RETURN_IF_ERROR(backend.Borrow(buffer));
  }
  return absl::OkStatus();
}

// Returns work(), which runs while the buffers are borrowed.
template <typename Work>
auto Borrowing(Backend& backend, std::span<const Buffer> buffers, Work work) -> decltype(work()) {
  THRESHER_RETURN_IF_ERROR(BorrowAll(backend, buffers));
  auto result = work();
  THRESHER_RETURN_IF_ERROR(backend.GiveBack());
  return result;
}

}  // namespace thresher
