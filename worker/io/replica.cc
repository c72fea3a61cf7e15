#include "thresher/replica.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "worker/io/replica_calls.h"
#include "worker/replica/options.h"

namespace thresher {
namespace {

// A state's progress, as the machine of a worker at that place in its site takes it.
absl::StatusOr<ReplicaState> ProgressFor(const SiteOptions& site, const ReplicaState& state) {
  ReplicaState progress = ProgressIn(HeaderOfProgress(state));
  // A state of version 1 is that of a slice, which had a plan of its own.
  if (ClientState& exchange = progress.exchange; exchange.num_slices > 1) {
    progress.site_rank = std::exchange(exchange.slice, 0);
    progress.site_size = std::exchange(exchange.num_slices, 1);
    exchange = WithoutOwner(std::move(exchange));
    progress.selection.clear();
  }
  if (progress.site_rank == site.rank && progress.site_size == site.size) return progress;
  return Invalid("it is of rank %d in a site of %d, and this is rank %d of %d", progress.site_rank,
                 progress.site_size, site.rank, site.size);
}

// What the states of one site's ranks have in common. Slices had rounds of their own.
std::string OriginOf(const ReplicaState& state) {
  const ClientState& exchange = state.exchange;
  return absl::StrFormat(
      "%s at step %d%s%s%s", NameOf(state.send), state.step,
      exchange.num_slices > 1 ? "" : absl::StrCat(" and exchange ", exchange.step),
      state.portable() ? "" : absl::StrCat(" of worker ", exchange.rank),
      state.job_id == 0 ? "" : absl::StrFormat(" in run %x", state.job_id));
}

absl::Status CheckSameOrigin(std::span<Packet> notes, const std::string& own) {
  for (size_t rank = 0; rank < notes.size(); ++rank) {
    std::string other;
    THRESHER_RETURN_IF_ERROR(notes[rank].Take(other));
    if (other == own) continue;
    return Invalid(
        "cannot load the state: rank %d of this site has one of %s, and the first rank "
        "one of %s",
        rank, other, own);
  }
  return absl::OkStatus();
}

// A whole tensor is unused if it is so on every rank that has a part of it.
absl::StatusOr<std::vector<bool>> JoinUnused(const Site& site, std::span<Packet> notes,
                                             size_t num_tensors) {
  std::vector<bool> all(num_tensors, true);
  for (size_t rank = 0; rank < notes.size(); ++rank) {
    std::span<const uint8_t> own;
    THRESHER_RETURN_IF_ERROR(notes[rank].Take(own));
    for (size_t tensor = 0; const uint32_t place : site.places(rank)) {
      if (tensor >= own.size() || own[tensor] == 0) all[place] = false;
      ++tensor;
    }
  }
  return all;
}

absl::StatusOr<Packet> NotesUnless(const absl::Status& error, Packet notes = {}) {
  THRESHER_RETURN_IF_ERROR(error);
  return notes;
}

}  // namespace

void Replica::Deleter::operator()(Impl* impl) const {
  if (std::uncaught_exceptions() > 0) impl->NoteFailure("it has thrown an exception");
  if (impl->CheckProcess().ok()) delete impl;
}

absl::StatusOr<Replica> Replica::Create(const ReplicaOptions& options,
                                        const std::vector<Weights>& weights) {
  try {
    Replica replica(std::unique_ptr<Impl, Deleter>(new Impl(options)));
    THRESHER_RETURN_IF_ERROR(replica.impl_->Start(weights));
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
  THRESHER_RETURN_IF_ERROR(impl_->Run({"AfterStep"}, [&](ReplicaMachine& m) {
    m.AfterStep(impl_->driver().view().snapshot_wanted());
  }));
  absl::SleepFor(impl_->view().rest);
  const Outcome outcome = impl_->view().outcome;
  if (outcome != Outcome::kEdited || !impl_->options().syncs_edits) return outcome;
  THRESHER_RETURN_IF_ERROR(Sync());
  return Outcome::kMoved;
}

// If the site is broken, the next AfterStep says so.
void Replica::LimitRates(std::span<float> rates) {
  // Ranks can differ in how many rates they have, if they have tensors of their own.
  std::vector<float> limits(rates.begin(), rates.end());
  const auto limit = [&] {
    impl_->machine().LimitRates(limits);
    return absl::OkStatus();
  };
  std::vector<float> first = limits;
  if (!impl_->Together({"LimitRates"}, limit, first, limits).ok()) return;
  for (size_t i = 0; i < std::min(rates.size(), limits.size()); ++i) {
    if (limits[i] < first[i]) rates[i] = std::min(rates[i], limits[i]);
  }
}

absl::Status Replica::Log(const std::string& name, double value) {
  if (name.empty() || name.size() > kMaxLoggedNameBytes) {
    return Invalid("the name %s has %d bytes; expected 1 to %d", Quote(name), name.size(),
                   kMaxLoggedNameBytes);
  }
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  if (impl_->AddLogged(name, value)) return absl::OkStatus();
  return Invalid("cannot log %s, since a job logs at most %d names", Quote(name), kMaxLoggedNames);
}

absl::Status Replica::SetSamples(double samples) {
  THRESHER_RETURN_IF_ERROR(CheckSamples(samples));
  impl_->SetSamples(static_cast<float>(samples));
  return absl::OkStatus();
}

absl::StatusOr<Replica::Rows> Replica::DrawRows(uint64_t count, uint64_t most_ahead) {
  Rows rows;
  const auto draw = [&] {
    if (count < 1 || std::max(count, most_ahead) > kMaxRowsAtOnce) {
      return Invalid("cannot draw %d rows and %d in advance; expected 1 to %d", count, most_ahead,
                     kMaxRowsAtOnce);
    }
    THRESHER_ASSIGN_OR_RETURN(Driver* const driver, impl_->driver().driver());
    THRESHER_ASSIGN_OR_RETURN(const Range drawn, driver->DrawRows(count, most_ahead));
    rows = {drawn.begin, drawn.size()};
    return absl::OkStatus();
  };
  THRESHER_RETURN_IF_ERROR(impl_->Together({"DrawRows"}, draw, rows));
  return rows;
}

absl::StatusOr<StepStats> Replica::BeforeStep(std::span<const Buffer> gradients,
                                              GradientNotes* notes) {
  GradientNotes none;
  GradientNotes& own = notes != nullptr ? *notes : none;
  const auto begin = [&](ReplicaMachine& m) { m.BeforeStep(gradients, own); };
  THRESHER_RETURN_IF_ERROR(impl_->site() != nullptr ? BeforeStepOfSite(gradients, own)
                                                    : impl_->Run({"BeforeStep"}, begin));
  return stats().value_or(StepStats());
}

absl::Status Replica::BeforeStepOfSite(std::span<const Buffer> gradients, GradientNotes& notes) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  Site& site = *impl_->site();
  const absl::Status bound = site.WithPart([&](Holding& holding, SitePart& part) {
    part.Bind(SiteAddress::kGradients, gradients);
    return holding.CheckBuffers(gradients);
  });
  std::vector<uint8_t> unused(notes.unused.begin(), notes.unused.end());
  const auto run = [&] {
    const std::vector<Buffer> whole = impl_->WholeBuffers(SiteAddress::kGradients);
    GradientNotes all = notes;
    THRESHER_ASSIGN_OR_RETURN(all.unused, JoinUnused(site, impl_->notes(), whole.size()));
    impl_->machine().BeforeStep(whole, all);
    THRESHER_RETURN_IF_ERROR(impl_->RunMachine());
    unused.assign(all.unused.begin(), all.unused.end());
    notes.settings = all.settings;
    return absl::OkStatus();
  };
  THRESHER_RETURN_IF_ERROR(impl_->Together({"BeforeStep", NotesUnless(bound, Packet::Of(unused))},
                                           run, unused, notes.settings));
  for (size_t i = 0; i < std::min(notes.unused.size(), gradients.size()); ++i) {
    notes.unused[i] = unused[site.own_places()[i]] != 0;
  }
  return absl::OkStatus();
}

absl::Status Replica::Sync() { return Sync({}); }

absl::Status Replica::Finish(bool exact) {
  THRESHER_RETURN_IF_ERROR(impl_->CheckProcess());
  if (impl_->view().finished) return absl::OkStatus();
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
  return impl_->Run({"BeginSync"}, [&](ReplicaMachine& m) { m.BeginSync(options); });
}

absl::StatusOr<bool> Replica::EndSync() {
  THRESHER_RETURN_IF_ERROR(impl_->Run({"EndSync"}, [](ReplicaMachine& m) { m.EndSync(); }));
  return !impl_->view().syncing;
}

void Replica::Close() { impl_->Close(); }

void Replica::NoteFailure(const std::string& reason) { impl_->NoteFailure(reason); }

absl::Status Replica::ShowSharedWeights() {
  const absl::Status kept = impl_->Locally(
      [](Holding& holding, const Sharing& sharing) { return holding.SetAside(sharing); });
  absl::Status status = impl_->Together({"ShowSharedWeights", NotesUnless(kept)}, [&] {
    return impl_->driver().With([&] { return impl_->machine().weights().Show(true); });
  });
  if (kept.ok() && !status.ok()) {
    impl_->Locally([](Holding& holding, const Sharing&) { return holding.PutBack(); })
        .IgnoreError();
  }
  return status;
}

absl::Status Replica::ShowOwnWeights() {
  const absl::Status back =
      impl_->Locally([](Holding& holding, const Sharing&) { return holding.PutBack(); });
  return impl_->Together({"ShowOwnWeights", NotesUnless(back)},
                         [&] { return impl_->machine().weights().Show(false); });
}

absl::Status Replica::Rebind(std::span<const Buffer> buffers) {
  Site* const site = impl_->site();
  const auto bind = [&](Holding& holding, const Sharing&) {
    THRESHER_RETURN_IF_ERROR(holding.Bind(buffers));
    return site != nullptr ? absl::OkStatus() : impl_->machine().weights().Bind(buffers);
  };
  THRESHER_RETURN_IF_ERROR(impl_->Locally(bind));
  if (site == nullptr) return absl::OkStatus();
  site->WithPart([&](Holding&, SitePart& part) { part.Bind(SiteAddress::kWeights, buffers); });
  return absl::OkStatus();
}

absl::Status Replica::Restart() {
  return impl_->Run({"Restart"}, [](ReplicaMachine& m) { m.Restart(); });
}

absl::Status Replica::Broadcast(std::span<std::byte> bytes) {
  return impl_->Run(
      {"Broadcast"}, [&](ReplicaMachine& m) { m.Broadcast(bytes); }, bytes);
}

absl::Status Replica::Average(std::span<float> values) {
  return impl_->Run(
      {"Average"}, [&](ReplicaMachine& m) { m.Average(values); }, values);
}

absl::StatusOr<ReplicaState> Replica::Save(bool portable, bool with_values) {
  THRESHER_ASSIGN_OR_RETURN(ReplicaState state, impl_->SaveProgress());
  if (portable) state = PortableProgress(state);
  state.site_rank = impl_->options().site.rank;
  state.site_size = impl_->options().site.size;
  using enum Holding::Extent;
  const Holding::Extent extent = portable ? kPortable : kExact;
  THRESHER_RETURN_IF_ERROR(impl_->Locally([&](Holding& holding, const Sharing& sharing) {
    return holding.Save(sharing, impl_->view().detached, with_values ? extent : kNames, state);
  }));
  return state;
}

absl::StatusOr<ReplicaState> Replica::SaveState() {
  return Save(/*portable=*/false, /*with_values=*/true);
}

absl::StatusOr<ReplicaState> Replica::SavePortableState() {
  return Save(/*portable=*/true, /*with_values=*/true);
}

absl::StatusOr<ReplicaState> Replica::SaveProgress() {
  return Save(/*portable=*/false, /*with_values=*/false);
}

absl::StatusOr<std::vector<float>> Replica::SaveArray(size_t tensor, ReplicaState::Array array) {
  return impl_->Locally([&](Holding& holding, const Sharing& sharing) {
    return holding.SaveArray(sharing, impl_->view().detached, tensor, array);
  });
}

absl::Status Replica::LoadState(const ReplicaState& state) {
  const absl::StatusOr<ReplicaState> progress = ProgressFor(impl_->options().site, state);
  const absl::Status flaw =
      impl_->Locally([&](Holding& holding, const Sharing&) { return holding.Check(state); });
  // The machine looks at the rest of the state first, where a mismatch says more.
  Site* const site = impl_->site();
  absl::Status refusal = progress.status();
  if (site != nullptr && !site->is_first()) refusal.Update(flaw);
  if (site != nullptr) site->SetState(&state);
  const auto load = [&] {
    THRESHER_RETURN_IF_ERROR(CheckSameOrigin(impl_->notes(), OriginOf(state)));
    impl_->machine().LoadState(*progress, flaw, [&] { return impl_->LoadValues(state); });
    return impl_->RunMachine();
  };
  refusal = WithContext(refusal, "cannot load the state");
  return impl_->Together({"LoadState", NotesUnless(refusal, Packet::Of(OriginOf(state)))}, load);
}

uint64_t Replica::skipped_steps() const { return impl_->view().skipped_steps; }
bool Replica::left_out() const { return impl_->view().left_out; }
bool Replica::stop_requested() const { return impl_->view().stop_requested; }
uint64_t Replica::step() const { return impl_->view().step; }
bool Replica::finished() const { return impl_->view().job_has_finished; }
int Replica::workers() const { return impl_->view().workers; }
int Replica::member() const { return impl_->view().member; }
const std::optional<StepStats>& Replica::stats() const { return impl_->view().stats; }
uint64_t Replica::sent_bytes() const { return impl_->view().traffic.sent_bytes; }
uint64_t Replica::received_bytes() const { return impl_->view().traffic.received_bytes; }
Pace Replica::pace() const { return impl_->view().pace; }
double Replica::density() const { return impl_->view().density; }
int Replica::grain() const { return impl_->view().grain; }
WireType Replica::wire() const { return impl_->view().wire; }

}  // namespace thresher
