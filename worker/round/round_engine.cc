#include "worker/round/round_engine.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "worker/methods/method.h"

namespace thresher {
namespace {

constexpr size_t kShardsExplained = 8;

// Roughly: the job's names, framing, encryption and TCP's headers add to it.
uint64_t SizeOnLink(const Message& message) {
  return 200 + message.header.ByteSizeLong() + message.payload.size() * 21 / 20;
}

// Orders causes, so that a timeout reports the gravest: ranks look late to some shards while they
// wait for another. A cause that is not listed is why a rank has left, and is the gravest of all.
int Gravity(Cause cause) {
  constexpr std::array kRising = {Cause::kUnknown,    Cause::kShardSlow, Cause::kRankLate,
                                  Cause::kRankAbsent, Cause::kRankLost,  Cause::kShardUnreachable};
  return static_cast<int>(std::ranges::find(kRising, cause) - kRising.begin());
}

}  // namespace

absl::StatusOr<std::unique_ptr<RoundEngine>> RoundEngine::Create(Config config,
                                                                 uint64_t incarnation,
                                                                 std::vector<Outgoing>& outbox,
                                                                 Session::Origin origin) {
  THRESHER_ASSIGN_OR_RETURN(std::unique_ptr<Method> method, MakeMethod(config.spec));
  return std::unique_ptr<RoundEngine>(
      new RoundEngine(std::move(config), std::move(method), incarnation, outbox, origin));
}

RoundEngine::RoundEngine(Config config, std::unique_ptr<Method> method, uint64_t incarnation,
                         std::vector<Outgoing>& outbox, Session::Origin origin)
    : config_(std::move(config)),
      roster_(origin.roster),
      exchange_(config_, std::move(method)),
      session_(config_, incarnation, outbox, origin) {}

absl::Status RoundEngine::StartStep(Backend& backend, const StepInput& input, uint64_t step,
                                    const Position& position) {
  session_.BeginRound(step);
  THRESHER_RETURN_IF_ERROR(exchange_.Start(backend, input));
  in_round_ = true;
  idle_ = input.idle;
  position_ = {.round = position.round, .history = position.history};
  replica_status_ = input.replica_status;
  effort_ = input.effort;
  effort_.set_density(static_cast<float>(exchange_.progress().density));
  link_load_ = {};
  sent_at_.reset();
  if (roster_ != 0) recorder_.emplace(config_.shape.num_shards(), exchange_.progress().selection);
  SendPending();
  return absl::OkStatus();
}

void RoundEngine::StartCollective(std::vector<Message> collectives) {
  session_.BeginRound(/*step=*/0);  // Ranks compare their steps in a collective, if they need to.
  in_round_ = true;
  collective_.emplace(config_.shape.num_shards());
  for (uint32_t shard = 0; Message & collective : collectives)
    session_.Send({shard++, std::move(collective)});
}

bool RoundEngine::HasSentAll() {
  if (!in_round_ || collective_) return false;
  for (uint32_t shard = 0; shard < config_.shape.num_shards(); ++shard) {
    if (!exchange_.mail().SentValues(shard) || !session_.ever_welcomed(shard)) return false;
  }
  return true;
}

void RoundEngine::NoteTime(absl::Time now) {
  if (!sent_at_ && HasSentAll()) sent_at_ = now;
}

absl::StatusOr<bool> RoundEngine::Handle(uint32_t shard, const Message& message, absl::Time now) {
  THRESHER_ASSIGN_OR_RETURN(const bool of_round, session_.Handle(shard, message, now));
  if (!of_round || !in_round_) return false;
  if (collective_) {
    THRESHER_RETURN_IF_ERROR(collective_->Handle(shard, message));
    return true;
  }
  if (replica_status_ && shard == config_.shape.lead_shard() && message.header.has_result()) {
    if (!message.header.result().has_replica_status())
      return Invalid("the result does not say how the ranks stand");
    joint_status_ = message.header.result().replica_status();
    waited_ = absl::Seconds(message.header.result().waited_seconds());
  }
  if (!complete()) {
    link_load_.received_bytes += SizeOnLink(message);
    link_load_.time = std::max(now - sent_at_.value_or(now) - waited_, absl::ZeroDuration());
  }
  THRESHER_RETURN_IF_ERROR(exchange_.Handle(shard, message));
  if (recorder_) recorder_->Note(shard, message);
  SendPending();
  return true;
}

Record RoundEngine::MakeRecord(const Position& before, uint64_t job) const {
  return recorder_->Finish(before, roster_, job, config_.shape.lead_shard(),
                           config_.shape.world_size());
}

void RoundEngine::EndRound() {
  session_.EndRound();
  in_round_ = false;
  collective_.reset();
  recorder_.reset();
}

Session::Delay RoundEngine::Explain(absl::Time recently) {
  Fault fault;
  std::vector<std::string> reasons;
  size_t num_late = 0;
  for (uint32_t shard = 0; shard < config_.servers.size(); ++shard) {
    if (!(collective_ ? collective_->WaitsFor(shard) : exchange_.WaitsFor(shard))) continue;
    Session::Delay delay = session_.Explain(shard, recently);
    if (Gravity(delay.fault.cause) > Gravity(fault.cause)) fault = delay.fault;
    if (++num_late <= kShardsExplained) reasons.push_back(std::move(delay.text));
  }
  if (num_late > reasons.size()) {
    reasons.push_back(absl::StrFormat("%d more shards are late", num_late - reasons.size()));
  }
  if (const std::optional<uint32_t> sender = exchange_.mail().awaited()) {
    reasons.push_back(absl::StrFormat("the next relay must come from rank %d", *sender));
    if (Gravity(fault.cause) < Gravity(Cause::kRankLate)) {
      fault = {Cause::kRankLate, static_cast<int>(*sender)};
    }
  }
  return {fault, absl::StrJoin(reasons, "; ")};
}

void RoundEngine::SendPending() {
  std::vector<Outgoing>& pending = exchange_.mail().outgoing();
  for (Outgoing& outgoing : pending) {
    wire::Header& header = outgoing.message.header;
    header.set_idle(idle_);
    if (replica_status_) {
      header.set_training_step(replica_status_->steps());
      if (effort_.ByteSizeLong() > 0) *header.mutable_effort() = effort_;
      if (header.has_values() && position_.history != 0)
        *header.mutable_position() = ToWire(position_);
    }
    if (replica_status_ && header.has_values() && outgoing.shard == config_.shape.lead_shard()) {
      *header.mutable_values()->mutable_replica_status() = *replica_status_;
    }
    link_load_.sent_bytes += SizeOnLink(outgoing.message);
    session_.Send(std::move(outgoing));
  }
  pending.clear();
}

}  // namespace thresher
