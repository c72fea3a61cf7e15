#include "worker/worker.h"

#include <algorithm>
#include <cmath>

#include "common/faults.h"
#include "common/invariant.h"
#include "common/status.h"
#include "kernels/cpu_backend.h"
#include "kernels/norms.h"
#include "kernels/top.h"
#include "worker/methods/method.h"

namespace thresher {
namespace {

// Bounds how long a restarted shard goes unnoticed.
constexpr absl::Duration kQueryInterval = absl::Milliseconds(250);
constexpr absl::Duration kFirstWarning = absl::Seconds(5);

// Who is to blame for an error in handling a message from `shard`.
Fault FaultOfReply(const absl::Status& error, uint32_t shard) {
  const std::optional<Fault> told = AttachedFault(error);
  if (!told && !absl::IsInvalidArgument(error) && !absl::IsFailedPrecondition(error)) {
    return CauseOf(error);  // This worker's own memory or device.
  }
  Fault fault = told.value_or(Fault{Cause::kProtocol});
  const bool concerns_shard = fault.cause == Cause::kLimit || fault.cause == Cause::kKeyRefused ||
                              fault.cause == Cause::kProtocol;
  if (concerns_shard && !fault.rank && !fault.shard) fault.shard = static_cast<int>(shard);
  return fault;
}

absl::Status RosterIsOver() {
  return Blame(absl::AbortedError("the job's members have changed since its last step"),
               {Cause::kRankLost});
}

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> Worker::Create(Config config, uint64_t incarnation, Log log,
                                                       std::unique_ptr<Backend> backend) {
  if (!backend) {
    THRESHER_ASSIGN_OR_RETURN(
        backend, MakeCpuBackend(config.shape.num_grains(), config.shape.grain(), config.threads));
  }
  if (!config.meets_compression) {
    log.Warn(absl::StrFormat(
        "job %s: with only %d values, compression=%g is met without the messages' headers",
        Quote(config.job), config.shape.num_values(), config.spec.compression()));
  }
  THRESHER_ASSIGN_OR_RETURN(std::unique_ptr<Method> method, MakeMethod(config.spec));
  std::unique_ptr<Worker> worker(
      new Worker(std::move(config), *method, std::move(backend), incarnation, std::move(log)));
  if (!worker->roster_client_) {
    THRESHER_ASSIGN_OR_RETURN(worker->engine_,
                              RoundEngine::Create(worker->config_, incarnation, worker->outbox_));
  }
  worker->rows_.emplace(worker->session(), worker->config_.shape.lead_shard());
  return worker;
}

Worker::Worker(Config config, const Method& method, std::unique_ptr<Backend> backend,
               uint64_t incarnation, Log log)
    : config_(std::move(config)),
      log_(std::move(log)),
      incarnation_(incarnation),
      needs_weights_(method.needs_weights()),
      query_interval_(std::min(kQueryInterval, config_.timeout / 8)),
      carried_(config_, std::move(backend), method.FirstPlan(config_.shape)) {
  if (config_.elastic()) roster_client_.emplace(config_, incarnation, result_log_, outbox_, log_);
}

absl::Status Worker::Push(std::span<const size_t> tensors, const Buffer& buffer) {
  THRESHER_RETURN_IF_ERROR(CheckOpen());
  THRESHER_ASSIGN_OR_RETURN(const std::span<const Piece> pieces, Borrow(pushed_, tensors, buffer));
  if (pieces.empty() || scans_late()) return absl::OkStatus();
  return Check(carried_.backend().Scan({pieces, scaling_}));
}

absl::Status Worker::PushAll(std::span<const Buffer> buffers) {
  THRESHER_RETURN_IF_ERROR(CheckOpen());
  THRESHER_RETURN_IF_ERROR(Locate(buffers));
  THRESHER_RETURN_IF_ERROR(pushed_.AddAll(buffers));
  unscanned_ = true;
  return Lend(buffers);
}

absl::Status Worker::MarkUnused(size_t tensor) {
  return sealed() ? CheckOpen() : pushed_.MarkUnused(tensor);
}

absl::Status Worker::SetGradientNorm(double norm) {
  if (norm < 0) return Invalid("the gradient's norm is %g, which is negative", norm);
  THRESHER_RETURN_IF_ERROR(CheckOpen());
  given_norm_ = norm;
  return absl::OkStatus();
}

absl::Status Worker::PushWeights(std::span<const size_t> tensors, const Buffer& buffer) {
  THRESHER_RETURN_IF_ERROR(CheckOpen());
  if (!needs_weights()) return absl::OkStatus();
  const absl::Status status = Borrow(weights_, tensors, buffer).status();
  return failure_.ok() ? WithContext(status, "weights") : failure_;
}

absl::Status Worker::CancelStep() {
  if (sealed()) End(absl::CancelledError("a step that had been started was cancelled"));
  return Check(CloseStep());
}

absl::Status Worker::Start(absl::Time now) {
  if (!sealed()) THRESHER_RETURN_IF_ERROR(Seal());
  Begin(now);
  return Await(now);
}

absl::Status Worker::Seal() {
  THRESHER_RETURN_IF_ERROR(CheckOpen());
  THRESHER_RETURN_IF_ERROR(pushed_.Whole().status());
  if (needs_weights()) {
    THRESHER_RETURN_IF_ERROR(
        WithContext(weights_.Whole().status(),
                    absl::StrFormat("method %s needs the weights", config_.spec.method())));
  }
  if (config_.shape.num_slices() > 1 && !given_norm_) {
    return Precondition("this client has one slice of a gradient, and lacks the norm of the whole");
  }
  stage_ = Stage::kSealed;
  return absl::OkStatus();
}

void Worker::Begin(absl::Time now) {
  if (ended() || stage_ != Stage::kSealed) return;
  next_query_ = now + query_interval_;
  if (!Check(Prepare()).ok()) return;
  if (!roster_client_ && !Check(Attempt()).ok()) return;
  stage_ = Stage::kBegun;
  if (!roster_client_ || !Check(AttemptInRoster()).ok() || unsent_) return;
  if (engine_ && engine_->in_round()) return;
  // The step may yet be committed from a record, or saved.
  Backend& backend = carried_.backend();
  absl::Status status = backend.BeginScan({});
  if (status.ok()) status = backend.Scan(input_.gradient);
  const absl::StatusOr<ScanResult> scan = status.ok() ? backend.FinishScan() : status;
  finite_ = Check(scan.status()).ok() && scan->finite && !input_.spoilt;
}

absl::Status Worker::Await(absl::Time now) {
  if (ended()) return CancelStep();
  awaited_ = true;
  StartClock(now);
  return absl::OkStatus();
}

void Worker::Handle(uint32_t shard, const absl::StatusOr<Message>& message, absl::Time now) {
  if (!failure_.ok()) return;
  if (const absl::Status error = Dispatch(shard, message, now); !error.ok()) {
    End(Blame(WithContext(error, session().Name(shard)), FaultOfReply(error, shard)));
  }
}

void Worker::TakeNews(uint32_t shard, const LinkNews& news) {
  if (ended()) return;
  absl::Status error = session().TakeNews(shard, news);
  // Only the first is told of a key that is refused, since an engine's session is always new.
  if (roster_client_ && engine_) engine_->session().TakeNews(shard, news).IgnoreError();
  if (!error.ok()) End(WithContext(error, session().Name(shard)));
}

void Worker::Close(absl::Time now) {
  if (roster_client_) roster_client_->Amend().set_syncing(false);
  if (roster_client_ && sealed() && !ended()) {
    // The others redo the step, or fetch its record.
    roster_client_->StandBy();
    Check(FollowRoster()).IgnoreError();
    CloseStep().IgnoreError();
  }
  Begin(now);
  if (!sealed() || ended()) CancelStep().IgnoreError();
  closing_ = awaited_ = true;
  started_ = next_query_ = now;
  Tick(now);
}

absl::Status Worker::NoteFailure(const std::string& reason) {
  farewell_.Update(absl::AbortedError(reason.empty() ? "no reason was given" : reason));
  return absl::OkStatus();
}

void Worker::TickClosing(absl::Time now) {
  if (sealed() && !exchanging()) {
    engine_->EndRound();
    CloseStep().IgnoreError();
  }
  // A rank that has yet to begin this rank's open step may never do so.
  const absl::Time needed =
      sealed() || !engine_ ? progressed_ : std::max(progressed_, engine_->session().needed_at());
  const absl::Time deadline =
      std::min(std::max(started_, needed) + config_.close_timeout, started_ + config_.timeout);
  const bool released =
      roster_client_ ? IsReleasedFromRosters() : !sealed() && session().released();
  if (released || now >= deadline) return End(absl::OkStatus());
  if (now < next_query_) return;
  // Ranks mostly close within moments of each other.
  next_query_ = now + std::min(absl::Milliseconds(2) + (now - started_) / 4, query_interval_);
  for (uint32_t shard = 0; engine_ && shard < config_.servers.size(); ++shard) {
    engine_->session().Query(shard, /*closing=*/!sealed());
  }
}

void Worker::Attend(absl::Time now) {
  if (ended()) return;
  if (engine_) engine_->NoteTime(now);
  rows_->Tick(now);
  donor_.Expire(now);
  if (roster_client_) AttendToRoster(now);
}

void Worker::Tick(absl::Time now) {
  ticked_ = now;
  if (roster_client_ && !closing_ && !ended()) Check(AttemptInRoster()).IgnoreError();
  Attend(now);
  if (!waiting()) return;
  if (closing_) return TickClosing(now);
  if (now >= deadline_) {
    const auto [fault, text] = ExplainDelay(now);
    return End(Blame(absl::DeadlineExceededError(absl::StrCat(
                         "timed out after ", absl::FormatDuration(config_.timeout), ": ", text)),
                     fault));
  }
  if (now >= next_warning_) {
    const absl::Duration waited = now - started_;
    const std::string who = roster_client_ ? "this worker" : absl::StrCat("rank ", config_.rank);
    log_.Warn(absl::StrFormat("%s: %s has waited %.1fs: %s", Where(), who,
                              absl::ToDoubleSeconds(waited), ExplainDelay(now).text));
    next_warning_ = now + 2 * waited;
  }
  if (now < next_query_) return;
  next_query_ = now + query_interval_;
  // Also shards that are done: one that has restarted since may be needed by a slower rank.
  for (uint32_t shard = 0; engine_ && shard < config_.servers.size(); ++shard) {
    engine_->session().Query(shard);
  }
}

absl::Time Worker::next_tick() const {
  return std::min(
      {next_query_, deadline_, roster_client_ ? roster_client_->next_tick() : deadline_});
}

absl::StatusOr<StepStats> Worker::Finish(double* residual_norm) {
  THRESHER_RETURN_IF_ERROR(failure_);
  THRESHER_ASSERT(stage_ == Stage::kBegun);
  const bool live = engine_ && engine_->in_round();
  if (live) joint_status_ = engine_->joint_status();
  link_load_ = live ? engine_->link_load() : LinkLoad();
  absl::StatusOr<StepStats> stats =
      live ? engine_->exchange().Commit(carried_.progress()) : CommitRecord();
  THRESHER_RETURN_IF_ERROR(Check(stats.status()));
  stats->gradient_norm = gradient_norm_;
  session().NoteRowsDealt(joint_status_.rows_dealt());
  if (const float next = joint_status_.pacing().density(); next > 0) {
    carried_.progress().density = next;
  }
  if (residual_norm != nullptr && !stats->skipped && !input_.idle) {
    // The step is committed, and must not be lost for the sake of a metric.
    *residual_norm = ResidualNorm(carried_.backend(), input_.gradient).value_or(*residual_norm);
  }
  if (live) engine_->EndRound();
  if (roster_client_) {
    last_roster_ = live ? engine_->roster() : 0;
    roster_client_->Commit(carried_.progress().assignment.threshold, donor_.InDemand(ticked_));
    carried_.progress().step = result_log_.committed().step;
  } else if (result_log_.committed().history != 0) {
    result_log_.Pass(session().roster_id(), stats->skipped, joint_status_.steps());
  }
  if (!unsent_ || !unsent_->deferred) NoteApplied();
  THRESHER_RETURN_IF_ERROR(Check(CloseStep()));
  return stats;
}

void Worker::End(const absl::Status& reason) {
  if (!failure_.ok()) return;
  session().Leave(reason.ok() ? farewell_ : reason);
  failure_ = reason.ok() ? Precondition("the client is closed") : WithContext(reason, Where());
  // A program that is computing may yet save the started gradient with its state.
  if (!sealed() || awaited_) CloseStep().IgnoreError();
}

absl::Status Worker::SetLossScale(double scale) {
  if (!(scale >= 0x1p-126 && scale <= kLargest<float>)) {
    return Invalid("the loss scale is %g; expected a normal, positive float32", scale);
  }
  THRESHER_RETURN_IF_ERROR(CarriedStateBetweenSteps().status());
  scaling_ = {static_cast<float>(1 / scale), static_cast<float>(scale)};
  return absl::OkStatus();
}

absl::StatusOr<CarriedState*> Worker::CarriedStateBetweenSteps() {
  if (pushed_.empty() && weights_.empty()) return &carried_;
  return Precondition("a step is open; finish or cancel it first");
}

absl::StatusOr<std::vector<float>> Worker::Residual(size_t tensor) {
  THRESHER_ASSIGN_OR_RETURN(const Gradient unsent, UnsentGradient());
  return carried_.Residual(tensor, unsent);
}

absl::StatusOr<ClientState> Worker::SaveState() {
  THRESHER_ASSIGN_OR_RETURN(const Gradient unsent, UnsentGradient());
  return carried_.Save(unsent);
}

absl::Status Worker::LoadState(const ClientState& state) {
  THRESHER_RETURN_IF_ERROR(CarriedStateBetweenSteps().status());
  THRESHER_RETURN_IF_ERROR(carried_.Load(state));
  if (!roster_client_) return absl::OkStatus();
  const bool member = !roster_client_->adrift();
  Reposition(Position::Loaded(state.step, 0));
  if (member) roster_client_->AskToJoin(RosterClient::Terms::kAnywhere);
  return absl::OkStatus();
}

void Worker::SetTrainingStep(uint64_t step) {
  training_step_ = step;
  if (roster_client_) roster_client_->SetTrainingStep(step);
}

void Worker::NoteNewWeights(std::optional<uint64_t> steps) {
  const uint64_t history = Mix(session().roster_id() ^ round()) | 1;
  result_log_.Reset(
      steps ? Position{round(), carried_.progress().step, history, session().roster_id(), *steps}
            : Position());
}

void Worker::SetReplicaStatus(wire::ReplicaStatus own, wire::Effort effort) {
  own.set_rows_dealt(session().rows_dealt());
  replica_status_ = std::move(own);
  effort_ = std::move(effort);
}

absl::Status Worker::SealUnsent(Unsent unsent) {
  THRESHER_RETURN_IF_ERROR(CheckOpen());
  unsent_ = std::move(unsent);
  stage_ = Stage::kSealed;
  return absl::OkStatus();
}

absl::Status Worker::StartCollective(std::vector<Message> collectives, absl::Time now) {
  THRESHER_RETURN_IF_ERROR(CheckOpen());
  if (!engine_ || engine_->roster() != last_roster_) return RosterIsOver();
  next_query_ = now + query_interval_;
  engine_->StartCollective(std::move(collectives));
  collective_ = true;
  stage_ = Stage::kBegun;
  return Await(now);
}

absl::StatusOr<std::vector<Message>> Worker::FinishCollective() {
  THRESHER_RETURN_IF_ERROR(failure_);
  absl::StatusOr<std::vector<Message>> results = RosterIsOver();
  if (engine_ && engine_->in_round()) {
    results = engine_->TakeCollectiveResults();
    engine_->EndRound();
  }
  THRESHER_RETURN_IF_ERROR(Check(CloseStep()));
  return results;
}

absl::StatusOr<Gradient> Worker::UnsentGradient() {
  // One with Inf or NaN will be skipped.
  if (stage_ == Stage::kBegun) return finite_ ? input_.gradient : Gradient();
  THRESHER_RETURN_IF_ERROR(sealed() ? failure_ : CarriedStateBetweenSteps().status());
  return Gradient();
}

absl::Status Worker::CheckOpen() const {
  if (ended() || !sealed()) return failure_;
  return Precondition("an exchange has been started; wait for it first");
}

absl::Status Worker::Dispatch(uint32_t shard, const absl::StatusOr<Message>& message,
                              absl::Time now) {
  THRESHER_RETURN_IF_ERROR(message.status());
  if (message->header.has_rows()) return rows_->Take(message->header.rows());
  if (message->header.has_fetch() &&
      message->header.fetch().verdict() == wire::Fetch::VERDICT_ASKED) {
    THRESHER_ASSIGN_OR_RETURN(std::optional<Message> answer, donor_.Answer(*message, now));
    if (answer) session().Post(shard, *std::move(answer));
    return absl::OkStatus();
  }
  if (roster_client_) return DispatchElastic(shard, *message, now);
  THRESHER_ASSIGN_OR_RETURN(const bool moved, engine_->Handle(shard, *message, now));
  if (moved) progressed_ = now;
  return absl::OkStatus();
}

bool Worker::exchanging() const {
  if (stage_ != Stage::kBegun) return false;
  if (roster_client_ && !collective_) return result_log_.next() == nullptr;
  return engine_ && engine_->in_round() && !engine_->complete();
}

absl::StatusOr<std::span<const Piece>> Worker::Borrow(PushedBuffers& pushes,
                                                      std::span<const size_t> tensors,
                                                      const Buffer& buffer) {
  THRESHER_RETURN_IF_ERROR(Locate({&buffer, 1}));
  THRESHER_ASSIGN_OR_RETURN(const std::span<const Piece> pieces, pushes.Add(tensors, buffer));
  THRESHER_RETURN_IF_ERROR(Lend({&buffer, 1}));
  return pieces;
}

absl::Status Worker::Locate(std::span<const Buffer> buffers) {
  bool placed = scanning_;
  for (const Buffer& buffer : buffers) {
    if (buffer.size == 0) continue;
    if (!std::exchange(placed, true)) THRESHER_RETURN_IF_ERROR(carried_.MoveTo(buffer.cuda_device));
    if (buffer.cuda_device != carried_.device()) {
      return Invalid("this buffer is %s and the step's first is %s; a client uses one device",
                     DescribeDevice(buffer.cuda_device), DescribeDevice(carried_.device()));
    }
    THRESHER_RETURN_IF_ERROR(carried_.backend().CheckBuffer(buffer));
  }
  return absl::OkStatus();
}

absl::Status Worker::Lend(std::span<const Buffer> buffers) {
  Backend& backend = carried_.backend();
  std::optional<void*> stream;
  for (const Buffer& buffer : buffers) {
    if (buffer.size == 0 || std::exchange(stream, buffer.stream) == buffer.stream) continue;
    if (!std::exchange(scanning_, true)) {
      const ScanRule rule =
          roster_client_ ? ScanRule() : engine_->exchange().Open(carried_.progress());
      THRESHER_RETURN_IF_ERROR(Check(backend.BeginScan(rule)));
    }
    THRESHER_RETURN_IF_ERROR(Check(backend.Borrow(buffer)));
  }
  return absl::OkStatus();
}

absl::Status Worker::Prepare() {
  finite_ = true;
  if (unsent_) {
    input_ = {{unsent_->change, {}}, {unsent_->weights, {}}, false,  unsent_->apply,
              replica_status_,       unsent_->idle,          effort_};
    if (input_.idle) input_.gradient = Idle(input_.gradient);
    return absl::OkStatus();
  }
  input_ = {.gradient = {*pushed_.Whole(), scaling_},
            .weights = {needs_weights() ? *weights_.Whole() : std::span<const Piece>(), {}},
            .spoilt = !std::isfinite(given_norm_.value_or(0)),
            .replica_status = replica_status_,
            .effort = effort_};
  if (!clips()) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(
      gradient_norm_,
      given_norm_ ? *given_norm_ * scaling_.in : GradientNorm(carried_.backend(), input_.gradient));
  if (gradient_norm_ > config_.max_grad_norm) {
    input_.gradient.scaling.in =
        static_cast<float>(scaling_.in * config_.max_grad_norm / gradient_norm_);
  }
  return absl::OkStatus();
}

absl::Status Worker::Attempt() {
  Backend& backend = carried_.backend();
  Exchange& exchange = engine_->exchange();
  if (unsent_) {
    // Nothing outside the rule's range needs a check for Inf and NaN.
    THRESHER_RETURN_IF_ERROR(
        StartScanOfRange(backend, input_.gradient, exchange.Open(carried_.progress())));
  } else {
    if (scans_late())
      THRESHER_RETURN_IF_ERROR(backend.BeginScan(exchange.Open(carried_.progress())));
    if (scans_late() || unscanned_) THRESHER_RETURN_IF_ERROR(backend.Scan(input_.gradient));
  }
  THRESHER_RETURN_IF_ERROR(
      engine_->StartStep(backend, input_, carried_.progress().step, result_log_.committed()));
  finite_ = exchange.finite();
  return absl::OkStatus();
}

absl::Status Worker::CloseStep() {
  stage_ = Stage::kOpen;
  collective_ = unscanned_ = awaited_ = false;
  if (!joining_) deadline_ = next_warning_ = absl::InfiniteFuture();
  given_norm_.reset();
  unsent_.reset();
  replica_status_.reset();
  sent_in_.clear();
  pushed_.Clear();
  weights_.Clear();
  return std::exchange(scanning_, false) ? carried_.backend().GiveBack() : absl::OkStatus();
}

void Worker::StartClock(absl::Time now) {
  started_ = now;
  deadline_ = now + config_.timeout;
  next_warning_ = now + std::min(kFirstWarning, config_.timeout / 2);
}

std::string Worker::Where() {
  return absl::StrFormat("job %s, step %d", Quote(config_.job),
                         training_step_.value_or(carried_.progress().step));
}

Session::Delay Worker::ExplainDelay(absl::Time now) {
  return engine_ && engine_->in_round() ? engine_->Explain(now - 4 * query_interval_)
                                        : roster_client_->Explain();
}

absl::Status Worker::Check(const absl::Status& status) {
  if (!status.ok()) End(status);
  return failure_;
}

}  // namespace thresher
