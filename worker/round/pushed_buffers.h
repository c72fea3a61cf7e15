// The buffers that have been pushed in the open step.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/status/statusor.h"
#include "kernels/gradient.h"
#include "worker/layout.h"

namespace thresher {

class PushedBuffers {
 public:
  // `layout` outlives this. Buffers that are `written` to may not overlap.
  PushedBuffers(const Layout& layout, bool written)
      : layout_(layout), written_(written), pushed_(layout.tensors().size()), unused_(pushed_) {}

  // Call it before the tensor is pushed. Its piece is then Piece::idle for this step.
  absl::Status MarkUnused(size_t tensor);

  // Returns the new pieces, ascending, valid until the next call. On error, changes nothing.
  absl::StatusOr<std::span<const Piece>> Add(std::span<const size_t> tensors, const Buffer& buffer);

  // Adds every tensor: a buffer for each, or one for them all. On error, changes nothing.
  absl::Status AddAll(std::span<const Buffer> buffers);

  // All the pieces, ascending, valid until Clear; or an error that names a missing tensor.
  absl::StatusOr<std::span<const Piece>> Whole();

  bool empty() const { return order_.empty(); }
  void Clear();

 private:
  struct Borrowed {
    uintptr_t end;
    size_t tensor;
  };

  absl::Status CheckUnpushed(size_t tensor) const;
  absl::Status Mark(std::span<const size_t> tensors);
  absl::Status Borrow(std::span<const size_t> tensors, const Buffer& buffer);
  void UnmarkFrom(size_t count);
  // Clear, but for the marks of unused tensors.
  void Forget();

  const Layout& layout_;
  const bool written_;
  std::vector<bool> pushed_;
  std::vector<bool> unused_;
  std::vector<size_t> order_;
  std::vector<Piece> pieces_;
  absl::btree_map<uintptr_t, Borrowed> memory_;  // By first address.
};

}  // namespace thresher
