#include "worker/replica/state_transfer.h"

#include "common/job/limits.h"

namespace thresher {
namespace {

// Donors that refuse are asked in turn, with this pause.
constexpr absl::Duration kPause = absl::Milliseconds(50);
// A restarted shard has heard from all who are there well before this.
constexpr absl::Duration kLongestSetback = absl::Seconds(10);

}  // namespace

StateTransfer::StateTransfer(Worker& worker, SharedWeights& weights, const Log& log, Payload note,
                             uint64_t seed)
    : worker_(worker),
      rosters_(*worker.roster_client()),
      weights_(weights),
      config_(worker.config()),
      note_(std::move(note)),
      progress_(log, absl::StrCat("job ", Quote(config_.job), ": getting the job's state")),
      key_(seed) {}

absl::Status StateTransfer::Begin(bool with_bulk) {
  AskFor(sends_gradients() ? wire::Fetch::ITEM_STEP : wire::Fetch::ITEM_BULK);
  if (sends_gradients()) return absl::OkStatus();
  if (!with_bulk) state_ = State::kFetchingWeights;
  staging_.emplace(config_);
  // A worker that has only been away needs no more than the results that it has missed.
  const Position own = rosters_.result_log().committed();
  const wire::RosterUpdate* update = rosters_.update();
  if (own.step == 0 || update == nullptr || own.round > update->head().round() ||
      own.step > update->head().step()) {
    return absl::OkStatus();
  }
  THRESHER_RETURN_IF_ERROR(weights_.CopyTo(staging_->arrays()));
  staging_->StartFrom(own);
  return absl::OkStatus();
}

absl::StatusOr<bool> StateTransfer::Advance(absl::Time now) {
  const wire::RosterUpdate* update = rosters_.update();
  if (staging_ && update != nullptr && state_ != State::kVerifying) {
    // Members are at most a round apart.
    staging_->Advance(rosters_.fetcher(), std::max<uint64_t>(1, update->head().step()) - 1);
  }
  const bool needless =
      !before_claim_ && update != nullptr && (rosters_.IsNearHead() || HasGoneBack(*update, now));
  const News news = Observe(now);
  ReportProgress(now, /*last=*/false);
  if (news == News::kGarbled || needless) {
    THRESHER_RETURN_IF_ERROR(End(news == News::kGarbled ? State::kGarbled : State::kAbandoned));
    return true;
  }
  if (news == News::kPending) return false;
  THRESHER_RETURN_IF_ERROR(news == News::kFailed ? Retry(now) : GoOn(now));
  return true;
}

bool StateTransfer::HasGoneBack(const wire::RosterUpdate& update, absl::Time now) {
  if (update.head().step() >= furthest_step_) {
    furthest_step_ = update.head().step();
    furthest_at_ = now;
  }
  return now > furthest_at_ + kLongestSetback;
}

StateTransfer::News StateTransfer::Observe(absl::Time now) {
  const auto here_if = [](bool condition) { return condition ? News::kHere : News::kPending; };
  const wire::RosterUpdate* update = rosters_.update();
  const Position target = FromWire(snapshots_.step.header.position());
  switch (state_) {
    case State::kChoosingDonor:
      if (now >= wake_at_) wake_at_ = absl::InfiniteFuture();
      return here_if(update != nullptr && !update->donors().empty() &&
                     wake_at_ == absl::InfiniteFuture());
    case State::kAwaitingSnapshot:
    case State::kFetchingSnapshot: return ObserveDownload(now);
    case State::kFetchingWeights: return here_if(staging_->whole());
    case State::kFetchingResults:
      if (!staging_->whole() || staging_->IsPast(target)) return News::kFailed;
      return here_if(staging_->HasRecordsUpTo(target));
    default:
      return staging_->BringTo(target, snapshots_.step.header.fingerprint()) ? News::kHere
                                                                             : News::kGarbled;
  }
}

StateTransfer::News StateTransfer::ObserveDownload(absl::Time now) {
  download_->Advance(rosters_.fetcher());
  if (download_->failed()) return News::kFailed;
  if (state_ == State::kAwaitingSnapshot) {
    if (!download_->started()) return now >= wake_at_ ? News::kFailed : News::kPending;
    if (!sends_gradients()) return News::kHere;
    const auto first =
        download_->bytes().first(std::min<size_t>(download_->bytes().size(), kFetchBytes));
    wire::SnapshotHeader& header = opened_.emplace().header;
    const bool fits = SectionReader(Payload({first.begin(), first.end()})).ReadHeader(header) &&
                      header.weights_bytes() == weights_.size_bytes() &&
                      !rosters_.IsForeign(header.position());
    return fits ? News::kHere : News::kGarbled;
  }
  if (!download_->whole()) return News::kPending;
  fetched_bytes_ += download_->size_bytes();
  opened_ = Snapshot::Open(std::move(*download_).Finish());
  download_.reset();
  return opened_ && !rosters_.IsForeign(opened_->header.position()) ? News::kHere : News::kGarbled;
}

absl::Status StateTransfer::GoOn(absl::Time now) {
  switch (state_) {
    case State::kChoosingDonor: StartDownload(now); break;
    case State::kAwaitingSnapshot:
      state_ = State::kFetchingSnapshot;
      wake_at_ = absl::InfiniteFuture();
      if (!sends_gradients()) break;
      before_claim_ = rosters_.result_log().committed();
      Claim(opened_->header);
      break;
    case State::kFetchingSnapshot: return TakeSnapshot(now);
    // The last snapshot is taken when all else is here, so that the job has barely moved on from
    // it.
    case State::kFetchingWeights: AskFor(wire::Fetch::ITEM_STEP); break;
    case State::kFetchingResults: state_ = State::kVerifying; break;
    default:
      THRESHER_RETURN_IF_ERROR(worker_.Forfeit());
      THRESHER_RETURN_IF_ERROR(weights_.Replace(staging_->arrays()));
      Claim(snapshots_.step.header);
      ReportProgress(now, /*last=*/true);
      return End(State::kDone);
  }
  return absl::OkStatus();
}

void StateTransfer::ReportProgress(absl::Time now, bool last) {
  uint64_t done_bytes = fetched_bytes_ + (download_ ? download_->bytes().size() : 0);
  uint64_t size_bytes = fetched_bytes_ + (download_ ? download_->size_bytes() : 0);
  done_bytes += staging_ ? staging_->done_bytes() : 0;
  size_bytes += staging_ ? staging_->size_bytes() : 0;
  progress_.Report(done_bytes, size_bytes, now, last);
}

void StateTransfer::AskFor(wire::Fetch::Item item) {
  request_.set_item(item);
  state_ = State::kChoosingDonor;
}

void StateTransfer::StartDownload(absl::Time now) {
  const wire::RosterUpdate& update = *rosters_.update();
  request_.set_worker(
      update.donors(static_cast<int>(num_retries_ % static_cast<uint64_t>(update.donors_size()))));
  request_.set_key((key_ = Mix(key_ + 1)) | 1);
  // A worker that has trained less can have had more rounds than the job.
  const uint64_t own = std::min(rosters_.result_log().committed().step, update.head().step());
  const uint64_t least = std::max(own, staging_ ? staging_->latest_step() : 0);
  request_.mutable_position()->set_step(request_.item() == wire::Fetch::ITEM_STEP ? least : 0);
  download_.emplace(request_, note_);
  wake_at_ = now + patience_;
  state_ = State::kAwaitingSnapshot;
}

absl::Status StateTransfer::TakeSnapshot(absl::Time now) {
  Release();
  if (request_.item() == wire::Fetch::ITEM_BULK) {
    snapshots_.bulk = std::move(opened_);
    state_ = State::kFetchingWeights;
    return absl::OkStatus();
  }
  snapshots_.step = *std::move(opened_);
  state_ = State::kFetchingResults;
  if (!sends_gradients()) return absl::OkStatus();
  before_claim_.reset();
  ReportProgress(now, /*last=*/true);
  THRESHER_RETURN_IF_ERROR(worker_.Forfeit());
  return End(State::kDone);
}

absl::Status StateTransfer::Retry(absl::Time now) {
  if (state_ == State::kFetchingResults) {
    state_ = State::kFetchingWeights;
    return absl::OkStatus();
  }
  if (before_claim_) return End(State::kAbandoned);
  Release();
  ++num_retries_;
  if (now >= wake_at_) patience_ *= 2;
  wake_at_ = now + kPause;
  state_ = State::kChoosingDonor;
  return absl::OkStatus();
}

void StateTransfer::Release() {
  download_.reset();
  if (request_.worker() == 0) return;
  wire::Fetch release = request_;
  release.set_item(wire::Fetch::ITEM_RELEASE);
  rosters_.fetcher().Tell(release);
  request_.clear_worker();
}

void StateTransfer::Claim(const wire::SnapshotHeader& header) {
  worker_.Reposition(FromWire(header.position()));
  rosters_.Amend().set_fetching(true);
  if (rosters_.status().contact() == wire::MemberStatus::CONTACT_NONE) {
    rosters_.Amend().set_contact(wire::MemberStatus::CONTACT_LAPSED);
  }
  rosters_.AskToJoin(RosterClient::Terms::kCaughtUp);
}

absl::Status StateTransfer::End(State how) {
  Release();
  state_ = how;
  if (before_claim_) {
    rosters_.Amend().set_fetching(false);
    worker_.Reposition(*before_claim_);
  }
  return absl::OkStatus();
}

}  // namespace thresher
