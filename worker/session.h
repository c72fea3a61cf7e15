// A worker's conversation with its shards: joining, resending, and knowing who is holding it up.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/message.h"
#include "worker/config.h"
#include "worker/mailbox.h"

namespace thresher {

// Delivers each message of a round until the round is over, whatever happens to connections and
// shards. Does no I/O and reads no clock.
class Session {
 public:
  // Says Hello to every shard. `config` outlives this. `incarnation` is random.
  Session(const Config& config, uint64_t incarnation);

  void BeginRound(uint64_t step);
  void EndRound() { ++round_; }
  void Send(Outgoing outgoing);

  // Returns whether `message` is a Selection, a Relay or a Result of the current round.
  absl::StatusOr<bool> Handle(uint32_t shard, const Message& message, absl::Time now);

  // Asks the shard whom it is waiting for. This is also how a restarted shard is noticed.
  void Query(uint32_t shard);
  // Why the shard has not finished the round, as far as is known. It counts as silent if it has
  // said nothing since `recently`.
  std::string Explain(uint32_t shard, absl::Time recently) const;
  // "shard 1 (host:port)".
  std::string Name(uint32_t shard) const;

  // Tells the shards that this rank is gone for good.
  void Leave(const absl::Status& reason);

  // What is to be sent, in order. The caller clears it.
  std::vector<Outgoing>& outbox() { return outbox_; }

 private:
  struct Link {
    uint32_t attempt = 0;
    bool welcomed = false;
    // Of this round and the one before: a slower rank may need a restarted shard to redo that one.
    std::vector<Message> kept;
    absl::Time heard = absl::InfinitePast();
    wire::Waiting waiting;
  };

  void Stamp(Message& message) const;
  void Emit(uint32_t shard, Message message);
  void SayHello(uint32_t shard);
  absl::Status AcceptWelcome(uint32_t shard, uint64_t cohort);

  const Config& config_;
  const uint64_t incarnation_;
  uint64_t cohort_ = 0;
  uint64_t round_ = 0;
  uint64_t step_ = 0;
  Payload spec_;
  std::vector<Link> links_;
  std::vector<Outgoing> outbox_;
};

}  // namespace thresher
