#include "worker/replica/backlog.h"

#include <algorithm>

#include "common/status.h"
#include "common/wire/codec.h"

namespace thresher {
namespace {

// Beyond this, applying the results one by one would hold the program up for longer than a copy.
constexpr size_t kMostEntries = 32;

}  // namespace

void Backlog::Keep(std::span<const Update> updates) {
  for (const Update& update : updates) {
    const uint64_t size =
        SizeOf(config_.shape.wire(), update.selection->size() * config_.shape.grain());
    const auto* const sent = static_cast<const uint8_t*>(update.sent);
    const auto* const means = static_cast<const uint8_t*>(update.means);
    kept_.push_back({*update.selection, {sent, sent + size}, {means, means + size}});
    size_bytes_ += 2 * size;
  }
}

absl::Status Backlog::Add(Round round) {
  if (!first_step_) first_step_ = round.stats.step;
  entries_.push_back({std::move(round), std::exchange(kept_, {})});
  const bool is_large = entries_.size() > 2 && size_bytes_ > 4 * config_.shape.num_values();
  return folded_ || is_large || entries_.size() > kMostEntries ? Fold() : absl::OkStatus();
}

absl::StatusOr<std::vector<Backlog::Round>> Backlog::Apply() {
  std::vector<Round> rounds;
  for (Entry& entry : entries_) {
    Round& round = entry.round;
    if (!entry.parts.empty()) {
      THRESHER_RETURN_IF_ERROR(
          weights_.Apply(entry.Updates(), config_.shape.wire(), round.joint, round.stats));
    }
    rounds.push_back(std::move(round));
  }
  if (folded_) THRESHER_RETURN_IF_ERROR(weights_.MoveShared(folded_->arrays()));
  Clear();
  return rounds;
}

void Backlog::Clear() {
  entries_.clear();
  size_bytes_ = 0;
  first_step_.reset();
  folded_.reset();
}

std::vector<Update> Backlog::Entry::Updates() const {
  std::vector<Update> updates;
  updates.reserve(parts.size());
  for (const Part& part : parts) {
    updates.push_back({&part.selection, part.sent.data(), part.means.data(), nullptr, true});
  }
  return updates;
}

// A round that this worker has sent in keeps its results, since they say what leaves its unsent
// change. How they move the shared weights then makes no difference, as the copy replaces those.
absl::Status Backlog::Fold() {
  const size_t first_new = folded_ ? entries_.size() - 1 : 0;
  if (!folded_) THRESHER_RETURN_IF_ERROR(weights_.CopyTo(folded_.emplace(config_).arrays()));
  for (Entry& entry : std::span(entries_).subspan(first_new)) {
    const Round& round = entry.round;
    if (entry.parts.empty()) continue;
    folded_->Apply(entry.Updates(), round.stats.workers, round.joint, {0, folded_->num_values()});
    if (!round.offered) entry.parts.clear();
  }
  bool has_edit = false;
  std::vector<Entry> telling;
  for (Entry& entry : entries_) {
    const bool first_edit = entry.round.joint.jumped() && !std::exchange(has_edit, true);
    if (first_edit || entry.round.offered || &entry == &entries_.back()) {
      telling.push_back(std::move(entry));
    }
  }
  entries_ = std::move(telling);
  return absl::OkStatus();
}

}  // namespace thresher
