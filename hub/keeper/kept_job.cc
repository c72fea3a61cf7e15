#include "hub/keeper/kept_job.h"

#include <algorithm>

#include "common/job/limits.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr int kMostSnapshots = 64;  // They share their bytes with the state.
constexpr absl::Duration kLeastInterval = absl::Seconds(2);
constexpr absl::Duration kUsualLongestInterval = absl::Seconds(30);
constexpr absl::Duration kRetryInterval = absl::Seconds(5);
constexpr absl::Duration kLongestPullWait = absl::Seconds(2);

// With this much of results in hand it asks for a snapshot at once, and with 8 times as much it
// gives them up.
uint64_t UsualPendingBytes(const Config& config) {
  return std::max(uint64_t{32} << 20, config.shape.num_values() / 8);
}

wire::KeeperStatus ClaimOf(const KeptState& state) {
  wire::KeeperStatus claim;
  *claim.mutable_position() = state.header.position();
  claim.set_step(state.header.step());
  claim.set_final_weights(state.header.final_weights());
  claim.set_current(true);
  return claim;
}

Payload CopyOf(const Payload& part) { return Payload({part.bytes().begin(), part.bytes().end()}); }

}  // namespace

void KeptJob::TimedFetch::AdvanceAndTime(const Donors& donors, absl::Time now) {
  if (download() == nullptr) asked_at = now;
  if (download() == nullptr || !download()->started()) started_at = now;
  Advance(donors, now);
}

// A snapshot costs a worker at most a fiftieth of its time, unless that would put a minute of
// training at risk. One that is long on its way takes at most a fifth of the link's time.
absl::Duration KeptJob::TimedFetch::Interval(absl::Time now) const {
  return std::max(std::clamp(50 * (now - asked_at), kLeastInterval, kUsualLongestInterval),
                  4 * (now - started_at));
}

KeptJob::KeptJob(Subscription::Target target, uint64_t id, Disk& disk, Log log)
    : disk_(disk),
      log_(std::move(log)),
      subscription_(std::move(target), id),
      step_fetch_(subscription_.fetcher(), id),
      bulk_fetch_(subscription_.fetcher(), ~id) {}

void KeptJob::Handle(uint32_t shard, const Message& message, absl::Time now) {
  const wire::Fetch& question = message.header.fetch();
  if (!message.header.has_fetch() || question.verdict() != wire::Fetch::VERDICT_ASKED) {
    const absl::Status refusal = subscription_.Handle(shard, message, now);
    if (!refusal.ok()) Warn(absl::StrCat("a shard refuses the keeper: ", refusal.message()));
    return;
  }
  const bool is_of_snapshot =
      question.item() != wire::Fetch::ITEM_RECORDS && question.item() != wire::Fetch::ITEM_ARRAYS;
  const bool goes_on =
      is_of_snapshot && (question.offset() > 0 || question.item() == wire::Fetch::ITEM_RELEASE);
  std::optional<Message> answer = Message();
  *answer->header.mutable_fetch() = question;
  answer->header.mutable_fetch()->set_verdict(wire::Fetch::VERDICT_GONE);
  const bool is_in_vain =
      question.item() == wire::Fetch::ITEM_RECORDS && IsStuckAt(question.position().round());
  if (donor_ && (claim_.current() || goes_on) && !is_in_vain)
    answer = donor_->Answer(message, now).value_or(answer);
  if (answer) subscription_.Post(shard, *std::move(answer));
}

bool KeptJob::IsStuckAt(uint64_t round) const {
  const wire::FollowUpdate* update = subscription_.update();
  return update != nullptr && round < update->head().round() && state_ && state_->staging &&
         round >= state_->staging->log().head().round &&
         (subscription_.donors().empty() || subscription_.FirstShardDown());
}

