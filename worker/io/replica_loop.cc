#include "worker/io/replica_loop.h"

#include "absl/strings/str_join.h"
#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr uint64_t kStepsBetweenChecks = 99;

std::string NameStrays(const wire::Standing& all) {
  const auto unlisted = static_cast<int>(all.num_strays()) - all.strays_size();
  return absl::StrCat(all.num_strays() == 1 ? "rank " : "ranks ", absl::StrJoin(all.strays(), ", "),
                      unlisted > 0 ? absl::StrFormat(" and %d more", unlisted) : "");
}

absl::Status CheckEqual(const wire::Standing& all, bool sends_gradients) {
  if (all.strays().empty()) return absl::OkStatus();
  const char* const advice =
      sends_gradients ? "every rank needs the same checkpoint, and the same optimizer state and "
                        "rounding, or else check_replicas turned off"
                      : "load every rank's state from the same checkpoint";
  return BlameRank(Precondition("the replicas have drifted apart: the %s of %s differ from those "
                                "of rank %d; %s",
                                sends_gradients ? "weights" : "shared weights", NameStrays(all),
                                all.typical(), advice),
                   Cause::kMismatch, all.strays(0));
}

std::string PackBits(const std::vector<bool>& bits) {
  std::string bytes;
  for (size_t i = 0; i < bits.size(); ++i) {
    if (!bits[i]) continue;
    bytes.resize(i / 8 + 1);
    bytes.back() = static_cast<char>(bytes.back() | 1 << i % 8);
  }
  return bytes;
}

void UnpackBits(const std::string& bytes, std::vector<bool>& bits) {
  for (size_t i = 0; i < bits.size(); ++i) {
    bits[i] = i / 8 < bytes.size() && (static_cast<uint8_t>(bytes[i / 8]) >> i % 8 & 1) != 0;
  }
}

absl::Status PushGradients(Worker& worker, std::span<const Buffer> gradients,
                           const GradientNotes& notes) {
  THRESHER_RETURN_IF_ERROR(worker.SetLossScale(notes.loss_scale));
  if (notes.norm) THRESHER_RETURN_IF_ERROR(worker.SetGradientNorm(*notes.norm));
  for (size_t tensor = 0; tensor < notes.unused.size(); ++tensor) {
    if (notes.unused[tensor]) THRESHER_RETURN_IF_ERROR(worker.MarkUnused(tensor));
  }
  return worker.PushAll(gradients);
}

absl::Status CheckDevice(std::span<const Buffer> gradients, std::optional<int> device) {
  for (const Buffer& buffer : gradients) {
    if (buffer.size == 0 || buffer.cuda_device == device) continue;
    return Invalid("a gradient is %s and the weights are %s", DescribeDevice(buffer.cuda_device),
                   DescribeDevice(device));
  }
  return absl::OkStatus();
}

}  // namespace

ReplicaLoop::ReplicaLoop(std::unique_ptr<Worker> worker, std::unique_ptr<SharedWeights> weights,
                         const ReplicaOptions& options, Log log)
    : log_(std::move(log)),
      check_replicas_(options.check_replicas),
      starts_later_(options.starts_later),
      notes_(options.notes),
      weights_(std::move(weights)),
      driver_(std::move(worker)) {
  if (options.elastic) joiner_.emplace(driver_, *weights_, options.handover, log_);
}

int ReplicaLoop::workers() const {
  return joiner_ ? joiner_->workers() : static_cast<int>(config().shape.world_size());
}

int ReplicaLoop::member() const {
  return joiner_ ? joiner_->member() : static_cast<int>(config().rank);
}

absl::Status ReplicaLoop::Enter() {
  if (!joiner_ && !starts_later_) return Restart();
  if (!joiner_) return Check(WithWeights([](SharedWeights& weights) { return weights.Adopt(); }));
  const Joiner::Jump jump = joiner_->Enter();
  if (jump.ok() && *jump) Jump(**jump);
  return Check(jump.status());
}

