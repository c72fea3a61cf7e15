#include "worker/session/session.h"

#include <algorithm>

#include "common/faults.h"
#include "common/invariant.h"
#include "common/job/position.h"
#include "common/status.h"
#include "worker/session/link_monitor.h"

namespace thresher {
namespace {

std::string DescribeWaiting(const wire::Waiting& waiting) {
  const std::string ranks = DescribeAwaited(waiting);
  std::string text = ranks.empty() ? "has not finished the round" : "is waiting for " + ranks;
  if (!waiting.note().empty()) absl::StrAppend(&text, ", and notes: ", CleanReason(waiting.note()));
  return text;
}

// Nothing if the shard is waiting for no rank.
std::optional<Fault> FaultOfRanks(const wire::Waiting& waiting) {
  if (waiting.has_fault()) return FromWire(waiting.fault());
  for (const auto& [ranks, cause] : {std::pair(&waiting.disconnected(), Cause::kRankLost),
                                     {&waiting.absent(), Cause::kRankAbsent},
                                     {&waiting.late(), Cause::kRankLate}}) {
    if (!ranks->empty()) return Fault{cause, static_cast<int>(ranks->Get(0))};
  }
  return std::nullopt;
}

}  // namespace

Session::Session(const Config& config, uint64_t incarnation, std::vector<Outgoing>& outbox,
                 Origin origin)
    : config_(config),
      incarnation_(incarnation),
      roster_tag_(origin.roster <= kNoRoster ? static_cast<uint32_t>(origin.roster)
                                             : RosterTag(origin.roster)),
      roster_id_(origin.roster),
      round_(origin.round),
      all_finished_(origin.round),
      rows_dealt_(origin.rows_dealt),
      spec_(Serialise(config.spec)),
      links_(config.servers.size()),
      outbox_(outbox) {
  for (uint32_t shard = 0; shard < links_.size(); ++shard) SayHello(shard);
}

void Session::BeginRound(uint64_t step) {
  step_ = step;
  for (Link& link : links_) {
    std::erase_if(link.kept, [&](const Message& old) { return old.header.round() + 1 < round_; });
    link.waiting.Clear();
  }
}

void Session::Send(Outgoing outgoing) {
  THRESHER_ASSERT(outgoing.shard < links_.size());
  Link& link = links_[outgoing.shard];
  Stamp(outgoing.message);
  if (link.welcomed) Emit(outgoing.shard, outgoing.message);
  link.kept.push_back(std::move(outgoing.message));
}

void Session::Post(uint32_t shard, Message message) {
  Stamp(message);
  if (links_[shard].welcomed) Emit(shard, std::move(message));
}

bool Session::IsUp(uint32_t shard) const {
  const absl::Duration patience = std::max(absl::Seconds(1), 4 * HeartbeatInterval(config_));
  return links_[shard].welcomed && links_[shard].news.since_last_echo <= patience;
}

bool Session::has_keeper() const { return std::ranges::any_of(links_, &Link::has_keeper); }

absl::Duration Session::RoundTrip() const {
  absl::Duration longest;
  for (const Link& link : links_) longest = std::max(longest, link.news.round_trip);
  return longest;
}

absl::StatusOr<bool> Session::Handle(uint32_t shard, const Message& message, absl::Time now) {
  const wire::Header& header = message.header;
  Link& link = links_[shard];
  link.heard = now;
  if (header.has_refusal()) return RefusalError(header.refusal());
  if (header.version() != kProtocolVersion) {
    return Precondition("it has protocol version %d and this rank has version %d", header.version(),
                        kProtocolVersion);
  }
  switch (header.body_case()) {
    case wire::Header::kSelection:
    case wire::Header::kRelay:
    case wire::Header::kChunk:
    case wire::Header::kResult:
      if (header.round() != round_) return false;
      link.waiting.Clear();
      return true;
    case wire::Header::kWelcome:
      THRESHER_RETURN_IF_ERROR(AcceptWelcome(shard, header.welcome()));
      return false;
    case wire::Header::kWaiting:
      if (header.round() != round_) return false;
      link.waiting = header.waiting();
      if (link.waiting.all_finished()) all_finished_ = round_;
      if (!link.waiting.late().empty()) needed_at_ = now;
      return false;
    case wire::Header::kRejoin:
      // Every message sent before the new Hello draws a Rejoin of its own.
      if (header.attempt() == link.attempt) {
        ++link.attempt;
        SayHello(shard);
      }
      return false;
    case wire::Header::kPing: return false;
    default: return Invalid("a worker does not take messages of kind %d", header.body_case());
  }
}

absl::Status Session::TakeNews(uint32_t shard, const LinkNews& news) {
  Link& link = links_[shard];
  link.news = news;
  // A shard that has served this worker may only be a moment behind with its list of keys.
  if (news.stage == LinkStage::kKeyRefused && link.heard == absl::InfinitePast()) {
    return Blame(absl::PermissionDeniedError(config_.servers[shard].Diagnose(news.stage)),
                 {.cause = Cause::kKeyRefused, .shard = static_cast<int>(shard)});
  }
  if (!config_.server_ranks.empty() && news.since_last_echo > SilenceLimit(config_.spec)) {
    const absl::Status loss = absl::AbortedError(absl::StrFormat(
        "rank %d, in which it runs, has given no sign of life for %s: it has ended, or is frozen "
        "or cut off; restart every rank from the last checkpoint",
        config_.server_ranks[shard], absl::FormatDuration(SilenceLimit(config_.spec))));
    return Blame(loss, FaultOfShard(Cause::kRankLost, shard));
  }
  if (news.unknown_to_shard || news.must_reconnect) {
    Query(shard);
  } else if (news.must_ping) {
    Message ping;
    Stamp(ping);
    ping.header.mutable_ping();
    Emit(shard, std::move(ping));
  }
  return absl::OkStatus();
}

Message Session::Heartbeat() const {
  Message heartbeat;
  Stamp(heartbeat);
  heartbeat.header.mutable_heartbeat()->set_incarnation(incarnation_);
  return heartbeat;
}

void Session::Query(uint32_t shard, bool closing) {
  Message query;
  Stamp(query);
  query.header.mutable_query()->set_closing(closing);
  Emit(shard, std::move(query));
}

Session::Delay Session::Explain(uint32_t shard, absl::Time recently) const {
  const Link& link = links_[shard];
  const Fault slow = FaultOfShard(Cause::kShardSlow, shard);
  if (link.heard >= recently) {
    return {FaultOfRanks(link.waiting).value_or(slow),
            absl::StrCat(Name(shard), " ", DescribeWaiting(link.waiting))};
  }
  const bool known = link.heard != absl::InfinitePast();
  if (known && link.news.stage == LinkStage::kUp && link.news.since_last_echo < absl::Seconds(1)) {
    return {slow, Name(shard) + " is alive, and a long message is still under way"};
  }
  const Fault fault = FaultOfShard(Cause::kShardUnreachable, shard);
  const std::string advice =
      fault.rank ? absl::StrFormat(
                       "it runs inside rank %d, which has ended, is frozen or cannot be "
                       "reached there; see that rank's log, and check the firewall",
                       *fault.rank)
                 : config_.servers[shard].Diagnose(link.news.stage);
  return {fault,
          absl::StrCat(Name(shard),
                       known ? " has stopped answering: " : " has never answered: ", advice)};
}

std::string Session::Name(uint32_t shard) const {
  return absl::StrFormat("shard %d (%s)", shard, config_.servers[shard].address.ToString());
}

void Session::Leave(const absl::Status& reason) {
  Message bye;
  Stamp(bye);
  bye.header.mutable_bye()->set_error(CleanReason(reason.message()));
  if (!reason.ok()) *bye.header.mutable_bye()->mutable_fault() = ToWire(CauseOf(reason));
  for (uint32_t shard = 0; shard < links_.size(); ++shard) Emit(shard, bye);
}

Fault Session::FaultOfShard(Cause cause, uint32_t shard) const {
  Fault fault = {.cause = cause, .shard = static_cast<int>(shard)};
  if (!config_.server_ranks.empty()) fault.rank = config_.server_ranks[shard];
  return fault;
}

void Session::Stamp(Message& message) const {
  message.header.set_job(config_.job);
  message.header.set_run(config_.run);
  message.header.set_rank(config_.rank);
  message.header.set_slice(config_.slice);
  message.header.set_roster(roster_tag_);
  message.header.set_round(round_);
  message.header.set_step(step_);
}

void Session::Emit(uint32_t shard, Message message) {
  message.header.set_attempt(links_[shard].attempt);
  outbox_.push_back({shard, std::move(message)});
}

void Session::SayHello(uint32_t shard) {
  Link& link = links_[shard];
  link.welcomed = false;
  Message message;
  Stamp(message);
  wire::Hello& hello = *message.header.mutable_hello();
  hello.set_incarnation(incarnation_);
  hello.set_roster_id(roster_id_);
  hello.set_shard(shard);
  hello.set_rows_dealt(rows_dealt_);
  if (config_.spec.has_replication()) hello.set_host(config_.host);
  if (roster_id_ != 0 && link.attempt > 0)
    hello.set_resending(static_cast<uint32_t>(link.kept.size()));
  message.SetPayload(spec_);
  Emit(shard, std::move(message));
}

absl::Status Session::AcceptWelcome(uint32_t shard, const wire::Welcome& welcome) {
  if (roster_id_ != 0 && welcome.roster_id() != roster_id_) {
    return Blame(absl::AbortedError("it has grouped this rank with other processes than before; a "
                                    "rank was restarted, or two launches share this job name"),
                 {Cause::kRankRestarted});
  }
  roster_id_ = welcome.roster_id();
  Link& link = links_[shard];
  link.welcomed = link.ever_welcomed = true;
  link.has_keeper = welcome.has_keeper();
  link.waiting.Clear();
  for (const Message& message : link.kept) Emit(shard, message);
  return absl::OkStatus();
}

}  // namespace thresher
