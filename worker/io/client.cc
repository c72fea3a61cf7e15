#include "thresher/client.h"

#include <algorithm>
#include <numeric>

#include "common/status.h"
#include "worker/io/fork_guard.h"

namespace thresher {
namespace {

std::vector<size_t> AllOf(const std::vector<Tensor>& tensors) {
  std::vector<size_t> all(tensors.size());
  std::iota(all.begin(), all.end(), size_t{0});
  return all;
}

}  // namespace

class Client::Impl : public ForkGuard {
 public:
  explicit Impl(std::unique_ptr<Worker> worker) : ForkGuard(std::move(worker), "client") {}

  const Layout& layout() const { return config().layout; }
};

void Client::Deleter::operator()(Impl* impl) const { ForkGuard::Delete(impl); }

absl::StatusOr<Client> Client::Create(const ClientOptions& options, std::vector<Tensor> tensors) {
  THRESHER_ASSIGN_OR_RETURN(Config config, Config::Create(options, std::move(tensors)));
  THRESHER_ASSIGN_OR_RETURN(auto worker,
                            Driver::MakeWorker(std::move(config), Log(options.logger)));
  try {
    return Client(std::unique_ptr<Impl, Deleter>(new Impl(std::move(worker))));
  } catch (const zmq::error_t& error) {
    return Driver::SocketError(error);
  }
}

Client::Client(std::unique_ptr<Impl, Deleter> impl) : impl_(std::move(impl)) {}
Client::Client(Client&& other) noexcept = default;
Client& Client::operator=(Client&& other) noexcept = default;
Client::~Client() = default;

absl::Status Client::Push(const std::string& tensor, const Buffer& buffer) {
  THRESHER_ASSIGN_OR_RETURN(const size_t place, impl_->layout().Find(tensor));
  return Push(place, buffer);
}

absl::Status Client::Push(size_t tensor, const Buffer& buffer) {
  return Push(std::span(&tensor, 1), buffer);
}

absl::Status Client::Push(std::span<const size_t> tensors, const Buffer& buffer) {
  return impl_->WithWorker([&](Worker& worker) { return worker.Push(tensors, buffer); },
                           Stopwatch::kSelect);
}

absl::Status Client::PushAll(std::span<const Buffer> buffers) {
  return impl_->WithWorker([&](Worker& worker) { return worker.PushAll(buffers); });
}

bool Client::needs_weights() const { return impl_->view().worker().needs_weights(); }

absl::Status Client::PushWeights(const std::string& tensor, const Buffer& buffer) {
  THRESHER_ASSIGN_OR_RETURN(const size_t place, impl_->layout().Find(tensor));
  return PushWeights(std::span(&place, 1), buffer);
}

absl::Status Client::PushWeights(std::span<const size_t> tensors, const Buffer& buffer) {
  return impl_->WithWorker([&](Worker& worker) { return worker.PushWeights(tensors, buffer); });
}

absl::Status Client::MarkUnused(size_t tensor) {
  return impl_->WithWorker([&](Worker& worker) { return worker.MarkUnused(tensor); });
}

absl::Status Client::SetGradientNorm(double norm) {
  return impl_->WithWorker([&](Worker& worker) { return worker.SetGradientNorm(norm); });
}

absl::Status Client::Start() {
  return impl_->WithWorker([](Worker& worker) { return worker.Seal(); });
}

absl::Status Client::Start(const Buffer& buffer) {
  THRESHER_RETURN_IF_ERROR(PushAll({&buffer, 1}));
  absl::Status status = Start();
  if (!status.ok()) CancelStep();
  return status;
}

absl::StatusOr<StepStats> Client::Wait() {
  THRESHER_ASSIGN_OR_RETURN(Driver* const driver, impl_->driver());
  return driver->Wait();
}

absl::StatusOr<StepStats> Client::AllReduce(const Buffer& buffer) {
  THRESHER_RETURN_IF_ERROR(Push(AllOf(tensors()), buffer));
  return Wait();
}

absl::StatusOr<StepStats> Client::AllReduceWithWeights(const Buffer& buffer,
                                                       const Buffer& weights) {
  const std::vector<size_t> all = AllOf(tensors());
  THRESHER_RETURN_IF_ERROR(Push(all, buffer));
  if (absl::Status refused = PushWeights(all, weights); !refused.ok()) {
    CancelStep();
    return refused;
  }
  return Wait();
}

void Client::CancelStep() {
  impl_->WithWorker([](Worker& worker) { return worker.CancelStep(); }).IgnoreError();
}

void Client::NoteFailure(const std::string& reason) { impl_->NoteFailure(reason); }

absl::Status Client::SetLossScale(double scale) {
  return impl_->WithWorker([&](Worker& worker) { return worker.SetLossScale(scale); });
}

absl::StatusOr<std::vector<float>> Client::Residual(const std::string& tensor) {
  THRESHER_ASSIGN_OR_RETURN(const size_t place, impl_->layout().Find(tensor));
  return impl_->WithWorker([&](Worker& worker) { return worker.Residual(place); });
}

absl::StatusOr<ClientState> Client::SaveState() {
  return impl_->WithWorker([](Worker& worker) { return worker.SaveState(); });
}

absl::Status Client::LoadState(const ClientState& state) {
  return impl_->WithWorker([&](Worker& worker) { return worker.LoadState(state); });
}

absl::StatusOr<ClientState> Client::SaveProgress() {
  return impl_->WithWorker([](Worker& worker) -> absl::StatusOr<ClientState> {
    return worker.carried().SaveProgress();
  });
}

void Client::Close() { impl_->Close(); }

const std::vector<Tensor>& Client::tensors() const { return impl_->layout().tensors(); }

double Client::density() const { return impl_->config().spec.density(); }

int Client::grain() const { return static_cast<int>(std::max(1U, impl_->config().spec.grain())); }

WireType Client::wire() const { return impl_->config().shape.wire(); }

}  // namespace thresher