absl::StatusOr<StepStats> ReplicaLoop::BeforeStep(std::span<const Buffer> gradients,
                                                  GradientNotes& notes) {
  THRESHER_RETURN_IF_ERROR(CheckTraining());
  if (!options().sends_gradients())
    return Precondition("this replica sends updates, not gradients");
  if (notes.settings.size() > kMaxSettingsBytes) {
    return Invalid("the settings have %d bytes; the limit is %d", notes.settings.size(),
                   kMaxSettingsBytes);
  }
  if (joiner_ && joiner_->unsettled()) THRESHER_RETURN_IF_ERROR(Check(joiner_->Settle()));
  wire::Standing own;
  THRESHER_RETURN_IF_ERROR(AddNotes(own));
  const auto seal = [&](Worker& worker) -> absl::Status {
    THRESHER_RETURN_IF_ERROR(CheckDevice(gradients, worker.carried().device()));
    own.set_steps(step_);
    own.set_unused(PackBits(notes.unused));
    own.set_settings(notes.settings);
    if (check_replicas_ && unchecked_steps_ == 0) {
      THRESHER_ASSIGN_OR_RETURN(const uint64_t fingerprint, weights_->FingerprintOfWeights());
      own.set_fingerprint(fingerprint);
    }
    absl::Status status = PushGradients(worker, gradients, notes);
    for (size_t i = 0; worker.needs_weights() && i < config().layout.tensors().size(); ++i) {
      if (status.ok()) status = worker.PushWeights({&i, 1}, weights_->buffer(i));
    }
    worker.SetStanding(std::move(own));
    if (status.ok()) status = worker.Seal();
    if (!status.ok()) worker.CancelStep().IgnoreError();
    return status;
  };
  THRESHER_RETURN_IF_ERROR(driver_.With(seal, Stopwatch::kSelect));
  BeginTraining();
  started_ = averaged_ = true;
  // An elastic job's workers have begun at different steps.
  unchecked_steps_ = ((joiner_ ? step_ : unchecked_steps_) + 1) % kStepsBetweenChecks;
  mark_ = {step_};
  while (started_) THRESHER_RETURN_IF_ERROR(Check(AwaitExchange()));
  // The others can have ended the job in this round, while this worker was dropped.
  if (all_.finished()) return *stats_;
  THRESHER_RETURN_IF_ERROR(Check(ReadNotes()));
  UnpackBits(all_.unused(), notes.unused);
  notes.settings = all_.settings();
  return *stats_;
}

absl::StatusOr<Replica::Outcome> ReplicaLoop::AfterStep() {
  THRESHER_RETURN_IF_ERROR(CheckTraining());
  if (options().sends_gradients() && !std::exchange(averaged_, false)) {
    return Precondition("this replica sends gradients, and has had none for this step");
  }
  // The step may have begun from stale weights, and is then dropped.
  if (joiner_ && joiner_->unsettled()) THRESHER_RETURN_IF_ERROR(Check(joiner_->Settle()));
  BeginTraining();
  mark_ = {step_++, due_};
  jumped_ = false;
  Replica::Outcome outcome = Replica::Outcome::kNothing;
  if (options().sends_gradients()) return outcome;
  if (joiner_) THRESHER_RETURN_IF_ERROR(Check(joiner_->ServeIfAlone(mark_)));
  do {
    // A jump goes to the beginning of the donor's step, and the program is at the end of its own.
    step_ = mark_.step + 1;
    const absl::StatusOr<Replica::Outcome> next = Advance();
    THRESHER_RETURN_IF_ERROR(Check(next.status()));
    outcome = std::max(outcome, *next);
  } while (step_ == mark_.step);
  return outcome;
}

void ReplicaLoop::Close() {
  driver_.Close();
  failure_.Update(Precondition("the replica is closed"));
}

absl::StatusOr<ReplicaState> ReplicaLoop::SaveState(Checkpoint::Kind kind) {
  THRESHER_ASSIGN_OR_RETURN(ReplicaState state, driver_.With([&](Worker& worker) {
    return Checkpoint{config(), worker.carried(), *weights_}.Save(kind);
  }));
  state.step = step_;
  state.due = kind == Checkpoint::Kind::kPortable ? 0 : due_;
  return state;
}

