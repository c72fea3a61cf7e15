#include "kernels/host_array.h"

#include <sys/mman.h>

#include "absl/strings/str_format.h"

namespace thresher {

absl::StatusOr<std::shared_ptr<void>> MapZeros(uint64_t size_bytes, absl::string_view what) {
  void* memory = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot allocate %d bytes for %s", size_bytes, what));
  }
  // A hint that may be refused: with small pages, nearly every gathered value misses the TLB.
  madvise(memory, size_bytes, MADV_HUGEPAGE);
  return std::shared_ptr<void>(memory, [size_bytes](void* own) { munmap(own, size_bytes); });
}

}  // namespace thresher
