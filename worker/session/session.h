// A worker's conversation with its shards: joining, resending, and knowing who is holding it up.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/wire/message.h"
#include "thresher/errors.h"
#include "worker/config.h"
#include "worker/session/mailbox.h"
#include "worker/session/poster.h"

namespace thresher {

// What the heartbeats have shown of the way to one shard.
struct LinkNews {
  LinkStage stage = LinkStage::kUnreachable;
  absl::Duration since_last_echo = {};  // Zero until the first.
  bool unknown_to_shard = false;        // The shard has no connection to this worker.
  bool must_ping = false;               // The shard has had no message from it for a while.
  bool must_reconnect = false;          // The connections may be dead without knowing it.
  Endpoint reconnect_to = {};
  absl::Duration round_trip = {};  // Without queues. Zero until the first echo.
};

// Delivers each message of a round until the round is over, whatever happens to connections and
// shards. Does no I/O and reads no clock.
class Session final : public Poster {
 public:
  // In an elastic job: the roster's id or kNoRoster, and its first round.
  struct Origin {
    uint64_t roster = 0;
    uint64_t round = 0;
    uint64_t rows_dealt = 0;
  };
  // Says Hello to every shard. What is to be sent goes into `outbox`, in order. That and `config`
  // outlive this. `incarnation` is random.
  Session(const Config& config, uint64_t incarnation, std::vector<Outgoing>& outbox, Origin origin);

  void BeginRound(uint64_t step);
  void EndRound() { ++round_; }
  uint64_t round() const { return round_; }
  void Send(Outgoing outgoing);

  // For a session outside rosters, which has no rounds of its own.
  void SetRound(uint64_t round) { round_ = round; }
  void Post(uint32_t shard, Message message) override;
  bool welcomed(uint32_t shard) const { return links_[shard].welcomed; }
  // If not, that shard has been sent nothing of a round.
  bool ever_welcomed(uint32_t shard) const { return links_[shard].ever_welcomed; }
  bool IsUp(uint32_t shard) const override;
  // Whether any shard has said that it has a keeper, when it last welcomed this worker.
  bool has_keeper() const;
  // 0 until a fixed job's shards have said.
  uint64_t roster_id() const { return roster_id_; }

  // Of the farthest shard.
  absl::Duration RoundTrip() const;
  // As in Rows.
  uint64_t rows_dealt() const { return rows_dealt_; }
  void NoteRowsDealt(uint64_t dealt) { rows_dealt_ = std::max(rows_dealt_, dealt); }

  // Returns whether `message` is a Selection, a Relay, a Chunk or a Result of the current round.
  absl::StatusOr<bool> Handle(uint32_t shard, const Message& message, absl::Time now);

  // Fails if the shard will never serve this worker.
  absl::Status TakeNews(uint32_t shard, const LinkNews& news);
  // A heartbeat to send again and again. The caller must update its round as rounds finish.
  Message Heartbeat() const;

  // Asks the shard whom it is waiting for. This is also how a restarted shard is noticed.
  void Query(uint32_t shard, bool closing = false);
  // Whether no rank can need anything more for the rounds that this one has finished.
  bool released() const { return all_finished_ >= round_ || config_.shape.world_size() == 1; }
  // When a shard last named a rank that it was waiting for.
  absl::Time needed_at() const { return needed_at_; }

  struct Delay {
    Fault fault;
    std::string text;
  };
  // Why the shard has not finished the round, as far as is known. It counts as silent if it has
  // said nothing since `recently`.
  Delay Explain(uint32_t shard, absl::Time recently) const;
  // "shard 1 (host:port)".
  std::string Name(uint32_t shard) const;

  // Tells the shards that this rank is gone for good.
  void Leave(const absl::Status& reason);

 private:
  struct Link {
    uint32_t attempt = 0;
    bool welcomed = false;
    bool ever_welcomed = false;
    bool has_keeper = false;
    // What was sent in this round and the one before, to be resent: a slower rank may need a
    // restarted shard to redo the earlier round.
    std::vector<Message> kept;
    absl::Time heard = absl::InfinitePast();
    wire::Waiting waiting;
    LinkNews news;
  };

  // Blames the shard and, if it is embedded, the rank in which it runs.
  Fault FaultOfShard(Cause cause, uint32_t shard) const;
  void Stamp(Message& message) const;
  void Emit(uint32_t shard, Message message);
  void SayHello(uint32_t shard);
  absl::Status AcceptWelcome(uint32_t shard, const wire::Welcome& welcome);

  const Config& config_;
  const uint64_t incarnation_;
  const uint32_t roster_tag_;
  uint64_t roster_id_;
  uint64_t round_;
  uint64_t step_ = 0;
  uint64_t all_finished_;
  uint64_t rows_dealt_;
  absl::Time needed_at_ = absl::InfinitePast();
  Payload spec_;
  std::vector<Link> links_;
  std::vector<Outgoing>& outbox_;
};

}  // namespace thresher
