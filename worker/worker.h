// A worker's whole logic: pushes, the exchange, its deadline and the commit.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/log.h"
#include "worker/config.h"
#include "worker/elastic/donor.h"
#include "worker/elastic/roster_client.h"
#include "worker/round/pushed_buffers.h"
#include "worker/round/round_engine.h"
#include "worker/session/row_lease.h"
#include "worker/state/carried_state.h"

namespace thresher {

// A step is: Push for each buffer, Start, then Handle and Tick while waiting(), then Finish. To
// end, call Close, then Handle and Tick while waiting(). Handle and TakeNews may also be called at
// other times. After each call, the caller sends what is in outbox(). Does no I/O and reads no
// clock.
//
// For an exchange in the background, Start comes in three parts: Seal, Begin and, when the program
// comes for the result, Await.
class Worker {
 public:
  // `incarnation` is random. Without a back end, it makes one on the host.
  static absl::StatusOr<std::unique_ptr<Worker>> Create(Config config, uint64_t incarnation,
                                                        Log log,
                                                        std::unique_ptr<Backend> backend = nullptr);

  const Config& config() const { return config_; }
  uint64_t incarnation() const { return incarnation_; }
  // What is to be sent, in order. The caller clears it.
  std::vector<Outgoing>& outbox() { return outbox_; }
  bool needs_weights() const { return needs_weights_; }
  bool selecting() const { return engine_ && engine_->exchange().method().selecting(); }
  DeviceTime TakeDeviceTime() { return carried_.backend().TakeDeviceTime(); }

  absl::Status Push(std::span<const size_t> tensors, const Buffer& buffer);
  absl::Status PushAll(std::span<const Buffer> buffers);
  absl::Status PushWeights(std::span<const size_t> tensors, const Buffer& buffer);
  absl::Status MarkUnused(size_t tensor);
  absl::Status SetGradientNorm(double norm);
  absl::Status CancelStep();

  // If a tensor is missing, the step stays open.
  absl::Status Start(absl::Time now);
  // Takes no more pushes. If a tensor is missing, the step stays open.
  absl::Status Seal();
  bool sealed() const { return stage_ != Stage::kOpen; }
  // Does the work of a sealed step up to its first messages, unless that has been done.
  void Begin(absl::Time now);
  // From now on the timeout runs, and a failure gives the buffers back.
  absl::Status Await(absl::Time now);
  bool awaited() const { return awaited_; }
  bool waiting() const { return failure_.ok() && (closing_ || joining_ || exchanging()); }
  void TakeNews(uint32_t shard, const LinkNews& news);
  void Handle(uint32_t shard, const absl::StatusOr<Message>& message, absl::Time now);
  void Tick(absl::Time now);
  absl::Time next_tick() const;
  // Commits, or returns why the worker has ended. Given `residual_norm`, takes one more pass to set
  // it, unless the step is skipped.
  absl::StatusOr<StepStats> Finish(double* residual_norm = nullptr);

  // Ends the worker once no other rank can need it: for a sealed step, or to resend to a restarted
  // shard. Commits nothing.
  void Close(absl::Time now);
  // Makes Close tell the other ranks that this one has failed. The first reason given is kept.
  absl::Status NoteFailure(const std::string& reason);
  bool ended() const { return !failure_.ok(); }
  const absl::Status& failure() const { return failure_; }

  // To be sent to every shard, a few times a second, until the worker has ended.
  Message Heartbeat() const { return session().Heartbeat(); }
  uint64_t round() const { return (engine_ ? engine_->session() : session()).round(); }

  // Ends the worker, if it has not ended yet, and tells the shards. OK means an orderly close.
  void End(const absl::Status& reason);

  absl::Status SetLossScale(double scale);
  // Fails while a step is open.
  absl::StatusOr<CarriedState*> CarriedStateBetweenSteps();
  // These fail while a step is open, unless it has begun. Its gradient then counts as unsent.
  absl::StatusOr<std::vector<float>> Residual(size_t tensor);
  absl::StatusOr<ClientState> SaveState();
  absl::Status LoadState(const ClientState& state);

  // ---- For a replica.

  CarriedState& carried() { return carried_; }
  // The optimizer's steps, which messages then name in place of the exchanges.
  void SetTrainingStep(uint64_t step);
  // Ends the worker if `status` is an error. Returns the failure, if there is one.
  absl::Status Check(const absl::Status& status);

  // These go with the open step's values.
  void SetReplicaStatus(wire::ReplicaStatus own, wire::Effort effort);
  // Of the last round. The load is empty if its results have come from another worker.
  const wire::ReplicaStatus& joint_status() const { return joint_status_; }
  const LinkLoad& link_load() const { return link_load_; }
  absl::Duration RoundTrip() const { return session().RoundTrip(); }
  RowLease& rows() { return *rows_; }

  // What it gives to followers, and in an elastic job to other workers.
  Donor& donor() { return donor_; }
  const ResultLog& result_log() const { return result_log_; }
  void NoteApplied() { result_log_.NoteApplied(); }
  // In a fixed job: the shared weights have been replaced on all workers alike, and stand for that
  // many steps. Without any, they are about to be, and it gives followers nothing until then.
  void NoteNewWeights(std::optional<uint64_t> steps);

  // A step that sends a replica's unsent change, in place of a gradient and a residual. The pieces
  // stay valid until it ends.
  struct Unsent {
    std::span<const Piece> change;
    std::span<const Piece> weights;
    Step::Apply apply;
    bool idle = false;      // It does not count in the mean.
    bool deferred = false;  // `apply` only keeps the results, and leaves the arrays as they are.
  };
  // In place of the pushes and Seal.
  absl::Status SealUnsent(Unsent unsent);

