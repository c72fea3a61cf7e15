#include "worker/replica/staging.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/cpu_sum.h"
#include "worker/elastic/donor.h"
#include "worker/replica/options.h"

namespace thresher {

Staging::Staging(const Config& config)
    : config_(config), arrays_(HasMomentum(config.spec.replication()) ? 2 : 1) {
  const uint64_t size = config.shape.num_grains() * config.shape.grain();
  for (std::vector<float>& array : arrays_) array.resize(size);
  rounds_.resize((size + kPartValues - 1) / kPartValues);
  for (size_t tensor = 0; tensor < config.layout.tensors().size(); ++tensor) {
    const Range values = config.layout.RangeOf(tensor);
    if (!values.empty()) shared_.push_back({values, &arrays_[0][values.begin]});
  }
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
  const Range all = {0, arrays_[0].size()};
  return reached == target && Run(Sweep::kSurvey, {}, {}, all).fingerprint == fingerprint;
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

bool Staging::Apply(const Record& record) {
  const absl::StatusOr<Results> results = Results::Open(record.bytes, config_.shape);
  if (!results.ok() || results->header.skipped()) return results.ok();
  const Sharing arrays = {.shared = arrays_[0].data(),
                          .momentum = arrays_.size() > 1 ? arrays_[1].data() : nullptr,
                          .holds_weights = true};
  Sharing sharing = ForResult(arrays, config_, static_cast<int>(results->header.workers()),
                              results->header.replica_status());
  sharing.kept = 1;  // The copy has no unsent change to decay.
  const std::vector<Update> updates = results->Updates();
  for (uint64_t part = 0; part < rounds_.size(); ++part) {
    if (rounds_[part] > record.before.round) continue;
    Run(Sweep::kRebase, sharing, updates, ValuesOfPart(part, arrays_[0].size()));
  }
  return true;
}

Survey Staging::Run(Sweep sweep, const Sharing& sharing, std::span<const Update> updates,
                    Range values) const {
  const Gradient weights = {shared_, {}};
  return CpuSum{passes_, weights, nullptr, config_.shape.grain(), config_.shape.wire()}
      .SettleAndSweep(sweep, sharing, updates, values);
}

}  // namespace thresher
