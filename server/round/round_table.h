// The rounds that one run has open at one shard, and how far each rank has got in them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/membership/lobby.h"
#include "server/round/round.h"

namespace thresher {

// Knows nothing of connections. Does no I/O and reads no clock.
class RoundTable {
 public:
  // `job` outlives the table.
  RoundTable(const JobContext& job, const Roster& roster);

  // What a message has led to.
  enum class Effect {
    kStale,       // Every rank has moved past its round.
    kOwnReplies,  // Its sender, and the receiver of a relay, may have replies.
    kAllReplies,  // Every rank may have replies.
    kCompleted,   // The round is complete, and every rank may have replies.
  };
  // Takes what Round::Add does. After an error the run cannot go on.
  absl::StatusOr<Effect> Add(uint32_t rank, const Message& message, absl::Time now);

  // The next reply that `rank` has not had, in the round that it is in.
  std::optional<Message> NextReply(uint32_t rank);
  // For a new connection: the rank gets its round's replies again.
  void Rewind(uint32_t rank) { places_[rank].cursor = {}; }
  // The latest round to which `rank` has contributed. It has finished those before.
  uint64_t RoundOf(uint32_t rank) const { return places_[rank].round; }

  // By number. A rank can be one round ahead of the slowest, so there are at most two.
  const std::map<uint64_t, Round>& rounds() const { return rounds_; }
  // Null if that round has not begun, or every rank has moved past it.
  const Round* Find(uint64_t number) const;
  // The earliest round that is not complete, or null.
  const Round* FirstOpen() const;

 private:
  struct Place {
    uint64_t round = 0;
    Round::Cursor cursor = {};
  };

  // Moves the rank up to that round, and drops the rounds that all have left. Returns the oldest
  // round that a rank is in.
  uint64_t Advance(uint32_t rank, uint64_t number);
  absl::Status CheckStep(const Round& round, uint32_t rank, uint64_t step) const;

  const JobContext& job_;
  std::vector<Place> places_;
  std::map<uint64_t, Round> rounds_;
  std::map<uint64_t, uint32_t> num_ranks_by_round_;
};

}  // namespace thresher
