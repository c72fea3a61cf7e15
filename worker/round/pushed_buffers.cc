#include "worker/round/pushed_buffers.h"

#include <algorithm>
#include <numeric>

namespace thresher {
namespace {

void SortByPosition(std::span<Piece> pieces) {
  const auto position = [](const Piece& piece) { return piece.range.begin; };
  if (!std::ranges::is_sorted(pieces, {}, position)) std::ranges::sort(pieces, {}, position);
}

std::string Describe(const Layout& layout, std::span<const size_t> tensors) {
  const std::string first = Quote(layout.tensors()[tensors[0]].name);
  return tensors.size() == 1 ? absl::StrCat("tensor ", first)
                             : absl::StrFormat("the %d tensors from %s", tensors.size(), first);
}

}  // namespace

absl::Status PushedBuffers::MarkUnused(size_t tensor) {
  THRESHER_RETURN_IF_ERROR(CheckUnpushed(tensor));
  unused_[tensor] = true;
  return absl::OkStatus();
}

absl::StatusOr<std::span<const Piece>> PushedBuffers::Add(std::span<const size_t> tensors,
                                                          const Buffer& buffer) {
  const size_t count_before = order_.size();
  absl::Status status = Mark(tensors);
  if (status.ok()) status = Borrow(tensors, buffer);
  if (!status.ok()) {
    UnmarkFrom(count_before);
    return status;
  }
  const size_t first = pieces_.size();
  auto* data = static_cast<char*>(buffer.data);
  for (const size_t tensor : tensors) {
    const Range range = layout_.RangeOf(tensor);
    if (pieces_.size() > first && pieces_.back().range.end == range.begin &&
        pieces_.back().idle == unused_[tensor]) {
      pieces_.back().range.end = range.end;
    } else if (!range.empty()) {
      pieces_.push_back({range, data, buffer.dtype, unused_[tensor]});
    }
    data += range.size() * SizeOf(buffer.dtype);
  }
  const std::span<Piece> added = std::span(pieces_).subspan(first);
  SortByPosition(added);
  return added;
}

absl::Status PushedBuffers::AddAll(std::span<const Buffer> buffers) {
  if (!empty()) return CheckUnpushed(order_[0]);
  std::vector<size_t> all(pushed_.size());
  std::iota(all.begin(), all.end(), size_t{0});
  if (buffers.size() == 1) return Add(all, buffers[0]).status();
  if (buffers.size() != all.size()) {
    return Invalid("there are %d buffers; expected one, or one for each of the %d tensors",
                   buffers.size(), all.size());
  }
  for (const size_t& tensor : all) {
    absl::Status status = Add({&tensor, 1}, buffers[tensor]).status();
    if (status.ok()) continue;
    Forget();
    return status;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::span<const Piece>> PushedBuffers::Whole() {
  if (order_.size() < pushed_.size()) {
    const auto first =
        static_cast<size_t>(std::find(pushed_.begin(), pushed_.end(), false) - pushed_.begin());
    return Precondition("%d of %d tensors have not been pushed in this step; the first is %s",
                        pushed_.size() - order_.size(), pushed_.size(),
                        Quote(layout_.tensors()[first].name));
  }
  SortByPosition(pieces_);
  return pieces_;
}

void PushedBuffers::Clear() {
  unused_.assign(unused_.size(), false);
  Forget();
}

void PushedBuffers::Forget() {
  UnmarkFrom(0);
  pieces_.clear();
  memory_.clear();
}

absl::Status PushedBuffers::CheckUnpushed(size_t tensor) const {
  if (tensor >= pushed_.size()) {
    return Invalid("tensor is %d; expected 0 to %d", tensor, pushed_.size() - 1);
  }
  if (!pushed_[tensor]) return absl::OkStatus();
  return Precondition("tensor %s has already been pushed in this step",
                      Quote(layout_.tensors()[tensor].name));
}

absl::Status PushedBuffers::Mark(std::span<const size_t> tensors) {
  if (tensors.empty()) return Invalid("a push names no tensor");
  for (const size_t tensor : tensors) {
    THRESHER_RETURN_IF_ERROR(CheckUnpushed(tensor));
    pushed_[tensor] = true;
    order_.push_back(tensor);
  }
  return absl::OkStatus();
}

absl::Status PushedBuffers::Borrow(std::span<const size_t> tensors, const Buffer& buffer) {
  uint64_t size = 0;
  for (const size_t tensor : tensors) size += layout_.RangeOf(tensor).size();
  if (buffer.size != size) {
    return Invalid("the buffer for %s has %d values; expected %d", Describe(layout_, tensors),
                   buffer.size, size);
  }
  if (size == 0) return absl::OkStatus();
  const auto begin = reinterpret_cast<uintptr_t>(buffer.data);
  if (begin == 0 || begin % SizeOf(buffer.dtype) != 0) {
    return Invalid("the buffer for %s is %s", Describe(layout_, tensors),
                   begin == 0 ? "null" : "not aligned to its type");
  }
  if (!written_) return absl::OkStatus();
  const uintptr_t end = begin + size * SizeOf(buffer.dtype);
  if (auto other = memory_.lower_bound(end);
      other != memory_.begin() && (--other)->second.end > begin) {
    return Invalid("the buffer for %s overlaps that of %s", Describe(layout_, tensors),
                   Quote(layout_.tensors()[other->second.tensor].name));
  }
  memory_.emplace(begin, Borrowed{end, tensors[0]});
  return absl::OkStatus();
}

void PushedBuffers::UnmarkFrom(size_t count) {
  for (; order_.size() > count; order_.pop_back()) pushed_[order_.back()] = false;
}

}  // namespace thresher
