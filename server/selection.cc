#include "server/selection.h"

#include <algorithm>

#include "common/key_histogram.h"
#include "common/status.h"
#include "server/fold.h"

namespace thresher {
namespace {

absl::StatusOr<PickList> Join(std::span<const PickList> picks) {
  std::vector<const PickList*> lists;
  size_t total = 0;
  for (const PickList& list : picks) {
    if (!list.indices.empty()) lists.push_back(&list);
    total += list.indices.size();
  }
  std::ranges::sort(lists, {}, [](const PickList* list) { return list->indices.front(); });
  PickList all;
  all.indices.reserve(total);
  for (const PickList* list : lists) {
    if (!all.indices.empty() && all.indices.back() >= list->indices.front()) {
      return Precondition(
          "rank %d picked inside another rank's partition; load every rank's state from the same "
          "checkpoint",
          list - picks.data());
    }
    all.indices.insert(all.indices.end(), list->indices.begin(), list->indices.end());
    all.keys.insert(all.keys.end(), list->keys.begin(), list->keys.end());
  }
  if (!all.keys.empty() && all.keys.size() != total) {
    return Invalid("only some ranks sent magnitudes with their picks");
  }
  return all;
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> Select(std::span<const PickList> picks, uint64_t share) {
  THRESHER_ASSIGN_OR_RETURN(PickList all, Join(picks));
  if (all.keys.size() <= share) return std::move(all.indices);
  if (share == 0) return std::vector<uint64_t>();
  const KeyHistogram::Cut cut = KeyHistogram(all.keys).Largest(share);
  uint64_t ties = share - cut.num_above;
  size_t kept = 0;
  for (size_t i = 0; i < all.keys.size(); ++i) {
    const bool tie = all.keys[i] == cut.key && ties > 0;
    all.indices[kept] = all.indices[i];
    ties -= static_cast<uint64_t>(tie);
    kept += static_cast<size_t>(tie) + static_cast<size_t>(all.keys[i] > cut.key);
  }
  all.indices.resize(kept);
  return std::move(all.indices);
}

std::vector<uint64_t> Unite(std::vector<PickList> picks) {
  const auto join = [](const PickList& a, const PickList& b, PickList& both) {
    both.indices.reserve(a.indices.size() + b.indices.size());
    std::ranges::set_union(a.indices, b.indices, std::back_inserter(both.indices));
  };
  return FoldInPairs(std::move(picks), join).indices;
}

}  // namespace thresher
