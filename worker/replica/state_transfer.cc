#include "worker/replica/state_transfer.h"

#include "common/job/limits.h"
#include "common/status.h"
#include "worker/replica/model_tensors.h"

namespace thresher {
namespace {

// A restarted shard has heard from all who are there well before this.
constexpr absl::Duration kLongestSetback = absl::Seconds(10);
constexpr size_t kLongestHeader = size_t{32} * kMaxTensors;

}  // namespace

StateTransfer::StateTransfer(Worker& worker, SharedWeights& weights, const Log& log,
                             wire::SnapshotRequest request, uint64_t seed)
    : worker_(worker),
      rosters_(*worker.roster_client()),
      weights_(weights),
      config_(worker.config()),
      request_(std::move(request)),
      progress_(log, absl::StrCat("job ", Quote(config_.job), ": getting the job's state")),
      fetch_(rosters_.fetcher(), seed) {}

absl::Status StateTransfer::Begin(bool with_bulk, bool asks_keeper) {
  asks_keeper_ = asks_keeper;
  state_ = State::kFetchingWeights;
  if (sends_gradients() || with_bulk)
    AskFor(sends_gradients() ? wire::Fetch::ITEM_STEP : wire::Fetch::ITEM_BULK);
  if (sends_gradients()) return absl::OkStatus();
  staging_.emplace(config_);
  // A worker that has only been away needs no more than the results that it has missed.
  const Position own = rosters_.result_log().committed();
  const wire::RosterUpdate* update = rosters_.update();
  if (own.step == 0 || update == nullptr || own.round > update->head().round() ||
      own.step > update->head().step()) {
    return absl::OkStatus();
  }
  THRESHER_RETURN_IF_ERROR(weights_.CopyTo(staging_->weights().arrays()));
  staging_->StartFrom(own);
  began_with_own_ = true;
  return absl::OkStatus();
}

absl::StatusOr<bool> StateTransfer::Advance(absl::Time now) {
  const wire::RosterUpdate* update = rosters_.update();
  if (staging_ && update != nullptr && state_ != State::kVerifying) {
    if (staging_->stranded()) {
      // No records lead on from the keeper's weights, if those are from before a sync.
      asks_keeper_ &= std::exchange(began_with_own_, false);
      staging_->Restart();
    }
    // Members are at most a round apart.
    staging_->Advance(rosters_.fetcher(), {.keeper = asks_keeper_ ? update->keeper() : 0},
                      std::max<uint64_t>(1, update->head().step()) - 1);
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
  if (news == News::kFailed && state_ == State::kFetchingResults) {
    state_ = State::kFetchingWeights;
  } else {
    THRESHER_RETURN_IF_ERROR(news == News::kFailed ? End(State::kAbandoned) : GoOn(now));
  }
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
  const Position target = FromWire(snapshots_.step.header.position());
  switch (state_) {
    case State::kFetchingSnapshot: return ObserveSnapshot(now);
    case State::kFetchingWeights: return here_if(staging_->whole());
    case State::kFetchingResults:
      if (!staging_->whole() || staging_->IsPast(target)) return News::kFailed;
      return here_if(staging_->HasRecordsUpTo(target));
    default:
      return staging_->BringTo(target, snapshots_.step.header.fingerprint()) ? News::kHere
                                                                             : News::kGarbled;
  }
}

StateTransfer::News StateTransfer::ObserveSnapshot(absl::Time now) {
  SnapshotFetch::Donors donors;
  if (const wire::RosterUpdate* update = rosters_.update()) {
    donors.all = {update->donors().data(), static_cast<size_t>(update->donors_size())};
    // A worker that has trained less can have had more rounds than the job.
    const uint64_t own = std::min(rosters_.result_log().committed().step, update->head().step());
    if (fetch_.item() == wire::Fetch::ITEM_STEP) {
      donors.least_step = std::max(own, staging_ ? staging_->latest_step() : 0);
    } else if (asks_keeper_) {
      donors.first = update->keeper();
    }
  }
  fetch_.Advance(donors, now);
  const Download* download = fetch_.download();
  if (download == nullptr) return before_claim_ ? News::kFailed : News::kPending;
  if (sends_gradients() && !before_claim_ && download->started() && !ClaimEarly(*download)) {
    return News::kGarbled;
  }
  if (!fetch_.whole()) return News::kPending;
  fetched_bytes_ += download->size_bytes();
  opened_ = fetch_.Take(NumUntrained(config_));
  const bool fits = opened_ && !rosters_.IsForeign(opened_->header.position()) &&
                    std::cmp_equal(opened_->tensors.size(), opened_->header.tensors_size());
  return fits ? News::kHere : News::kGarbled;
}

bool StateTransfer::ClaimEarly(const Download& download) {
  // A header that lists many tensors is longer than one part.
  const auto first =
      download.bytes().first(std::min<size_t>(download.bytes().size(), kLongestHeader));
  wire::SnapshotHeader header;
  if (!SectionReader(Payload({first.begin(), first.end()})).ReadHeader(header)) {
    return !download.whole() && first.size() < kLongestHeader;
  }
  if (header.weights_bytes() != weights_.size_bytes() || rosters_.IsForeign(header.position()))
    return false;
  before_claim_ = rosters_.result_log().committed();
  Claim(header);
  return true;
}

absl::Status StateTransfer::GoOn(absl::Time now) {
  switch (state_) {
    case State::kFetchingSnapshot: return TakeSnapshot(now);
    // The last snapshot is taken when all else is here, so that the job has barely moved on from
    // it.
    case State::kFetchingWeights: AskFor(wire::Fetch::ITEM_STEP); break;
    case State::kFetchingResults: state_ = State::kVerifying; break;
    default:
      THRESHER_RETURN_IF_ERROR(worker_.Forfeit());
      THRESHER_RETURN_IF_ERROR(weights_.Replace(staging_->weights().arrays()));
      Claim(snapshots_.step.header);
      ReportProgress(now, /*last=*/true);
      return End(State::kDone);
  }
  return absl::OkStatus();
}

void StateTransfer::ReportProgress(absl::Time now, bool last) {
  const Download* download = fetch_.download();
  uint64_t done_bytes = fetched_bytes_ + (download != nullptr ? download->bytes().size() : 0);
  uint64_t size_bytes = fetched_bytes_ + (download != nullptr ? download->size_bytes() : 0);
  done_bytes += staging_ ? staging_->done_bytes() : 0;
  size_bytes += staging_ ? staging_->size_bytes() : 0;
  progress_.Report(done_bytes, size_bytes, now, last);
}

void StateTransfer::AskFor(wire::Fetch::Item item) {
  wire::SnapshotRequest request = request_;
  request.set_weights(sends_gradients());
  if (item == wire::Fetch::ITEM_STEP && !sends_gradients()) request.clear_tensors();
  fetch_.Begin(item, request);
  state_ = State::kFetchingSnapshot;
}

absl::Status StateTransfer::TakeSnapshot(absl::Time now) {
  if (fetch_.item() == wire::Fetch::ITEM_BULK) {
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

void StateTransfer::Claim(const wire::SnapshotHeader& header) {
  worker_.Reposition(FromWire(header.position()));
  rosters_.Amend().set_fetching(true);
  if (rosters_.status().contact() == wire::MemberStatus::CONTACT_NONE) {
    rosters_.Amend().set_contact(wire::MemberStatus::CONTACT_LAPSED);
  }
  rosters_.AskToJoin(RosterClient::Terms::kCaughtUp);
}

absl::Status StateTransfer::End(State how) {
  fetch_.Cancel();
  state_ = how;
  if (before_claim_) {
    rosters_.Amend().set_fetching(false);
    worker_.Reposition(*before_claim_);
  }
  return absl::OkStatus();
}

}  // namespace thresher
