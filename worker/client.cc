#include "thresher/client.h"

#include <numeric>
#include <random>

#include "common/process.h"
#include "common/sockets.h"
#include "common/status.h"
#include "worker/transport.h"
#include "worker/worker.h"

namespace thresher {
namespace {

uint64_t RandomIncarnation() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

std::vector<size_t> AllOf(const std::vector<Tensor>& tensors) {
  std::vector<size_t> all(tensors.size());
  std::iota(all.begin(), all.end(), size_t{0});
  return all;
}

}  // namespace

// The sockets and the clock around a Worker.
class Client::Impl {
 public:
  Impl(std::unique_ptr<Worker> worker, std::unique_ptr<Transport> transport,
       std::function<bool()> interrupted)
      : worker_(std::move(worker)),
        transport_(std::move(transport)),
        interrupted_(std::move(interrupted)) {
    Flush();
  }
  ~Impl() {
    worker_->End(absl::OkStatus());
    Flush();
  }

  bool InOwningProcess() const { return owner_.IsThisOne(); }
  const Layout& layout() const { return worker_->config().layout; }
  bool needs_weights() const { return worker_->needs_weights(); }

  absl::StatusOr<Worker*> worker() const {
    if (InOwningProcess()) return worker_.get();
    return Precondition("a client cannot be used in a forked child; create a new one there");
  }

  absl::StatusOr<Ledger*> ledger() const {
    THRESHER_RETURN_IF_ERROR(worker().status());
    return worker_->LedgerBetweenSteps();
  }

  absl::Status Push(std::span<const size_t> tensors, const Buffer& buffer) {
    THRESHER_RETURN_IF_ERROR(worker().status());
    const absl::Time start = MonotonicNow();
    absl::Status status = worker_->Push(tensors, buffer);
    Flush();
    push_time_ += MonotonicNow() - start;
    return status;
  }

  absl::StatusOr<StepStats> Wait() {
    THRESHER_RETURN_IF_ERROR(worker().status());
    const absl::Time start = MonotonicNow();
    const absl::Status started = worker_->Start(start);
    Flush();
    THRESHER_RETURN_IF_ERROR(started);
    select_time_ = push_time_ + (MonotonicNow() - start);
    const absl::Duration blocked = RunExchange();
    absl::StatusOr<StepStats> stats = worker_->Finish();
    Flush();
    if (stats.ok()) {
      const Transport::Traffic traffic = transport_->TakeTraffic();
      stats->sent_bytes = traffic.sent_bytes;
      stats->received_bytes = traffic.received_bytes;
      stats->select_time = select_time_;
      stats->blocked_time = blocked;
      stats->busy_time = std::exchange(push_time_, {}) + (MonotonicNow() - start) - blocked;
    }
    return stats;
  }

 private:
  // Returns the time spent blocked.
  absl::Duration RunExchange() {
    absl::Duration blocked;
    while (worker_->exchanging()) {
      const bool heard =
          transport_->Receive([&](uint32_t shard, const absl::StatusOr<Message>& message) {
            const bool selecting = worker_->selecting();
            const absl::Time start = MonotonicNow();
            worker_->Handle(shard, message, start);
            if (selecting) select_time_ += MonotonicNow() - start;
            Flush();
          });
      const absl::Time now = MonotonicNow();
      worker_->Tick(now);
      Flush();
      if (heard || !worker_->exchanging()) continue;
      transport_->Await(worker_->next_tick() - now);
      blocked += MonotonicNow() - now;
      if (interrupted_ && interrupted_()) worker_->End(absl::CancelledError("interrupted"));
    }
    return blocked;
  }

  void Flush() {
    for (const Outgoing& out : worker_->outbox()) transport_->Send(out.shard, out.message);
    worker_->outbox().clear();
  }

  const OwningProcess owner_;
  const std::unique_ptr<Worker> worker_;
  const std::unique_ptr<Transport> transport_;
  const std::function<bool()> interrupted_;
  absl::Duration push_time_;
  absl::Duration select_time_;
};

void Client::Deleter::operator()(Impl* impl) const {
  if (impl->InOwningProcess()) delete impl;
}

absl::StatusOr<Client> Client::Create(const ClientOptions& options, std::vector<Tensor> tensors) {
  THRESHER_ASSIGN_OR_RETURN(Config config, Config::Create(options, std::move(tensors)));
  THRESHER_ASSIGN_OR_RETURN(auto transport, Transport::Connect(config.servers));
  THRESHER_ASSIGN_OR_RETURN(
      auto worker, Worker::Create(std::move(config), RandomIncarnation(), Log(options.logger)));
  return Client(std::unique_ptr<Impl, Deleter>(
      new Impl(std::move(worker), std::move(transport), options.interrupted)));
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
  return impl_->Push({&tensor, 1}, buffer);
}

absl::Status Client::Push(std::span<const size_t> tensors, const Buffer& buffer) {
  return impl_->Push(tensors, buffer);
}

bool Client::needs_weights() const { return impl_->needs_weights(); }

absl::Status Client::PushWeights(const std::string& tensor, const Buffer& buffer) {
  THRESHER_ASSIGN_OR_RETURN(const size_t place, impl_->layout().Find(tensor));
  return PushWeights(std::span(&place, 1), buffer);
}

absl::Status Client::PushWeights(std::span<const size_t> tensors, const Buffer& buffer) {
  THRESHER_ASSIGN_OR_RETURN(Worker* const worker, impl_->worker());
  return worker->PushWeights(tensors, buffer);
}

absl::Status Client::MarkUnused(size_t tensor) {
  THRESHER_ASSIGN_OR_RETURN(Worker* const worker, impl_->worker());
  return worker->MarkUnused(tensor);
}

absl::StatusOr<StepStats> Client::Wait() { return impl_->Wait(); }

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
  if (const absl::StatusOr<Worker*> worker = impl_->worker(); worker.ok()) (*worker)->CancelStep();
}

absl::Status Client::SetLossScale(double scale) {
  THRESHER_ASSIGN_OR_RETURN(Worker* const worker, impl_->worker());
  return worker->SetLossScale(scale);
}

absl::StatusOr<std::vector<float>> Client::Residual(const std::string& tensor) {
  THRESHER_ASSIGN_OR_RETURN(Ledger* const ledger, impl_->ledger());
  THRESHER_ASSIGN_OR_RETURN(const size_t place, impl_->layout().Find(tensor));
  return ledger->Residual(place);
}

absl::StatusOr<ClientState> Client::SaveState() {
  THRESHER_ASSIGN_OR_RETURN(Ledger* const ledger, impl_->ledger());
  return ledger->Save();
}

absl::Status Client::LoadState(const ClientState& state) {
  THRESHER_ASSIGN_OR_RETURN(Ledger* const ledger, impl_->ledger());
  return ledger->Load(state);
}

const std::vector<Tensor>& Client::tensors() const { return impl_->layout().tensors(); }

}  // namespace thresher
