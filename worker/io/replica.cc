#include "thresher/replica.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "absl/time/clock.h"
#include "worker/io/fork_guard.h"
#include "worker/replica/machine.h"
#include "worker/replica/options.h"

namespace thresher {
namespace {

// Each slice's `own`, in the order of the slices. They travel as a sum, with zeros for the others.
template <typename T>
absl::StatusOr<std::vector<T>> GatherFromSlices(const Config& config, const Handover& handover,
                                                const T& own) {
  static_assert(std::has_unique_object_representations_v<T> && sizeof(T) % sizeof(uint64_t) == 0);
  std::vector<T> all(config.elastic() ? config.shape.num_slices() : 1);
  if (all.size() == 1) return std::vector{own};
  all[config.slice] = own;
  std::vector<uint64_t> numbers(all.size() * sizeof(T) / sizeof(uint64_t));
  std::memcpy(numbers.data(), all.data(), all.size() * sizeof(T));
  THRESHER_RETURN_IF_ERROR(handover.sum(numbers));
  std::memcpy(static_cast<void*>(all.data()), numbers.data(), all.size() * sizeof(T));
  return all;
}

// What the slices of an elastic worker have in common.
struct Identity {
  uint64_t incarnation = 0;
  uint64_t precedence = 0;
};

absl::StatusOr<Identity> ChooseIdentity(const Config& config, const ReplicaOptions& options) {
  std::random_device device;
  const int64_t micros = absl::ToUnixMicros(options.started.value_or(absl::Now()));
  const Identity own = {std::uniform_int_distribution<uint64_t>(1)(device),
                        config.precedence + static_cast<uint64_t>(micros)};
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Identity> all,
                            GatherFromSlices(config, options.handover, own));
  return all[0];
}

}  // namespace

// Does the work that the machine hands back.
class Replica::Impl : public ForkGuard {
 public:
  Impl(std::unique_ptr<Worker> worker, std::unique_ptr<ReplicaMachine> machine,
       const ReplicaOptions& options)
      : ForkGuard(std::move(worker), "replica"),
        machine_(std::move(machine)),
        handover_(options.handover),
        syncs_edits_(options.syncs_edits) {}
  // An exchange in the background reads the machine's weights.
  ~Impl() { Close(); }

  ReplicaMachine& machine() { return *machine_; }
  bool syncs_edits() const { return syncs_edits_; }

  // Runs the call that begin(machine) begins.
  template <typename Begin>
  absl::Status Run(Begin begin) {
    THRESHER_ASSIGN_OR_RETURN(Driver* const own, driver());
    begin(*machine_);
    while (machine_->busy()) {
      const ReplicaMachine::Work work = own->Run(*machine_);
      if (work == ReplicaMachine::Work::kSave) machine_->Save();
      if (work != ReplicaMachine::Work::kVote) continue;
      machine_->TakeVotes(GatherFromSlices(config(), handover_, machine_->vote()));
    }
    return machine_->result();
  }

  // For what needs no other worker.
  template <typename Call>
  auto With(Call call) {
    return WithWorker([&](Worker&) { return call(*machine_); }, Stopwatch::kCopy);
  }

 private:
  const std::unique_ptr<ReplicaMachine> machine_;
  const Handover handover_;
  const bool syncs_edits_;
};

void Replica::Deleter::operator()(Impl* impl) const { ForkGuard::Delete(impl); }

