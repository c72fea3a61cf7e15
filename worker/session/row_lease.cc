#include "worker/session/row_lease.h"

#include <algorithm>

#include "common/faults.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr absl::Duration kRepeatInterval = absl::Milliseconds(250);

}  // namespace

Range RowLease::Draw(uint64_t count, uint64_t most_ahead) {
  if (held_.empty() && !ran_out_) lease_ *= 2;
  ran_out_ = held_.empty();
  lease_ = std::max(count, std::min(lease_, most_ahead / 2));
  Range drawn;
  if (!held_.empty()) {
    drawn = {held_.front().begin, held_.front().begin + std::min(count, held_.front().size())};
    held_.front().begin = drawn.end;
    if (held_.front().empty()) held_.pop_front();
  }
  uint64_t in_hand = 0;
  for (const Range& rows : held_) in_hand += rows.size();
  if (!ask_at_ && (drawn.empty() || (in_hand <= lease_ && in_hand + lease_ <= most_ahead))) {
    Ask(lease_);
  }
  return drawn;
}

absl::Status RowLease::Take(const wire::Rows& answer) {
  if (!ask_at_ || answer.serial() != request_.serial()) return absl::OkStatus();
  if (answer.count() != request_.count()) {
    return Invalid("it has dealt %d rows, where %d were asked for", answer.count(),
                   request_.count());
  }
  ask_at_.reset();
  NoteDealt(answer.dealt() + answer.count());
  const Range rows =
      Intersect({answer.dealt(), answer.dealt() + answer.count()}, {least_, UINT64_MAX});
  if (!rows.empty()) held_.push_back(rows);
  return absl::OkStatus();
}

void RowLease::Tick(absl::Time now) {
  if (!ask_at_ || now < *ask_at_) return;
  ask_at_ = now + kRepeatInterval;
  request_.set_dealt(dealt());
  Message message;
  *message.header.mutable_rows() = request_;
  session_.Post(lead_shard_, std::move(message));
}

absl::Status RowLease::TimedOut(absl::Duration timeout) const {
  const Session::Delay delay = session_.Explain(lead_shard_, absl::InfiniteFuture());
  return Blame(
      absl::DeadlineExceededError(absl::StrFormat("no rows have been dealt for %s: %s",
                                                  absl::FormatDuration(timeout), delay.text)),
      delay.fault);
}

void RowLease::Resume(uint64_t dealt) {
  if (dealt == 0) return;
  NoteDealt(least_ = dealt);
  for (Range& rows : held_) rows = Intersect(rows, {least_, UINT64_MAX});
  std::erase_if(held_, [](const Range& rows) { return rows.empty(); });
  if (!ask_at_) Ask(0);  // It tells the lead shard, before a worker without the checkpoint asks.
}

void RowLease::Ask(uint64_t count) {
  request_.set_serial(request_.serial() + 1);
  request_.set_count(count);
  ask_at_ = absl::InfinitePast();
}

}  // namespace thresher
