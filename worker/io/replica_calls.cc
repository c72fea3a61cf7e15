#include "worker/io/replica_calls.h"

#include "absl/time/clock.h"
#include "worker/replica/options.h"

namespace thresher {

absl::Status MachineDriver::Run(absl::FunctionRef<void()> at_end) {
  THRESHER_ASSIGN_OR_RETURN(Driver* const own, driver());
  while (machine_->busy()) {
    if (own->Run(*machine_, at_end) == ReplicaMachine::Work::kSave) machine_->Save();
  }
  return machine_->result();
}

ReplicaView MachineDriver::View() {
  ReplicaMachine& m = *machine_;
  return {.outcome = m.outcome(),
          .step = m.step(),
          .skipped_steps = m.skipped_steps(),
          .rest = m.rest(),
          .workers = m.workers(),
          .member = m.member(),
          .stats = m.stats(),
          .traffic = view().total_traffic(),
          .syncing = m.syncing(),
          .finished = m.state() == ReplicaMachine::State::kFinished,
          .job_has_finished = m.finished(),
          .left_out = m.left_out(),
          .stop_requested = m.stop_requested(),
          .sharing = m.weights().sharing(),
          .detached = m.weights().detached(),
          .pace = config().shape.own_pace() ? Pace::kOwn : Pace::kLockstep,
          .density = config().spec.density(),
          .grain = static_cast<int>(std::max(1U, config().spec.grain())),
          .wire = config().shape.wire()};
}

absl::Status Replica::Impl::Start(const std::vector<Weights>& weights) {
  Entry entry = {"Create"};
  if (options_.site.size != 1 || options_.site.rank != 0) {
    THRESHER_ASSIGN_OR_RETURN(site_, Site::Connect(options_));
    site_->SetWeights(weights);
    entry.notes = SiteParts::Describe(weights, static_cast<uint32_t>(options_.site.rank));
  }
  return Together(std::move(entry), [&] {
    THRESHER_RETURN_IF_ERROR(MakeDriver(weights));
    return RunMachine();
  });
}

absl::Status Replica::Impl::MakeDriver(const std::vector<Weights>& weights) {
  const auto lay_out = [&]() -> absl::StatusOr<Site::Whole> {
    if (site_) return site_->LayOut(notes_);
    for (const auto& [name, buffer, part] : weights) {
      if (!part || part->whole_size == buffer.size) continue;
      return Invalid("tensor %s is only a part, and this site has no other rank", Quote(name));
    }
    THRESHER_ASSIGN_OR_RETURN(Config config, ReplicaConfig(options_, weights));
    return Site::Whole{std::move(config), nullptr};
  };
  THRESHER_ASSIGN_OR_RETURN(Site::Whole made, lay_out());
  made.config.precedence +=
      static_cast<uint64_t>(absl::ToUnixMicros(options_.started.value_or(absl::Now())));
  whole_ = made.backend.get();
  const thresher::Log log(options_.logger);
  THRESHER_ASSIGN_OR_RETURN(
      auto worker, Driver::MakeWorker(std::move(made.config), log, std::move(made.backend)));
  std::vector<Buffer> buffers(weights.size());
  std::ranges::transform(weights, buffers.begin(), &Weights::buffer);
  if (site_) {
    buffers = WholeBuffers(SiteAddress::kWeights);
  } else {
    THRESHER_RETURN_IF_ERROR(worker->carried().MoveTo(DeviceOf(buffers)));
    holding_.emplace(worker->carried().backend(), worker->config().layout);
    THRESHER_RETURN_IF_ERROR(holding_->Bind(buffers));
  }
  THRESHER_ASSIGN_OR_RETURN(auto shared,
                            SharedWeights::Create(worker->config(), worker->carried(), buffers));
  auto machine = std::make_unique<ReplicaMachine>(*worker, std::move(shared),
                                                  site_ ? site_->OptionsForAll() : options_, log);
  driver_ = std::make_unique<MachineDriver>(std::move(worker), std::move(machine));
  return absl::OkStatus();
}

absl::Status Replica::Impl::Meet(Entry entry) {
  if (!site_) return entry.notes.status();
  THRESHER_ASSIGN_OR_RETURN(notes_, site_->Meet(entry.name, std::move(entry.notes)));
  return absl::OkStatus();
}

absl::Status Replica::Impl::RunMachine() {
  return driver_->Run([&] {
    if (!site_) return;
    progress_ = HeaderOfProgress(machine().SaveState()).SerializeAsString();
    has_progressed_ = true;
  });
}

absl::StatusOr<ReplicaState> Replica::Impl::SaveProgress() {
  THRESHER_RETURN_IF_ERROR(CheckProcess());
  if (!site_) {
    return driver_->With([&]() -> absl::StatusOr<ReplicaState> { return machine().SaveState(); });
  }
  wire::ReplicaHeader header;
  if (!header.ParseFromString(progress_)) return absl::InternalError("a state's header is damaged");
  header.set_step(view_.step);  // Most steps need nothing of the worker.
  return ProgressIn(header);
}

absl::Status Replica::Impl::LoadValues(const ReplicaState& state) {
  const Sharing& sharing = machine().weights().sharing();
  return site_ ? site_->LoadValues(sharing) : holding_->Load(sharing, state);
}

void Replica::Impl::SetSamples(float samples) {
  if (driver_) machine().SetSamples(samples);
}

bool Replica::Impl::AddLogged(const std::string& name, double value) {
  return !driver_ || (*driver_->driver())->AddLogged(name, value);
}

void Replica::Impl::NoteFailure(const std::string& reason) {
  if (!CheckProcess().ok()) return;
  if (driver_) driver_->NoteFailure(reason);
  if (site_) site_->NoteFailure(reason);
}

void Replica::Impl::Close() {
  if (!CheckProcess().ok()) return;
  if (driver_) {
    driver_->Close();
    machine().NoteClosed();
  }
  if (site_) site_->NoteClosed();
}

absl::Status Replica::Impl::CheckProcess() const {
  if (owner_.IsThisOne()) return absl::OkStatus();
  return Precondition("a replica cannot be used in a forked child; create a new one there");
}

}  // namespace thresher