absl::StatusOr<Replica> Replica::Create(const ReplicaOptions& options,
                                        const std::vector<Weights>& weights) {
  THRESHER_ASSIGN_OR_RETURN(Config config, ReplicaConfig(options, weights));
  const Log log(options.logger);
  THRESHER_ASSIGN_OR_RETURN(const Identity identity, ChooseIdentity(config, options));
  config.precedence = identity.precedence;
  THRESHER_ASSIGN_OR_RETURN(auto worker,
                            Driver::MakeWorker(std::move(config), log, identity.incarnation));
  std::vector<Buffer> buffers(weights.size());
  std::ranges::transform(weights, buffers.begin(), &Weights::buffer);
  THRESHER_ASSIGN_OR_RETURN(auto shared,
                            SharedWeights::Create(worker->config(), worker->carried(), buffers));
  auto machine = std::make_unique<ReplicaMachine>(*worker, std::move(shared), options, log);
  try {
    Replica replica(
        std::unique_ptr<Impl, Deleter>(new Impl(std::move(worker), std::move(machine), options)));
    THRESHER_RETURN_IF_ERROR(replica.impl_->Run([](ReplicaMachine&) {}));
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
  const bool wanted = impl_->view().snapshot_wanted();
  THRESHER_RETURN_IF_ERROR(impl_->Run([&](ReplicaMachine& m) { m.AfterStep(wanted); }));
  absl::SleepFor(impl_->machine().rest());
  const Outcome outcome = impl_->machine().outcome();
  if (outcome != Outcome::kEdited || !impl_->syncs_edits()) return outcome;
  THRESHER_RETURN_IF_ERROR(Sync());
  return Outcome::kMoved;
}

uint64_t Replica::skipped_steps() const { return impl_->machine().skipped_steps(); }

void Replica::LimitRates(std::span<float> rates) { impl_->machine().LimitRates(rates); }

absl::Status Replica::SetSamples(double samples) {
  THRESHER_RETURN_IF_ERROR(CheckSamples(samples));
  impl_->machine().SetSamples(static_cast<float>(samples));
  return absl::OkStatus();
}

absl::StatusOr<Replica::Rows> Replica::DrawRows(uint64_t count, uint64_t most_ahead) {
  if (count < 1 || std::max(count, most_ahead) > kMaxRowsAtOnce) {
    return Invalid("cannot draw %d rows and %d in advance; expected 1 to %d", count, most_ahead,
                   kMaxRowsAtOnce);
  }
  THRESHER_ASSIGN_OR_RETURN(Driver* const driver, impl_->driver());
  THRESHER_ASSIGN_OR_RETURN(const Range drawn, driver->DrawRows(count, most_ahead));
  return Rows{drawn.begin, drawn.size()};
}

absl::StatusOr<StepStats> Replica::BeforeStep(std::span<const Buffer> gradients,
                                              GradientNotes* notes) {
  GradientNotes none;
  THRESHER_RETURN_IF_ERROR(impl_->Run(
      [&](ReplicaMachine& m) { m.BeforeStep(gradients, notes != nullptr ? *notes : none); }));
  return stats().value_or(StepStats());
}

absl::Status Replica::Sync() { return Sync({}); }

absl::Status Replica::Finish(bool exact) {
  THRESHER_RETURN_IF_ERROR(impl_->driver().status());
  if (impl_->machine().state() == ReplicaMachine::State::kFinished) return absl::OkStatus();
  return Sync({.merge = exact ? MergeRule::kMean : MergeRule::kSparse, .last = true});
}

absl::Status Replica::Sync(const SyncOptions& options) {
  for (bool done = false; !done;) {
    THRESHER_RETURN_IF_ERROR(BeginSync(options));
    THRESHER_ASSIGN_OR_RETURN(done, EndSync());
  }
  return absl::OkStatus();
}

absl::Status Replica::BeginSync(const SyncOptions& options) {
  return impl_->Run([&](ReplicaMachine& m) { m.BeginSync(options); });
}

absl::StatusOr<bool> Replica::EndSync() {
  THRESHER_RETURN_IF_ERROR(impl_->Run([](ReplicaMachine& m) { m.EndSync(); }));
  return !impl_->machine().syncing();
}

bool Replica::left_out() const { return impl_->machine().left_out(); }
bool Replica::stop_requested() const { return impl_->machine().stop_requested(); }

void Replica::Close() {
  impl_->Close();
  impl_->machine().NoteClosed();
}

void Replica::NoteFailure(const std::string& reason) { impl_->NoteFailure(reason); }

absl::Status Replica::ShowSharedWeights() {
  return impl_->With([](ReplicaMachine& m) { return m.weights().Show(); });
}

absl::Status Replica::ShowOwnWeights() {
  return impl_->With([](ReplicaMachine& m) { return m.weights().Hide(); });
}

absl::Status Replica::Rebind(std::span<const Buffer> buffers) {
  return impl_->With([&](ReplicaMachine& m) { return m.weights().Bind(buffers); });
}

absl::Status Replica::Restart() {
  return impl_->Run([](ReplicaMachine& m) { m.Restart(); });
}

absl::Status Replica::Broadcast(std::span<std::byte> bytes) {
  return impl_->Run([&](ReplicaMachine& m) { m.Broadcast(bytes); });
}

absl::Status Replica::Average(std::span<float> values) {
  return impl_->Run([&](ReplicaMachine& m) { m.Average(values); });
}

absl::StatusOr<ReplicaState> Replica::SaveState() {
  return impl_->With([](ReplicaMachine& m) { return m.SaveState(Checkpoint::Kind::kExact); });
}

absl::StatusOr<ReplicaState> Replica::SavePortableState() {
  return impl_->With([](ReplicaMachine& m) { return m.SaveState(Checkpoint::Kind::kPortable); });
}

absl::StatusOr<ReplicaState> Replica::SaveProgress() {
  return impl_->With([](ReplicaMachine& m) { return m.SaveState(Checkpoint::Kind::kProgress); });
}

absl::StatusOr<std::vector<float>> Replica::SaveArray(size_t tensor, ReplicaState::Array array) {
  return impl_->With([&](ReplicaMachine& m) { return m.checkpoint().SaveArray(tensor, array); });
}

absl::Status Replica::LoadState(const ReplicaState& state) {
  return impl_->Run([&](ReplicaMachine& m) { m.LoadState(state); });
}

uint64_t Replica::step() const { return impl_->machine().step(); }
int Replica::workers() const { return impl_->machine().workers(); }
int Replica::member() const { return impl_->machine().member(); }
const std::optional<StepStats>& Replica::stats() const { return impl_->machine().stats(); }
uint64_t Replica::sent_bytes() const { return impl_->view().total_traffic().sent_bytes; }
uint64_t Replica::received_bytes() const { return impl_->view().total_traffic().received_bytes; }
Pace Replica::pace() const {
  return impl_->config().shape.own_pace() ? Pace::kOwn : Pace::kLockstep;
}
double Replica::density() const { return impl_->config().spec.density(); }
int Replica::grain() const { return static_cast<int>(std::max(1U, impl_->config().spec.grain())); }
WireType Replica::wire() const { return impl_->config().shape.wire(); }

}  // namespace thresher