absl::StatusOr<std::vector<float>> ReplicaLoop::SaveArray(size_t tensor,
                                                          ReplicaState::Array array) {
  return driver_.With([&](Worker& worker) {
    return Checkpoint{config(), worker.carried(), *weights_}.SaveArray(tensor, array);
  });
}

absl::Status ReplicaLoop::LoadState(const ReplicaState& state) {
  THRESHER_RETURN_IF_ERROR(CheckTraining());
  const auto checkpoint = [&](Worker& worker) {
    return Checkpoint{config(), worker.carried(), *weights_};
  };
  THRESHER_RETURN_IF_ERROR(
      WithContext(driver_.With([&](Worker& worker) { return checkpoint(worker).Check(state); }),
                  "cannot load the state"));
  if (joiner_ && !at_rest_) {
    return Precondition(
        "an elastic job never goes back, so a state is loaded before the first step");
  }
  if (joiner_ && joiner_->Supersedes(state.step)) {
    log_.Info(absl::StrFormat("job %s is at step %d, so the state of step %d is not used",
                              Quote(config().job), step_, state.step));
    return Check(joiner_->NoteSuperseded());
  }
  if (started_) THRESHER_RETURN_IF_ERROR(Check(AwaitExchange()));
  // Without a delay, what was under way goes with the next exchange.
  const bool under_way = state.due != 0 && options().delay() > 0;
  const auto load = [&](Worker& worker) {
    absl::Status status = checkpoint(worker).Load(state, under_way);
    if (status.ok() && joiner_) joiner_->NoteLoaded(worker, state);
    return status;
  };
  THRESHER_RETURN_IF_ERROR(Check(driver_.With(load)));
  step_ = state.step;
  jumped_ = false;
  due_ = under_way ? std::min(state.due, step_ + options().delay()) : 0;
  unchecked_steps_ = 0;
  averaged_ = false;
  return absl::OkStatus();
}

absl::Status ReplicaLoop::CheckTraining() const {
  if (finished_) return Precondition("the replica has finished; to train on, make a new one");
  THRESHER_RETURN_IF_ERROR(failure_);
  if (syncing_ && syncing_->begun) return Precondition("a sync has been begun; end it first");
  if (weights_->shown()) return Precondition("the shared weights are being shown");
  return absl::OkStatus();
}

absl::Status ReplicaLoop::Check(const absl::Status& status) {
  if (status.ok() || !failure_.ok()) return failure_;
  return failure_ = driver_.With([&](Worker& worker) { return worker.Check(status); });
}

void ReplicaLoop::BeginTraining() {
  at_rest_ = false;
  if (joiner_) joiner_->BeginTraining();
}

absl::StatusOr<Replica::Outcome> ReplicaLoop::Advance() {
  using enum Replica::Outcome;
  Replica::Outcome outcome = kNothing;
  THRESHER_RETURN_IF_ERROR(ResumeExchange());
  if (due_ != 0 && step_ >= due_) {
    THRESHER_RETURN_IF_ERROR(AwaitExchange());
    THRESHER_RETURN_IF_ERROR(ReadNotes());
    outcome = kMoved;
  }
  if (step_ == mark_.step || due_ != 0 || step_ % options().every() != 0) return outcome;
  THRESHER_ASSIGN_OR_RETURN(const bool finite, Absorb());
  THRESHER_RETURN_IF_ERROR(StartExchangeOfSteps());
  due_ = step_ + options().delay();
  outcome = std::max(outcome, kStarted);
  if (due_ == step_) {
    THRESHER_RETURN_IF_ERROR(AwaitExchange());
    THRESHER_RETURN_IF_ERROR(ReadNotes());
    outcome = kMoved;
  }
  return finite ? outcome : kReverted;
}

absl::Status ReplicaLoop::ResumeExchange() {
  if (due_ == 0 || started_) return absl::OkStatus();
  if (!weights_->absorbed()) THRESHER_RETURN_IF_ERROR(Absorb().status());
  return StartExchangeOfSteps();
}

