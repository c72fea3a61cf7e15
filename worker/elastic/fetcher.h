// Questions to other workers, a keeper or a shard, each asked until it has an answer.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "worker/session/poster.h"

namespace thresher {

struct Request {
  bool open() const { return answer.verdict() == wire::Fetch::VERDICT_ASKED; }
  bool given() const { return answer.verdict() == wire::Fetch::VERDICT_GIVEN; }

  wire::Fetch question;
  Payload note;
  // GIVEN, or GONE once nobody who could answer is left.
  wire::Fetch answer = {};
  Payload bytes = {};
};

// Spreads them over the donors and the shards. Its window grows until answers begin to queue, so it
// fills the asker's link and holds no round up for long. Does no I/O and reads no clock.
class Fetcher {
 public:
  // `session` outlives this.
  Fetcher(Poster& session, uint32_t num_shards) : session_(session), num_shards_(num_shards) {}

  // For the question's `worker`, or any donor if that is 0. It is forgotten with the last pointer.
  std::shared_ptr<const Request> Ask(wire::Fetch question, Payload note = {});
  bool HasRoom() const { return static_cast<double>(open_.size()) < window_; }
  // How long answers may queue on their way. That also delays all else that the asker receives.
  void set_queueing(absl::Duration queueing) { queueing_ = queueing; }
  // Sends a message that has no answer, once.
  void Tell(wire::Fetch message);

  // Returns whether it has brought any bytes.
  bool TakeAnswer(const Message& answer, absl::Time now);
  // Asks again what went through a shard that has since lost the connection.
  void Resend(uint32_t shard);
  // The keeper, if there is one, gets only the questions that name it.
  void Tick(std::span<const uint64_t> donors, uint64_t keeper, absl::Time now);
  uint64_t fetched_bytes() const { return fetched_bytes_; }
  absl::Time next_tick() const { return next_tick_; }

 private:
  struct Entry {
    std::weak_ptr<Request> request;
    uint64_t donor = 0;  // Whom it is with, if anyone.
    uint32_t shard = 0;
    int tries = 0;
    absl::Time sent_at = {};
    absl::Time due = absl::InfinitePast();
    std::set<uint64_t> refused = {};
  };

  // Returns false if nobody is left to ask.
  bool Send(uint64_t ticket, Entry& entry, const Request& request, std::span<const uint64_t> donors,
            absl::Time now);
  uint64_t LeastBusy(std::span<const uint64_t> donors, const std::set<uint64_t>& refused) const;
  // Nothing if no shard knows this worker.
  std::optional<uint32_t> NextShard();
  // How long to wait for an answer before asking again.
  absl::Duration Patience() const;
  void NoteDelay(absl::Duration delay);

  Poster& session_;
  const uint32_t num_shards_;
  std::map<uint64_t, Entry> open_;  // By ticket.
  std::set<uint64_t> unresponsive_;
  uint64_t keeper_ = 0;
  uint64_t fetched_bytes_ = 0;
  uint64_t last_ticket_ = 0;
  uint32_t last_shard_ = 0;
  double window_ = 4;
  absl::Duration queueing_ = absl::Milliseconds(100);
  absl::Duration least_delay_ = absl::InfiniteDuration();
  absl::Duration usual_delay_;
  absl::Time given_at_ = absl::InfinitePast();  // When the last bytes came.
  absl::Time next_tick_ = absl::InfiniteFuture();
};

}  // namespace thresher