  // In place of a whole step: sends a Collective to each shard. Finish it once not waiting(). In an
  // elastic job, both fail with Aborted, and do not end the worker, once the roster of the last
  // step is over.
  absl::Status StartCollective(std::vector<Message> collectives, absl::Time now);
  absl::StatusOr<std::vector<Message>> FinishCollective();

  // With this worker's rank and the size of its roster, as they are now.
  const Config& place() const { return engine_ ? engine_->config() : config_; }

  // The part of Tick that is due between steps too. It makes no pass over the vector.
  void Attend(absl::Time now);

  // ---- For an elastic job. worker_rosters.cc has these.

  // Null unless it is one.
  RosterClient* roster_client() { return roster_client_ ? &*roster_client_ : nullptr; }
  // While it is joining the worker is waiting(), and the timeout runs.
  void SetJoining(bool joining, absl::Time now);
  bool joining() const { return joining_; }
  void Reposition(const Position& position);
  // Takes the position that follows a sync, and stays in its roster.
  void MovePastSync();
  // Drops the residual of gradients, since the job may have counted it. A step with a gradient
  // stays open, only to get its result, and any other ends.
  absl::Status Forfeit();

 private:
  enum class Stage : uint8_t { kOpen, kSealed, kBegun };

  Worker(Config config, const Method& method, std::unique_ptr<Backend> backend,
         uint64_t incarnation, Log log);

  // The one that lasts as long as the worker.
  Session& session() { return roster_client_ ? roster_client_->session() : engine_->session(); }
  const Session& session() const {
    return roster_client_ ? roster_client_->session() : engine_->session();
  }

  absl::Status Dispatch(uint32_t shard, const absl::StatusOr<Message>& message, absl::Time now);
  // Adds the buffer to `pushes`, and opens the step if it is the first. Returns its pieces.
  absl::StatusOr<std::span<const Piece>> Borrow(PushedBuffers& pushes,
                                                std::span<const size_t> tensors,
                                                const Buffer& buffer);
  // Checks the buffers' device. The first buffer of a step moves the residual there.
  absl::Status Locate(std::span<const Buffer> buffers);
  // Lends the buffers to the back end, and opens the step if they are the first.
  absl::Status Lend(std::span<const Buffer> buffers);
  // Fails unless the step can take pushes.
  absl::Status CheckOpen() const;
  absl::StatusOr<Gradient> UnsentGradient();
  bool exchanging() const;
  bool clips() const { return config_.max_grad_norm > 0; }
  // Whether what to scan for is known only once the step begins.
  bool scans_late() const { return clips() || roster_client_; }
  // Sets `input_`, with the clipping folded into the gradient's factor.
  absl::Status Prepare();
  // Scans, picks, and sends the first messages of the step.
  absl::Status Attempt();
  // Gives the buffers back.
  absl::Status CloseStep();
  void StartClock(absl::Time now);
  void TickClosing(absl::Time now);
  std::string Where();
  Session::Delay ExplainDelay(absl::Time now);

  void AttendToRoster(absl::Time now);
  // Makes the engine that of the roster.
  absl::Status FollowRoster();
  absl::Status DispatchElastic(uint32_t shard, const Message& message, absl::Time now);
  // Attempts the step, if it still needs that and the worker is in a roster where it has not.
  absl::Status AttemptInRoster();
  void TakeFirstPlan();
  absl::StatusOr<StepStats> CommitRecord();
  // Valid until the step ends.
  Gradient Idle(const Gradient& gradient);
  // For a closing worker: whether no other can need its records.
  bool IsReleasedFromRosters();

  const Config config_;
  const Log log_;
  const uint64_t incarnation_;
  const bool needs_weights_;
  const absl::Duration query_interval_;
  std::vector<Outgoing> outbox_;
  CarriedState carried_;
  ResultLog result_log_;
  Donor donor_{result_log_};
  std::unique_ptr<RoundEngine> engine_;  // Only an elastic job's may be null.
  std::optional<RosterClient> roster_client_;
  std::optional<RowLease> rows_;  // Set once there is a session.
  Scaling scaling_;
  wire::ReplicaStatus joint_status_;
  LinkLoad link_load_;
  std::optional<uint64_t> training_step_;

  // ---- The open step.
  PushedBuffers pushed_{config_.layout, /*written=*/true};
  PushedBuffers weights_{config_.layout, /*written=*/false};
  std::optional<double> given_norm_;
  std::optional<Unsent> unsent_;
  std::optional<wire::ReplicaStatus> replica_status_;
  wire::Effort effort_;
  StepInput input_;
  double gradient_norm_ = 0;
  bool finite_ = true;
  bool collective_ = false;
  bool scanning_ = false;
  bool unscanned_ = false;  // The gradient came through PushAll.
  Stage stage_ = Stage::kOpen;
  bool awaited_ = false;
  std::vector<Piece> idle_pieces_;
  std::vector<uint64_t> sent_in_;  // Rosters that have ended, and that had all of its values.
  Position attempted_at_;

  uint64_t last_roster_ = 0;   // In which the last step was committed, unless that took a record.
  uint64_t impatient_in_ = 0;  // The roster in which it has last come close to its timeout.
  bool joining_ = false;
  bool closing_ = false;
  absl::Status failure_;
  absl::Status farewell_;  // What an orderly close tells the shards.
  absl::Time started_;
  absl::Time ticked_;
  absl::Time deadline_ = absl::InfiniteFuture();
  absl::Time progressed_ = absl::InfinitePast();  // When a message last moved an exchange on.
  absl::Time next_query_;
  absl::Time next_warning_ = absl::InfiniteFuture();
};

}  // namespace thresher