void KeptJob::Tick(absl::Time now) {
  const wire::KeeperStatus before = claim_;
  const bool was_writing = writing_;
  if (!loaded_) Load();
  TakeOutcome(now);
  const wire::FollowUpdate* update = subscription_.update();
  const wire::JobSpec* spec = subscription_.spec();
  if (update != nullptr && !writing_ && !disk_.busy()) {
    TakeUpdate(*update, spec);
    if (unsaved() && now >= retry_at_) Write();
  }
  if (spec != nullptr && seen_spec_ == update->spec() && state_ && claim_.refusal().empty() &&
      claim_.final_weights() == 0) {
    Follow(*update, now);
  }
  if (donor_) donor_->Expire(now);
  Serve(now);

  if (was_writing != writing_ || before.SerializeAsString() != claim_.SerializeAsString())
    subscription_.Hurry();
  wire::Follow own;
  own.set_spec(seen_spec_);
  *own.mutable_keeper() = claim_;
  own.mutable_keeper()->set_writing(writing_);
  own.mutable_keeper()->set_fetched_bytes(subscription_.fetcher().fetched_bytes());
  // It may have to go back to its last snapshot.
  if (state_ && state_->staging && state_->staging->log().applied().history != 0) {
    *own.mutable_cursor() = ToWire(state_->staging->log().applied());
  }
  const auto kept_spec = [&] {
    return claim_.current() ? Serialise(state_->config.spec) : Payload();
  };
  subscription_.Tick(std::move(own), kept_spec, now);
}

void KeptJob::TakeUpdate(const wire::FollowUpdate& update, const wire::JobSpec* spec) {
  const bool is_needed =
      update.spec() == 0 || update.head().history() == claim_.position().history();
  if (!claim_.current() && claim_.position().job() != 0 && is_needed) Load();
  if (std::exchange(seen_spec_, spec != nullptr ? update.spec() : 0) != seen_spec_) {
    claim_.clear_refusal();
    if (spec != nullptr) TakeSpec(*spec);
  }
  const bool is_other = claim_.position().job() != 0 && update.job() != claim_.position().job();
  if (spec != nullptr && update.running() && update.job() != 0 &&
      (is_other || !claim_.refusal().empty())) {
    MakeWayForLiveJob(*spec);
  }
}

wire::KeptFigures KeptJob::figures() const {
  wire::KeptFigures figures;
  figures.set_step(stored_.step());
  figures.set_finished(stored_.final_weights() != 0);
  figures.set_error(std::string((read_error_.ok() ? write_error_ : read_error_).message()));
  return figures;
}

void KeptJob::Tidy() {
  if (!claim_.current() || (is_tidy_ && write_error_.ok()) || writing_ || disk_.busy()) return;
  changes_ = {};
  Write();
}

void KeptJob::Load() {
  Adopt(nullptr);  // First, since there may be no memory for two.
  loaded_ = true;
  seen_spec_ = 0;
  absl::StatusOr<std::unique_ptr<KeptState>> read = disk_.Read();
  read_error_ = read.status();
  if (!read.ok()) Warn(std::string(read_error_.message()));
  Adopt(std::move(read).value_or(nullptr));
  stored_ = claim_;
  stored_.set_current(false);
  changes_.all = !claim_.current();
  write_error_ = absl::OkStatus();
  is_tidy_ = claim_.final_weights() != 0;
}

void KeptJob::Adopt(std::unique_ptr<KeptState> state) {
  step_fetch_.Cancel();
  bulk_fetch_.Cancel();
  donor_.reset();
  next_.reset();
  next_bulk_.reset();
  changes_ = {};
  state_ = std::move(state);
  const bool is_whole = state_ && state_->position().job != 0;
  claim_ = is_whole ? ClaimOf(*state_) : wire::KeeperStatus();
  has_bulk_ = is_whole;
  end_of_bulk_ = 0;
  if (!state_) return;
  log_of_gradients_.Reset(state_->position());
  donor_.emplace(state_->staging ? state_->staging->log() : log_of_gradients_, kMostSnapshots);
  if (!state_->staging) return;
  const HostWeights& weights = state_->staging->weights();
  donor_->Lend({weights.arrays().begin(), weights.arrays().end()}, weights.num_values(),
               [](const void* from, std::span<std::byte> out) {
                 std::copy_n(static_cast<const std::byte*>(from), out.size(), out.begin());
                 return absl::OkStatus();
               });
}

void KeptJob::TakeSpec(const wire::JobSpec& spec) {
  const std::string advice =
      "; give this run a name of its own, or delete the other with `thresher forget --unfinished`";
  if (!read_error_.ok()) return claim_.set_refusal(absl::StrCat(read_error_.message(), advice));
  absl::StatusOr<Config> config = ConfigOfSpec(subscription_.target().job, spec);
  if (!config.ok()) return claim_.set_refusal(std::string(config.status().message()));
  if (state_ && !FirstDifference(state_->config.spec, spec)) return;
  if (claim_.position().job() == 0) return Adopt(std::make_unique<KeptState>(*std::move(config)));
  if (const absl::Status other = CheckSameModel(state_->config.spec, spec); !other.ok()) {
    return claim_.set_refusal(
        absl::StrFormat("the keeper holds step %d of another model under this name: %s%s",
                        claim_.step(), other.message(), advice));
  }
  if (!claim_.current()) return Load();  // It then takes the spec again.
  Adopt(state_->ForOptions(*std::move(config)));
}

