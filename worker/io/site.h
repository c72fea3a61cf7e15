// One rank of a site: its part of the vector, and how it makes a replica's calls with the others.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "thresher/replica.h"
#include "worker/config.h"
#include "worker/io/site_links.h"
#include "worker/replica/holding.h"
#include "worker/site/site_backend.h"
#include "worker/site/site_part.h"

namespace thresher {

// Only the first rank has a worker. It begins a call with Meet and ends it with Return, while the
// others wait in Follow. On those, a thread answers the first rank's passes, also between calls.
class Site {
 public:
  // What the first rank's worker is made of.
  struct Whole {
    Config config;
    std::unique_ptr<SiteBackend> backend;
  };

  // `options` outlives this. Throws zmq::error_t.
  static absl::StatusOr<std::unique_ptr<Site>> Connect(const ReplicaOptions& options);
  ~Site();

  bool is_first() const { return options_.site.rank == 0; }

  // ---- For the first rank. `call` names it, so that ranks which make different ones are told so.

  // Returns each rank's `notes`, or the first error that any has.
  absl::StatusOr<std::vector<Packet>> Meet(absl::string_view call, absl::StatusOr<Packet> notes);
  void Return(const Packet& results);
  // Within the first call. Every rank's notes are from SiteParts::Describe.
  absl::StatusOr<Whole> LayOut(std::vector<Packet>& notes);
  // The options, with functions that every rank runs.
  ReplicaOptions OptionsForAll();
  // Has every rank call its `load_values`.
  absl::Status LoadValues(const Sharing& sharing);
  // For each of a rank's tensors, its place among the whole ones.
  const std::vector<uint32_t>& places(size_t rank) const { return parts_.places(rank); }

  // ---- For the others.

  absl::StatusOr<Packet> Follow(absl::string_view call, const absl::StatusOr<Packet>& notes);

  // ---- For all.

  // Before the first call: this rank's own, which stay valid until that is over.
  void SetWeights(const std::vector<Weights>& weights) { weights_ = &weights; }
  // For the length of a call that loads them.
  void SetState(const ReplicaState* state) { state_ = state; }
  const std::vector<uint32_t>& own_places() const { return own_places_; }
  // Returns call(holding, part). Meanwhile no pass is under way, if on the first rank the caller
  // has the worker's lock.
  template <typename Call>
  auto WithPart(Call call) {
    const std::scoped_lock lock(mutex_);
    return call(*holding_, *part_);
  }
  // The others go on answering until the first rank has left the job, for a few seconds at most.
  void NoteClosed();
  void NoteFailure(const std::string& reason);

 private:
  // What the first rank sends during a call. The others answer all but the first two with a status.
  enum class Order : uint8_t {
    kReturn,
    kClosed,
    kLayOut,
    kLoadValues,
    kSave,
    kFingerprints,
    kReadTensor,
    kLoad,
    kWriteTensor,
    kDescribe,
    kWriteNote,
    kReadNote,
  };

  Site(const ReplicaOptions& options, std::unique_ptr<SiteLinks> links)
      : options_(options), links_(std::move(links)) {}

  // In the program's functions the other ranks may be waiting for this one, so a failure there ends
  // its call at once. One in making a snapshot only sends the asker to another worker.
  static bool IsFatal(Order order) {
    using enum Order;
    return order == kLoad || order == kWriteTensor || order == kDescribe || order == kWriteNote ||
           order == kReadNote;
  }

  uint32_t size() const { return static_cast<uint32_t>(options_.site.size); }
  // Gives the others order(rank), and returns own(), unless one of them fails.
  template <typename Own>
  auto WithOthers(absl::FunctionRef<Packet(uint32_t)> order, Own own) -> decltype(own());
  absl::Status Obey(Order order, Packet& arguments);
  absl::Status MakePart(Packet& arguments);
  absl::StatusOr<std::vector<Packet>> Ask(absl::FunctionRef<const Packet&(uint32_t)> request);
  void AnswerPasses();
  absl::Status CheckInterrupt() const;

  const ReplicaOptions& options_;
  const std::unique_ptr<SiteLinks> links_;
  const std::vector<Weights>* weights_ = nullptr;
  const ReplicaState* state_ = nullptr;
  SiteParts parts_;
  std::vector<uint32_t> own_places_;
  uint64_t num_calls_ = 0;
  bool first_has_closed_ = false;
  bool has_failed_ = false;

  std::mutex mutex_;
  std::optional<SitePart> part_;
  std::optional<Holding> holding_;
  // The program's thread and the one that answers take turns at the weights, as the first rank's
  // messages say. Each counts this up around those, which orders their accesses to memory too.
  std::atomic<uint64_t> handoffs_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread answering_;
};

}  // namespace thresher
