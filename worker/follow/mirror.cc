#include "worker/follow/mirror.h"

#include <algorithm>

#include "worker/replica/model_tensors.h"

namespace thresher {
namespace {

// A keeper may still be fetching the tensors that it is asked for.
constexpr absl::Duration kPause = absl::Milliseconds(500);
// A program that never refreshes must not collect notes on ever new topics.
constexpr size_t kMostTopics = 1U << 15;

}  // namespace

Mirror::Mirror(Config config, Subscription& subscription, Options options)
    : config_(std::move(config)),
      subscription_(subscription),
      options_(std::move(options)),
      fetch_(subscription.fetcher(),
             Mix(subscription.id() ^ subscription.fetcher().fetched_bytes())),
      offsets_(1) {
  for (size_t tensor = 0; tensor < config_.layout.tensors().size(); ++tensor) {
    offsets_.push_back(offsets_.back() + Trained(config_, tensor).size_bytes());
  }
  WantAllTensors();
  // A keeper answers nothing while it stores a step. A longer queue keeps the link busy meanwhile.
  if (options_.once) subscription.fetcher().set_queueing(absl::Milliseconds(600));
}

void Mirror::Advance(absl::Time now) {
  const wire::FollowUpdate* update = subscription_.update();
  if (update == nullptr) return;
  if (!copy_ && !whole_ && MovesByResults(config_) && !subscription_.donors().empty() &&
      (!options_.once || !update->kept() || fetch_.num_failures() > 0)) {
    fetch_.Cancel();
    copy_.emplace(config_);
  }
  if (copy_) AdvanceCopy();
  const bool lacks_weights = !copy_ && !whole_;
  const bool lacks_tensors = !wanted_.empty() && (!copy_ || copy_->whole());
  if (!fetch_.busy() && (lacks_weights || lacks_tensors) && now >= next_ask_) {
    wire::SnapshotRequest request;
    request.set_limited(true);
    request.set_weights(lacks_weights);
    for (const uint32_t number : wanted_) {
      wire::TensorPrint& own = *request.add_tensors();
      own.set_number(number);
      const auto known = options_.fingerprints.find(number);
      if (known != options_.fingerprints.end()) own.set_fingerprint(known->second);
    }
    fetch_.Begin(wire::Fetch::ITEM_STEP, request);
  }
  fetch_.Advance({subscription_.donors()}, now);
  if (fetch_.whole()) TakeSnapshot(now);
}

std::optional<Position> Mirror::cursor() const {
  if (!copy_ || copy_->log().head().history == 0) return std::nullopt;
  return copy_->log().head();
}

void Mirror::AskForNewer() {
  if (!whole_ || subscription_.donors().empty() || up_to_date()) return;
  fetch_.Cancel();
  whole_.reset();
  WantAllTensors();
}

bool Mirror::ready() const {
  return wanted_.empty() && (copy_ ? copy_->level() : whole_.has_value());
}

bool Mirror::up_to_date() const {
  const wire::FollowUpdate* update = subscription_.update();
  if (update == nullptr) return true;
  if (!copy_) return update->final_weights() != 0 && update->head().history() == position().history;
  return !subscription_.IsAhead(*copy_) && !subscription_.HasLost(*copy_);
}

uint64_t Mirror::done_bytes() const {
  uint64_t bytes = copy_ ? copy_->done_bytes() : (whole_ ? offsets_.back() : 0);
  for (const auto& [number, tensor] : tensors_) bytes += tensor.size();
  return std::min(size_bytes(),
                  bytes + (fetch_.download() != nullptr ? fetch_.download()->bytes().size() : 0));
}

uint64_t Mirror::size_bytes() const {
  uint64_t bytes = copy_ ? copy_->size_bytes() : offsets_.back();
  for (const auto& [number, tensor] : tensors_) bytes += tensor.size();
  for (const uint32_t number : wanted_) bytes += Untrained(config_, number).size_bytes();
  return bytes;
}

Mirror::Arrival Mirror::ArrivingWeights() const {
  if (whole_) return {whole_transfer_, whole_->weights.bytes()};
  if (copy_ || fetch_.download() == nullptr) return {};
  return {fetch_.key(), SectionReader::AfterHeader(fetch_.download()->bytes())};
}

const Position& Mirror::position() const {
  return copy_ ? copy_->log().applied() : whole_position_;
}

std::span<const uint8_t> Mirror::Weights(size_t tensor, std::vector<uint8_t>& room) const {
  const wire::ModelTensor& form = Trained(config_, tensor);
  if (whole_) return whole_->weights.bytes().subspan(offsets_[tensor], form.size_bytes());
  if (!copy_) return {};
  const std::span<const float> values = copy_->weights().Tensor(tensor);
  if (ValueBytes(form) == sizeof(float)) {
    return {reinterpret_cast<const uint8_t*>(values.data()), values.size_bytes()};
  }
  room.resize(form.size_bytes());
  ToOwnType(form, values, room.data());
  return room;
}

std::vector<wire::Note> Mirror::TakeNotes() {
  std::vector<wire::Note> notes;
  for (auto& [topic, entry] : std::exchange(notes_, {})) notes.push_back(std::move(entry.second));
  return notes;
}

void Mirror::AdvanceCopy() {
  Staging& copy = *copy_;
  subscription_.Feed(copy);
  const auto keep_note = [&](const Results& results) {
    const wire::ReplicaStatus& all = results.header.replica_status();
    moved_ |= !results.header.skipped();
    if (!all.has_note() || notes_.size() == kMostTopics) return;
    notes_[all.note().topic()] = {results.record.before.round, all.note()};
  };
  const bool fits = !copy.whole() || copy.ApplyUpTo(UINT64_MAX, keep_note);
  // What it has is better than nothing, until there is somebody who has more. A fixed job whose
  // workers have all paused still takes rounds, which change nothing.
  const bool has_paused = !config_.elastic() && copy.level() && copy.stranded() &&
                          subscription_.update()->head().trained() <= copy.log().head().trained &&
                          subscription_.update()->job() == copy.log().head().job;
  if (fits && (!subscription_.HasLost(copy) || subscription_.donors().empty() || has_paused))
    return;
  subscription_.Restart(copy);
  fetch_.Cancel();
  moved_ = true;
  notes_.clear();
  WantAllTensors();
}

void Mirror::WantAllTensors() {
  for (uint32_t number = 0; number < NumUntrained(config_); ++number) {
    const wire::ModelTensor& form = Untrained(config_, number);
    if (!form.keys().empty() && !form.dtype().empty()) wanted_.insert(number);
  }
}

void Mirror::TakeSnapshot(absl::Time now) {
  std::optional<Snapshot> snapshot = fetch_.Take(NumUntrained(config_));
  const bool brings_weights = !copy_ && !whole_;
  if (!snapshot || snapshot->tensors.empty()) next_ask_ = now + kPause;
  if (!snapshot || (brings_weights && snapshot->weights.size() != offsets_.back())) return;
  wanted_.clear();
  for (const wire::TensorPrint& each : snapshot->header.tensors()) {
    if (!each.given()) {
      wanted_.insert(each.number());
      continue;
    }
    tensors_[each.number()] = snapshot->tensors.at(each.number());
    const auto known = options_.fingerprints.find(each.number());
    if (known != options_.fingerprints.end()) known->second = each.fingerprint();
  }
  if (wanted_.empty()) next_ask_ = now;
  const Position position = FromWire(snapshot->header.position());
  std::erase_if(notes_, [&](const auto& entry) { return entry.second.first < position.round; });
  if (!brings_weights) return;
  moved_ |= position.history != whole_position_.history;
  whole_transfer_ = fetch_.key();
  whole_position_ = position;
  whole_position_.trained = snapshot->header.step();
  whole_ = std::move(snapshot);
}

}  // namespace thresher