void KeptJob::MakeWayForLiveJob(const wire::JobSpec& spec) {
  const absl::StatusOr<std::string> name = disk_.SetAside();
  if (!name.ok()) return Warn(absl::StrCat("cannot keep it: ", name.status().message()));
  if (!name->empty())
    Warn(absl::StrCat("another run has taken its name, so the earlier one is now in ", *name));
  Load();
  TakeSpec(spec);
}

void KeptJob::Follow(const wire::FollowUpdate& update, absl::Time now) {
  const bool is_other = claim_.position().job() != 0 && update.job() != claim_.position().job();
  if (update.job() == 0 || is_other) return;
  const bool disk_reads_state = writing_ || disk_.busy();
  if (std::optional<Staging>& staging = state_->staging) {
    subscription_.Feed(*staging);
    if (!disk_reads_state && !FollowResults(update)) return;
  }
  const uint64_t least_step = state_->staging ? state_->staging->latest_step() : 0;
  step_fetch_.AdvanceAndTime({.all = subscription_.donors(), .least_step = least_step}, now);
  if (step_fetch_.whole()) TakeStep(now);
  if (next_ && !disk_reads_state) Commit(update, now);
  if (claim_.final_weights() != 0) return;
  const bool has_bulk = !state_->staging || FetchBulk(update, now);
  if (has_bulk && !next_ && !step_fetch_.busy() && !writing_) AskForStep(update, now);
}

bool KeptJob::FollowResults(const wire::FollowUpdate& update) {
  Staging& staging = *state_->staging;
  const bool has_pending = claim_.current() && staging.log().next() != nullptr;
  // The workers that had those results have gone, and the job resumes from the snapshot.
  if (has_pending && !update.running() && update.head().history() == claim_.position().history()) {
    next_.reset();
    staging.StartFrom(state_->position());
  }
  const bool overflows = staging.pending_bytes() > 8 * UsualPendingBytes(state_->config);
  if (subscription_.donors().empty() || !update.running() ||
      !(subscription_.HasLost(staging) || overflows))
    return true;
  GoBack();
  return false;
}

// The first try goes back to the last snapshot, since the results after it may be from members that
// have died with them. The second fetches all weights anew, as it must after a sync.
void KeptJob::GoBack() {
  Staging& staging = *state_->staging;
  next_.reset();
  if (claim_.current() && staging.log().next() != nullptr && !std::exchange(rewound_, true)) {
    return staging.StartFrom(state_->position());
  }
  subscription_.Restart(staging);
  claim_ = stored_;
  changes_ = {};
}

bool KeptJob::FetchBulk(const wire::FollowUpdate& update, absl::Time now) {
  bulk_fetch_.AdvanceAndTime({.all = subscription_.donors()}, now);
  if (bulk_fetch_.whole()) {
    bulk_due_ = now + std::max(bulk_fetch_.Interval(now), kUsualLongestInterval);
    if (std::optional<Snapshot> bulk = bulk_fetch_.Take(NumUntrained(state_->config))) {
      has_bulk_ = true;
      end_of_bulk_ = bulk->header.final_weights();
      next_bulk_ = std::move(bulk);
    }
  }
  const bool suffices =
      has_bulk_ && (update.final_weights() == 0 || end_of_bulk_ == update.final_weights());
  if (!bulk_fetch_.busy() && (!suffices || (now >= bulk_due_ && !next_bulk_))) {
    wire::SnapshotRequest request;
    request.set_program(true);
    request.set_limited(true);
    bulk_fetch_.Begin(wire::Fetch::ITEM_BULK, request);
  }
  return suffices;
}

