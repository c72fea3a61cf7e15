// How the slices of an elastic replica take each decision together.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace thresher {

// What one slice sees. Each slice gets the votes of all and decides by those alone, so all of them
// go through the same states. A replica that is not sliced decides by its own vote.
struct Vote {
  bool error = false;    // This slice has failed for good.
  bool pending = false;  // What the state waits for has not come yet.
  bool failed = false;   // It will not come.
  bool garbled = false;  // It has come, and does not fit together.
  bool near = false;     // This slice can join the next roster without a state transfer.
  // The program has changed the weights, before its first step or by an edit.
  bool changed = false;
  bool some_train = false;  // In a round of a sync: not all workers wait for it yet.
  bool trains_on = false;   // Likewise: it is not the last.
  uint64_t wanted = 0;      // The key of a snapshot that another worker has asked for.
  uint64_t donor = 0;
  uint64_t step = 0;
  uint64_t generation = 0;
  uint64_t hash = 0;
  uint64_t workers = 0;
  uint64_t member = 0;
  uint64_t merge = 0;
  uint64_t sparse_rounds = 0;
};

// The votes of all slices, in their order.
class Tally {
 public:
  using Field = uint64_t Vote::*;

  explicit Tally(std::span<const Vote> votes) : votes_(votes) {}

  const Vote& first() const { return votes_[0]; }
  uint64_t Max(Field field) const { return std::ranges::max(votes_, {}, field).*field; }
  bool Any(bool Vote::*flag) const { return std::ranges::any_of(votes_, flag); }
  bool All(bool Vote::*flag) const { return std::ranges::all_of(votes_, flag); }
  // The value that all have, or else 0.
  uint64_t Common(Field field) const {
    const uint64_t value = first().*field;
    return std::ranges::count(votes_, value, field) == std::ssize(votes_) ? value : 0;
  }
  uint64_t Sum(Field field) const {
    uint64_t sum = 0;
    for (const Vote& vote : votes_) sum += vote.*field;
    return sum;
  }

 private:
  std::span<const Vote> votes_;
};

}  // namespace thresher
