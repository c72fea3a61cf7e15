#include "tests/support/replica_program.h"

#include "common/invariant.h"
#include "worker/replica/options.h"

namespace thresher::test {
namespace {

constexpr size_t kSize = 48;

}  // namespace

ReplicaProgram::ReplicaProgram(Network& network, Script script)
    : network_(network), script_(std::move(script)), weights_(kSize, script_.origin) {
  ReplicaOptions& options = script_.options;
  options.servers = network.servers();
  options.handover.save = [this](Handover::Part, absl::string_view) {
    return absl::StrCat(schedule_, " ", BitsOf(buffer_));
  };
  options.handover.load = [this](Handover::Part, absl::string_view text) {
    const std::string own(text);
    size_t end = 0;
    schedule_ = std::stoull(own, &end);
    buffer_ = std::bit_cast<float>(static_cast<uint32_t>(std::stoul(own.substr(end))));
    return absl::OkStatus();
  };
  const std::vector<Buffer> buffers = {Buffer::Of(weights_)};
  Config config = ReplicaConfig(options, {{"w", buffers[0]}}).value();
  config.precedence += static_cast<uint64_t>(script_.origin);
  number_ = network.AddWorker(std::move(config), script_.incarnation);
  machine_ = std::make_unique<ReplicaMachine>(
      worker(), SharedWeights::Create(worker().config(), worker().carried(), buffers).value(),
      options, network.log());
  holding_.emplace(worker().carried().backend(), worker().config().layout);
  holding_->Bind(buffers).IgnoreError();
}

std::span<const float> ReplicaProgram::shared_weights() {
  const float* shared = machine_->weights().sharing().shared;
  return {shared != nullptr ? shared : weights_.data(), kSize};
}

bool ReplicaProgram::CanGoOn() {
  if (stage_ == Stage::kClosing) return worker().ended();
  return stage_ != Stage::kOver && !blocked_;
}

void ReplicaProgram::GoOn() {
  using enum ReplicaMachine::Work;
  if (stage_ == Stage::kClosing) {
    stage_ = Stage::kOver;
    return;
  }
  if (!machine_->busy()) return BeginNextCall();
  const absl::Time now = network_.now();
  ReplicaMachine::Work work = kGoOn;
  // Messages can come between any two of these in a real worker, and here do so now and then.
  for (int left = 1 + static_cast<int>(network_.random()() % 8); left > 0 && work == kGoOn;
       --left) {
    work = machine_->Advance(now);
    worker().Attend(now);
  }
  if (work == kCommit) machine_->TakeCommit(worker().Finish());
  if (work == kSave) machine_->Save();
  if (work == kNone) worker().Begin(now);  // In the background.
  pacer_blocked_ = false;
  blocked_ = work == kWait;
  if (blocked_) worker().Tick(now);
}

bool ReplicaProgram::CanKeepPace() {
  const Pacer* pacer = machine_->pacer();
  return pacer != nullptr && pacer->running() && stage_ < Stage::kClosing && !machine_->busy() &&
         !pacer_blocked_;
}

void ReplicaProgram::KeepPace() {
  const absl::Time now = network_.now();
  Pacer& pacer = *machine_->pacer();
  pacer.Tick(now);
  worker().Begin(now);
  worker().Tick(now);
  // Time stands still in this network while anything can be done, so rounds must not follow each
  // other for ever.
  pacer_blocked_ = true;
  if (!pacer.has_result()) return;
  const absl::StatusOr<StepStats> stats = worker().Finish();
  if (stats.ok()) pacer.TakeCommit(*stats, now);
}

ProgramCheckpoint ReplicaProgram::Save() {
  ReplicaState state = machine_->SaveState();
  const SharedWeights& shared = machine_->weights();
  THRESHER_ASSERT(
      holding_->Save(shared.sharing(), shared.detached(), Holding::Extent::kExact, state).ok());
  return {std::move(state), weights_, schedule_};
}

void ReplicaProgram::Load(const ProgramCheckpoint& checkpoint) {
  weights_.assign(checkpoint.weights.begin(), checkpoint.weights.end());
  schedule_ = checkpoint.schedule;
  const ReplicaState& state = checkpoint.replica;
  machine_->LoadState(state, holding_->Check(state), [this, &state] {
    return holding_->Load(machine_->weights().sharing(), state);
  });
}

void ReplicaProgram::Close() {
  stage_ = Stage::kClosing;
  worker().Close(network_.now());
}

void ReplicaProgram::Kill() {
  stage_ = Stage::kOver;
  network_.KillWorker(number_, /*frozen=*/false);
}

void ReplicaProgram::BeginNextCall() {
  if (failure_ = machine_->result(); !failure_.ok() || finished()) return Close();
  const bool gradients = script_.options.send == Send::kGradients;
  switch (stage_) {
    case Stage::kEntering:
      stage_ = Stage::kLoading;
      if (script_.checkpoint) Load(*script_.checkpoint);
      break;
    case Stage::kLoading:
      stage_ = Stage::kSettling;
      if (script_.options.elastic) machine_->Restart();
      break;
    case Stage::kSettling:
      synced_ = machine_->step() >= script_.sync_at;
      stage_ = Stage::kComputing;
      break;
    case Stage::kComputing: return BeginStepOrSync();
    case Stage::kBeforeStep:
      for (size_t i = 0; i < kSize && gradients; ++i) weights_[i] += gradient_[i];
      stage_ = Stage::kAfterStep;
      return machine_->AfterStep(worker().donor().NextWanted() != 0);
    case Stage::kAfterStep:
      schedule_ += 1 + machine_->skipped_steps();
      buffer_ += static_cast<float>(script_.data_seed % 5);
      stage_ = Stage::kComputing;
      syncs_an_edit_ = machine_->outcome() == Replica::Outcome::kEdited;
      break;
    case Stage::kBeginSync: stage_ = Stage::kAveraging; return machine_->Average({&buffer_, 1});
    case Stage::kAveraging: stage_ = Stage::kEndSync; return machine_->EndSync();
    default:
      if (machine_->syncing()) return BeginSync();
      ++num_syncs_;
      synced_ |= !std::exchange(syncs_an_edit_, false);
      stage_ = Stage::kComputing;
  }
}

void ReplicaProgram::BeginStepOrSync() {
  const uint64_t step = machine_->step();
  synced_ |= step > script_.sync_at;  // It has jumped past the others' sync.
  if (syncs_an_edit_ || step >= script_.steps || (!synced_ && step == script_.sync_at))
    return BeginSync();
  if (script_.draws_rows) {
    const Range drawn = worker().rows().Draw(/*count=*/3, /*most_ahead=*/12);
    if (!drawn.empty()) rows_.push_back(drawn);
  }
  stage_ = Stage::kBeforeStep;
  gradient_ = Change();
  if (script_.options.send == Send::kGradients) {
    gradient_buffer_ = Buffer::Of(gradient_);
    return machine_->BeforeStep({&gradient_buffer_, 1}, notes_);
  }
  for (size_t i = 0; i < kSize; ++i) weights_[i] += gradient_[i];
  for (size_t i = 1; i < 9 && step + 1 == script_.edit_at; ++i) weights_[i] += 100;
  if (step + 1 == script_.flip_at) weights_.back() = kFlipped;
}

void ReplicaProgram::BeginSync() {
  stage_ = Stage::kBeginSync;
  const bool last = !syncs_an_edit_ && machine_->step() >= script_.steps;
  machine_->BeginSync({.merge = last ? script_.merge : MergeRule::kMean, .last = last});
}

std::vector<float> ReplicaProgram::Change() const {
  std::vector<float> change(kSize);
  for (size_t i = 1; i < kSize; ++i) {
    change[i] = static_cast<float>(Mix(Mix(script_.data_seed + machine_->step()) + i) % 99) / 1024;
  }
  return change;
}

}  // namespace thresher::test