void KeptJob::AskForStep(const wire::FollowUpdate& update, absl::Time now) {
  const std::optional<Staging>& staging = state_->staging;
  const bool ending = update.final_weights() != 0;
  if (subscription_.donors().empty()) return;
  const bool is_urgent = ending || !claim_.current() ||
                         (staging && staging->pending_bytes() > UsualPendingBytes(state_->config));
  const bool is_final_here =
      !staging || !ending || staging->log().head().history == update.head().history();
  if ((staging && !staging->whole()) || !is_final_here || (now < step_due_ && !is_urgent) ||
      update.head().job() == 0)
    return;
  wire::SnapshotRequest request;
  request.set_program(true);
  request.set_limited(true);
  request.set_weights(!staging);
  ListTensors(request);
  step_fetch_.Begin(wire::Fetch::ITEM_STEP, request);
}

// More may keep changing than fits into one snapshot, as with a teacher that is a moving average.
// Small tensors come first, and a large one moves up each time that it is left out.
void KeptJob::ListTensors(wire::SnapshotRequest& request) const {
  std::vector<std::pair<uint64_t, uint32_t>> order;
  for (uint32_t number = 0; number < NumUntrained(state_->config); ++number) {
    const auto found = left_out_.find(number);
    const uint64_t times = found != left_out_.end() ? found->second : 0;
    order.emplace_back(Untrained(state_->config, number).size_bytes() / (1 + times), number);
  }
  std::ranges::sort(order);
  for (const auto& [rank, number] : order) {
    wire::TensorPrint& own = *request.add_tensors();
    own.set_number(number);
    if (state_->Has(number))
      own.set_fingerprint(state_->header.tensors(static_cast<int>(number)).fingerprint());
  }
}

void KeptJob::TakeStep(absl::Time now) {
  std::optional<Snapshot> snapshot = step_fetch_.Take(NumUntrained(state_->config));
  if (!snapshot) return;
  bool lacks_some = false;
  for (const wire::TensorPrint& each : snapshot->header.tensors()) {
    uint32_t& times = left_out_[each.number()];
    times = each.given() ? 0 : times + 1;
    lacks_some |= !each.given() && !state_->Has(each.number());
  }
  step_due_ = lacks_some ? now : now + step_fetch_.Interval(now);
  step_allowed_ = now + std::max(kLongestPullWait / 8, 4 * (now - step_fetch_.started_at));
  const bool has_weights =
      state_->staging || snapshot->weights.size() == TrainedBytes(state_->config);
  if (has_weights && snapshot->header.position().job() == subscription_.update()->job())
    next_ = std::move(snapshot);
}

bool KeptJob::BringWeightsTo(const Position& target, const wire::FollowUpdate& update) {
  Staging& staging = *state_->staging;
  const ResultLog& log = staging.log();
  if (!staging.whole() || staging.IsPast(target) || target.round < log.applied().round) {
    next_.reset();
    return false;
  }
  if (!staging.HasRecordsUpTo(target)) {
    // The worker that was there has died, and the job has not gone on from its results.
    if (!update.running() || update.final_weights() != 0) next_.reset();
    return false;
  }
  const Record* at_target = log.Find(target.round);
  if ((at_target != nullptr ? at_target->before : log.head()) != target) {
    GoBack();
    return false;
  }
  for (uint64_t round = log.applied().round; round < target.round && !changes_.all; ++round) {
    changes_.records.push_back(*log.Find(round));
  }
  if (staging.BringTo(target, next_->header.fingerprint())) return true;
  Warn("the keeper's weights differ from the workers', so it fetches them anew");
  rewound_ = true;
  GoBack();
  return false;
}

void KeptJob::Commit(const wire::FollowUpdate& update, absl::Time now) {
  const Position target = FromWire(next_->header.position());
  if (state_->staging && !BringWeightsTo(target, update)) return;
  Snapshot snapshot = *std::exchange(next_, std::nullopt);
  KeptState& state = *state_;
  auto prints = state.header.tensors();
  for (auto number = static_cast<uint32_t>(prints.size()); number < NumUntrained(state.config);
       ++number) {
    prints.Add()->set_number(number);
  }
  bool is_whole = true;
  for (const wire::TensorPrint& each : snapshot.header.tensors()) {
    is_whole &= each.given();
    if (!each.given() && state.Has(each.number())) continue;
    prints[static_cast<int>(each.number())] = each;
    if (!each.given()) continue;
    state.tensors[each.number()] = CopyOf(snapshot.tensors.at(each.number()));
    changes_.tensors.insert(each.number());
  }
  state.header = std::move(snapshot.header);
  *state.header.mutable_tensors() = std::move(prints);
  const bool is_end = is_whole && state.header.final_weights() == update.final_weights() &&
                      (!state.staging || end_of_bulk_ == update.final_weights());
  if (!is_end) state.header.clear_final_weights();
  state.weights = state.staging ? Payload() : snapshot.weights;
  state.program = state.staging ? CopyOf(snapshot.program) : snapshot.program;
  changes_.bulk |= next_bulk_.has_value();
  if (next_bulk_) state.bulk = std::exchange(next_bulk_, std::nullopt)->program;
  log_of_gradients_.Reset(target);
  rewound_ = false;
  committed_at_ = now;
  claim_ = ClaimOf(state);
  Write();
}