absl::StatusOr<bool> ReplicaLoop::Absorb() {
  absl::StatusOr<bool> finite =
      WithWeights([](SharedWeights& weights) { return weights.Absorb(); });
  if (finite.ok() && !*finite) {
    log_.Warn(absl::StrFormat(
        "job %s, step %d: the weights of rank %d hold Inf or NaN, so it has gone back to the "
        "shared weights",
        Quote(config().job), step_, member()));
  }
  return finite;
}

absl::Status ReplicaLoop::AddNotes(wire::Standing& own) {
  if (hashes_left_ > 0 && notes_.hash_batches) {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t hash, notes_.hash_batches());
    own.set_batch_hash(hash);
  }
  if (hashes_left_ > 0 && !options().sends_gradients()) {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t hash, WithWeights([](SharedWeights& weights) {
                                return weights.FingerprintOfWeights();
                              }));
    own.set_change_hash(hash == weights_->fingerprint() ? 0 : hash);
  }
  if (!notes_.write) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(
      const std::optional<Note> note,
      notes_.write(driver_.With([](Worker& worker) { return worker.carried().progress().step; })));
  if (!note) return absl::OkStatus();
  if (const size_t size = sizeof(float) * note->values.size() + note->data.size();
      size > kMaxNoteBytes) {
    return Invalid("a note has %d bytes; the limit is %d", size, kMaxNoteBytes);
  }
  wire::Note& sent = *own.mutable_note();
  sent.set_topic(note->topic);
  sent.mutable_values()->Add(note->values.begin(), note->values.end());
  sent.set_data(note->data);
  return absl::OkStatus();
}

absl::Status ReplicaLoop::ReadNotes() {
  if (hashes_left_ > 0 && all_.twins_size() == 2) {
    hashes_left_ = 0;
    if (config().slice == 0) {
      log_.Warn(absl::StrFormat(
          "job %s: workers %d and %d train on the same batches, so the second adds nothing; give "
          "each its own data or seed, by the replica's `member`",
          Quote(config().job), all_.twins(0), all_.twins(1)));
    }
  }
  hashes_left_ = std::max(0, hashes_left_ - 1);
  if (!notes_.read || !all_.has_note()) return absl::OkStatus();
  const wire::Note& note = all_.note();
  return notes_.read({note.topic(), {note.values().begin(), note.values().end()}, note.data()});
}

absl::Status ReplicaLoop::StartExchangeOfSteps() {
  wire::Standing own;
  if (!jumped_) THRESHER_RETURN_IF_ERROR(AddNotes(own));
  return StartExchange(std::move(own), /*idle=*/jumped_);
}

absl::Status ReplicaLoop::StartExchange(wire::Standing own, bool idle) {
  own.set_steps(step_);
  if (!options().sends_gradients()) own.set_fingerprint(weights_->fingerprint());
  started_ = true;
  return driver_.With([&](Worker& worker) {
    worker.SetStanding(std::move(own));
    Worker::Unsent unsent = weights_->unsent(worker.heard_standing());
    unsent.idle = idle;
    return worker.SealUnsent(std::move(unsent));
  });
}

absl::Status ReplicaLoop::AwaitExchange() {
  if (joiner_) {
    THRESHER_ASSIGN_OR_RETURN(const std::optional<LoopMark> jump, joiner_->AwaitResults(mark_));
    if (jump) {
      Jump(*jump);
      joiner_->BeginTraining();
      return absl::OkStatus();
    }
  }
  THRESHER_ASSIGN_OR_RETURN(const StepStats stats, driver_.Wait());
  started_ = false;
  due_ = 0;
  all_ = driver_.With([](Worker& worker) { return worker.heard_standing(); });
  stop_requested_ |= all_.asks_to_stop();
  // A round in which no rank sends anything says nothing about training.
  if (stats.workers > 0 || !stats_) stats_ = stats;
  return CheckEqual(all_, options().sends_gradients());
}

void ReplicaLoop::Jump(const LoopMark& mark) {
  all_.Clear();
  mark_ = mark;
  step_ = mark.step;
  due_ = mark.due;
  jumped_ = true;
  started_ = driver_.With([](Worker& worker) { return worker.sealed(); });
}

}  // namespace thresher
