// Copies one roster's results into the feed of the job's followers.
#pragma once

#include <cstdint>
#include <optional>

#include "server/follow/followers.h"
#include "server/round/round.h"

namespace thresher {

// It copies nothing while the job has no follower.
class RoundTap {
 public:
  // `job` and `followers` outlive this.
  RoundTap(const JobContext& job, uint64_t roster, Followers& followers)
      : job_(job), roster_(roster), followers_(followers) {}

  // Before the round gets the message.
  void NoteMessage(const wire::Header& header) {
    if (!header.has_position()) return;
    followers_.feed().Confirm(header.position().history());
    if (header.round() >= number_) {
      number_ = header.round();
      position_ = FromWire(header.position());
    }
  }

  void NoteCompleted(uint64_t number, const Round& round) {
    const std::optional<Message> earlier = std::exchange(selection_, std::nullopt);
    const bool has_earlier = std::exchange(last_, number) + 1 == number && earlier;
    for (const Message& reply : round.common()) {
      if (reply.header.has_selection() && job_.shape.picks_early()) selection_ = reply;
    }
    if (followers_.empty() || round.summary().collective || number != number_ || !position_) return;
    Recorder recorder(/*num_shards=*/1);
    if (round.early() && has_earlier) recorder.Note(0, *earlier);
    for (const Message& reply : round.common()) recorder.Note(0, reply);
    Record part = recorder.Finish(*position_, roster_, /*job=*/0, 0, job_.shape.world_size());
    if (round.early() && !has_earlier) part.bytes = {};
    history_after_last_ = part.after.history;
    followers_.feed().Add(std::move(part), job_.shape.num_values());
  }

  // A worker has finished that many rounds.
  void NoteFinished(uint64_t rounds) {
    if (rounds > last_) followers_.feed().Confirm(history_after_last_);
  }

 private:
  const JobContext& job_;
  const uint64_t roster_;
  Followers& followers_;
  uint64_t number_ = 0;  // The latest round for which there are values, and its position.
  std::optional<Position> position_;
  uint64_t last_ = 0;  // The last round that has been completed, and its selection.
  std::optional<Message> selection_;
  uint64_t history_after_last_ = 0;
};

}  // namespace thresher
