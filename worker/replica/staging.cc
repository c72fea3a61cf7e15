#include "worker/replica/staging.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "common/wire/codec.h"
#include "kernels/coding.h"
#include "worker/elastic/donor.h"
#include "worker/replica/options.h"

namespace thresher {
namespace {

// Calls visit(index, mean) for each selected value. Returns false if the list does not ascend.
template <typename Visitor>
bool ForEachMean(const JobShape& shape, const Selection& selection, const uint8_t* coded,
                 Visitor visit) {
  RunReader reader(selection, shape.grain());
  const WireType wire = shape.wire();
  std::vector<float> means(SizeOf(wire, reader.num_values()) / BlockBytes(wire) *
                           BlockValues(wire));
  DecodeValues(wire, coded, reader.num_values(), means.data());
  std::array<uint64_t, kIndexBatch> batch;
  uint64_t next = 0;
  for (std::span<const uint64_t> starts; !(starts = reader.Read(batch)).empty();) {
    for (const uint64_t start : starts) {
      const uint64_t length = std::min<uint64_t>(reader.length(), reader.num_values() - next);
      for (uint64_t i = 0; i < length; ++i) visit(start + i, means[next++]);
    }
  }
  return reader.status().ok();
}

}  // namespace

Staging::Staging(const Config& config)
    : config_(config), arrays_(HasMomentum(config.spec.replication()) ? 2 : 1) {
  const uint64_t size = config.shape.num_grains() * config.shape.grain();
  for (std::vector<float>& array : arrays_) array.resize(size);
  rounds_.resize((size + kPartValues - 1) / kPartValues);
  Restart();
}

void Staging::StartFrom(const Position& position) {
  std::ranges::fill(rounds_, position.round);
  missing_.clear();
  latest_step_ = position.step;
  feed_.emplace(start_ = position);
}

void Staging::Advance(Fetcher& fetcher, uint64_t least_step) {
  if (feed_) {
    std::ranges::move(feed_->Advance(fetcher, config_.shape), std::back_inserter(records_));
    if (feed_->failed()) Restart();
  }
  asked_.remove_if([&](const std::shared_ptr<const Request>& request) {
    if (!request->open()) TakePart(*request);
    return !request->open();
  });
  for (; !missing_.empty() && (asked_.empty() || fetcher.HasRoom()); missing_.pop_front()) {
    wire::Fetch question;
    question.set_item(wire::Fetch::ITEM_ARRAYS);
    question.set_key(missing_.front());
    question.mutable_position()->set_step(feed_ ? start_.step : least_step);
    asked_.push_back(fetcher.Ask(std::move(question)));
  }
}

uint64_t Staging::done_bytes() const {
  const uint64_t parts = rounds_.size() - missing_.size() - asked_.size();
  return std::min(size_bytes(), parts * kPartValues * arrays_.size() * sizeof(float));
}

bool Staging::HasRecordsUpTo(const Position& target) const {
  return feed_ && feed_->cursor().round >= target.round;
}

bool Staging::BringTo(const Position& target, uint64_t fingerprint) {
  Position reached = start_;
  for (const Record& record : records_) {
    if (reached.round == target.round) break;
    if (!Apply(record)) return false;
    reached = record.after;
  }
  return reached == target && Fingerprint() == fingerprint;
}

void Staging::Restart() {
  missing_.resize(rounds_.size());
  std::iota(missing_.begin(), missing_.end(), uint64_t{0});
  asked_.clear();
  latest_step_ = 0;
  feed_.reset();
  records_.clear();
}

void Staging::TakePart(const Request& request) {
  const uint64_t part = request.question.key();
  const Range values = ValuesOfPart(part, arrays_[0].size());
  const uint64_t size_bytes = values.size() * sizeof(float);
  const Position position = FromWire(request.answer.position());
  if (!request.given() || request.bytes.size() != arrays_.size() * size_bytes ||
      (feed_ && position.round < start_.round)) {
    return missing_.push_back(part);
  }
  if (!feed_) feed_.emplace(start_ = position);
  rounds_[part] = position.round;
  latest_step_ = std::max(latest_step_, position.step);
  for (size_t i = 0; i < arrays_.size(); ++i) {
    std::memcpy(&arrays_[i][values.begin], &request.bytes.bytes()[i * size_bytes], size_bytes);
  }
}

// As SharedWeights does it.
bool Staging::Apply(const Record& record) {
  const absl::StatusOr<Results> results = Results::Open(record.bytes, config_.shape);
  if (!results.ok()) return false;
  const wire::Replication& options = config_.spec.replication();
  const bool moves = arrays_.size() > 1 && !results->header.replica_status().waiting();
  const Sharing sharing = {
      .shared = arrays_[0].data(),
      .momentum = moves ? arrays_[1].data() : nullptr,
      .step = OuterStepOf(options, static_cast<int>(results->header.workers()))};
  const auto lacks = [&](uint64_t part) { return rounds_[part] <= record.before.round; };
  const auto add = [&](uint64_t i, float mean) {
    if (lacks(i / kPartValues)) AddMean(sharing, i, mean);
  };
  for (size_t shard = 0; shard < results->means.size(); ++shard) {
    if (!ForEachMean(config_.shape, results->selections[shard], results->means[shard], add)) {
      return false;
    }
  }
  for (uint64_t part = 0; part < rounds_.size() && moves && !results->header.skipped(); ++part) {
    const Range values = lacks(part) ? ValuesOfPart(part, arrays_[0].size()) : Range{};
    for (uint64_t i = values.begin; i < values.end; ++i) StepByMomentum(sharing, i);
  }
  return true;
}

uint64_t Staging::Fingerprint() const {
  uint64_t fingerprint = 0;
  for (size_t tensor = 0; tensor < config_.layout.tensors().size(); ++tensor) {
    const Range values = config_.layout.RangeOf(tensor);
    for (uint64_t i = values.begin; i < values.end; ++i) {
      fingerprint += FingerprintOf(i, arrays_[0][i]);
    }
  }
  return fingerprint;
}

}  // namespace thresher
