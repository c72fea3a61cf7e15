#include "thresher/replica.h"

#include <algorithm>
#include <exception>

#include "common/process.h"
#include "common/status.h"
#include "worker/io/replica_loop.h"
#include "worker/replica/options.h"

namespace thresher {

// Keeps a forked child away from the loop.
class Replica::Impl : public ReplicaLoop {
 public:
  using ReplicaLoop::ReplicaLoop;

  absl::Status CheckProcess() const {
    if (owner_.IsThisOne()) return absl::OkStatus();
    return Precondition("a replica cannot be used in a forked child");
  }

  template <typename Call>
  absl::Status OnWeights(Call call) {
    THRESHER_RETURN_IF_ERROR(CheckProcess());
    return WithWeights(call);
  }

  void NoteFailure(const std::string& reason) {
    if (!CheckProcess().ok()) return;
    driver().With([&](Worker& worker) { return worker.NoteFailure(reason); }).IgnoreError();
  }

 private:
  const OwningProcess owner_ = {};
};

void Replica::Deleter::operator()(Impl* impl) const {
  if (std::uncaught_exceptions() > 0) impl->NoteFailure("it has thrown an exception");
  if (impl->CheckProcess().ok()) delete impl;
}

absl::StatusOr<Replica> Replica::Create(const ReplicaOptions& options,
                                        const std::vector<Weights>& weights) {
  THRESHER_ASSIGN_OR_RETURN(Config config, ReplicaConfig(options, weights));
  const Log log(options.logger);
  std::optional<uint64_t> incarnation;
  if (config.elastic()) {
    // The slices of a worker are known by one number.
    THRESHER_ASSIGN_OR_RETURN(incarnation, Site(config, options.handover).Draw());
  }
  THRESHER_ASSIGN_OR_RETURN(auto worker, Driver::MakeWorker(std::move(config), log, incarnation));
  std::vector<Buffer> buffers(weights.size());
  std::ranges::transform(weights, buffers.begin(), &Weights::buffer);
  THRESHER_ASSIGN_OR_RETURN(auto shared,
                            SharedWeights::Create(worker->config(), worker->carried(), buffers));
  try {
    Replica replica(std::unique_ptr<Impl, Deleter>(
        new Impl(std::move(worker), std::move(shared), options, log)));
    THRESHER_RETURN_IF_ERROR(replica.impl_->Enter());
    return replica;
  } catch (const zmq::error_t& error) {
    return Driver::SocketError(error);
  }
}

Replica::Replica(std::unique_ptr<Impl, Deleter> impl) : impl_(std::move(impl)) {}
Replica::Replica(Replica&& other) noexcept = default;
Replica& Replica::operator=(Replica&& other) noexcept = default;
Replica::~Replica() = default;

absl::StatusOr<Replica::Outcome> Replica::AfterStep() {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->AfterStep();
}

absl::StatusOr<StepStats> Replica::BeforeStep(std::span<const Buffer> gradients,
                                              GradientNotes* notes) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  GradientNotes none;
  return impl_->BeforeStep(gradients, notes != nullptr ? *notes : none);
}

absl::Status Replica::Sync() {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->Sync({});
}

absl::Status Replica::Finish(bool exact) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  if (impl_->finished()) return absl::OkStatus();
  return impl_->Sync({.merge = exact ? MergeRule::kMean : MergeRule::kSparse, .last = true});
}

absl::Status Replica::BeginSync(const SyncOptions& options) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->BeginSync(options);
}

absl::StatusOr<bool> Replica::EndSync() {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->EndSync();
}

bool Replica::left_out() const { return impl_->left_out(); }
bool Replica::stop_requested() const { return impl_->stop_requested(); }

void Replica::Close() {
  if (impl_->CheckProcess().ok()) impl_->Close();
}

void Replica::NoteFailure(const std::string& reason) { impl_->NoteFailure(reason); }

absl::Status Replica::ShowSharedWeights() {
  return impl_->OnWeights([](SharedWeights& weights) { return weights.Show(); });
}

absl::Status Replica::ShowOwnWeights() {
  return impl_->OnWeights([](SharedWeights& weights) { return weights.Hide(); });
}

absl::Status Replica::Rebind(std::span<const Buffer> buffers) {
  return impl_->OnWeights([&](SharedWeights& weights) { return weights.Bind(buffers); });
}

absl::Status Replica::Restart() {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->Restart();
}

absl::Status Replica::Broadcast(std::span<std::byte> bytes) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->Broadcast(bytes);
}

absl::Status Replica::Average(std::span<float> values) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->Average(values);
}

absl::StatusOr<ReplicaState> Replica::SaveState() {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->SaveState(Checkpoint::Kind::kExact);
}

absl::StatusOr<ReplicaState> Replica::SavePortableState() {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->SaveState(Checkpoint::Kind::kPortable);
}

absl::StatusOr<ReplicaState> Replica::SaveProgress() {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->SaveState(Checkpoint::Kind::kProgress);
}

absl::StatusOr<std::vector<float>> Replica::SaveArray(size_t tensor, ReplicaState::Array array) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->SaveArray(tensor, array);
}

absl::Status Replica::LoadState(const ReplicaState& state) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  return impl_->LoadState(state);
}

uint64_t Replica::step() const { return impl_->step(); }
int Replica::workers() const { return impl_->workers(); }
int Replica::member() const { return impl_->member(); }
const std::optional<StepStats>& Replica::stats() const { return impl_->stats(); }
uint64_t Replica::sent_bytes() const { return impl_->driver().total_traffic().sent_bytes; }
uint64_t Replica::received_bytes() const { return impl_->driver().total_traffic().received_bytes; }
double Replica::density() const { return impl_->config().spec.density(); }
int Replica::grain() const { return static_cast<int>(std::max(1U, impl_->config().spec.grain())); }
WireType Replica::wire() const { return impl_->config().shape.wire(); }

}  // namespace thresher