void KeptJob::Write() {
  if (claim_.final_weights() != 0) changes_ = {};
  is_tidy_ = changes_.all;
  writing_ = true;
  disk_.Write(*state_, std::exchange(changes_, {.all = false}));
}

void KeptJob::TakeOutcome(absl::Time now) {
  const std::optional<absl::Status> outcome = disk_.TakeOutcome();
  if (!outcome) return;
  writing_ = false;
  const bool was_failing = !std::exchange(write_error_, *outcome).ok();
  if (!outcome->ok()) {
    changes_ = {};
    retry_at_ = now + kRetryInterval;
    return Warn(
        absl::StrCat(outcome->message(), "; what was stored before is whole, and the job goes on"));
  }
  stored_ = ClaimOf(*state_);
  stored_.set_current(false);
  last_warning_.clear();
  const std::string job = Quote(subscription_.target().job);
  if (stored_.final_weights() != 0) {
    log_.Info(
        absl::StrFormat("job %s: its final weights, of step %d, are kept", job, stored_.step()));
  } else if (was_failing) {
    log_.Info(absl::StrFormat("job %s is being kept again, from step %d", job, stored_.step()));
  }
}

bool KeptJob::AwaitsFresher(absl::Time now) {
  const absl::Time came_at = pull_came_at_.emplace(pull_came_at_.value_or(now));
  const absl::Time deadline = came_at + kLongestPullWait;
  const bool can_come =
      !subscription_.donors().empty() && claim_.current() && claim_.final_weights() == 0;
  const bool is_small = TrainedBytes(state_->config) <= kSnapshotTensorBytes;
  if (can_come && is_small && committed_at_ < came_at && std::max(now, step_allowed_) < deadline) {
    step_due_ = std::min(step_due_, step_allowed_);
    return true;
  }
  pull_came_at_.reset();
  return false;
}

std::optional<ByteSource> KeptJob::SnapshotFor(const Donor::Want& want) {
  const KeptState& state = *state_;
  Snapshot snapshot = {
      state.header, want.request.weights() ? state.weights : Payload(), state.tensors, {}};
  snapshot.header.clear_tensors();
  if (want.request.program())
    snapshot.program = want.item == wire::Fetch::ITEM_BULK ? state.bulk : state.program;
  std::vector<uint64_t> fingerprints;
  for (const wire::TensorPrint& each : state.header.tensors())
    fingerprints.push_back(each.fingerprint());
  Snapshot::ChooseTensors(state.config, want.request, fingerprints,
                          std::bind_front(&KeptState::Has, &state), snapshot.header);
  const bool suffices = want.request.limited() ||
                        std::ranges::all_of(snapshot.header.tensors(), &wire::TensorPrint::given);
  if (!suffices)
    Warn("a newcomer has other frozen weights than the job, and the keeper has yet to get those");
  ByteSource::Reader weights;
  const bool needs_copy = want.request.weights() && state.staging;
  if (needs_copy && claim_.current()) weights = disk_.CopyWeights(state);
  snapshot.header.set_weights_bytes(needs_copy ? TrainedBytes(state.config) : 0);
  const bool can_give = claim_.current() && suffices && (weights || !needs_copy);
  return can_give ? std::optional(snapshot.Lay(std::move(weights))) : std::nullopt;
}

void KeptJob::Serve(absl::Time now) {
  for (uint64_t key = 0; donor_ && (key = donor_->NextWanted()) != 0;) {
    const Donor::Want& want = *donor_->FindWant(key);
    if (want.request.weights() && !want.request.program() && AwaitsFresher(now)) return;
    donor_->Offer(key, SnapshotFor(want));
  }
}

void KeptJob::Warn(const std::string& text) {
  if (std::exchange(last_warning_, text) == text) return;
  log_.Warn(absl::StrFormat("job %s: %s", Quote(subscription_.target().job), text));
}

}  // namespace thresher
