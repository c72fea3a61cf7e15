#include "worker/elastic/fetcher.h"

#include <algorithm>

#include "common/job/limits.h"
#include "common/job/position.h"

namespace thresher {
namespace {

constexpr double kLeastWindow = 3;
constexpr double kMostWindow = 512;
constexpr absl::Duration kPause = absl::Milliseconds(25);
constexpr absl::Duration kLeastPatience = absl::Seconds(2);

}  // namespace

std::shared_ptr<const Request> Fetcher::Ask(wire::Fetch question, Payload note) {
  auto request = std::make_shared<Request>(Request{std::move(question), std::move(note)});
  open_[++last_ticket_].request = request;
  next_tick_ = absl::InfinitePast();
  return request;
}

void Fetcher::Tell(wire::Fetch message) {
  Message sent;
  *sent.header.mutable_fetch() = std::move(message);
  if (const std::optional<uint32_t> shard = NextShard()) session_.Post(*shard, std::move(sent));
}

bool Fetcher::TakeAnswer(const Message& answer, absl::Time now) {
  const wire::Fetch& said = answer.header.fetch();
  if (said.verdict() != wire::Fetch::VERDICT_ABSENT) unresponsive_.erase(said.worker());
  if (said.verdict() == wire::Fetch::VERDICT_GIVEN) given_at_ = now;
  const auto found = open_.find(said.ticket());
  if (found == open_.end()) return false;
  Entry& entry = found->second;
  const bool awaited = entry.donor == said.worker();
  if (said.verdict() == wire::Fetch::VERDICT_GIVEN) {
    if (awaited && entry.tries == 1 && answer.payload.size() >= kFetchBytes / 2) {
      NoteDelay(now - entry.sent_at);
    }
    if (const std::shared_ptr<Request> request = entry.request.lock()) {
      request->answer = said;
      request->bytes = answer.payload;
    }
    fetched_bytes_ += answer.payload.size();
    open_.erase(found);
    return true;
  }
  if (!awaited) return false;
  const bool gone = said.verdict() == wire::Fetch::VERDICT_GONE;
  if (gone) entry.refused.insert(said.worker());
  if (said.verdict() == wire::Fetch::VERDICT_ABSENT) unresponsive_.insert(said.worker());
  entry.donor = 0;
  entry.tries = 0;
  entry.due = gone ? now : now + kPause;
  next_tick_ = std::min(next_tick_, entry.due);
  return false;
}

void Fetcher::Resend(uint32_t shard) {
  for (auto& [ticket, entry] : open_) {
    if (entry.donor == 0 || entry.shard != shard) continue;
    entry.donor = 0;
    next_tick_ = entry.due = absl::InfinitePast();
  }
}

void Fetcher::Tick(std::span<const uint64_t> donors, uint64_t keeper, absl::Time now) {
  keeper_ = keeper;
  next_tick_ = absl::InfiniteFuture();
  for (auto place = open_.begin(); place != open_.end();) {
    Entry& entry = place->second;
    const std::shared_ptr<Request> request = entry.request.lock();
    // Connections lose nothing, so an answer is not overdue while others are arriving before it.
    if (entry.donor != 0) entry.due = std::max(entry.due, given_at_ + Patience());
    const bool deserted = request && request->question.worker() == 0 && entry.donor != 0 &&
                          !donors.empty() && std::ranges::count(donors, entry.donor) == 0;
    if (request && (now >= entry.due || deserted) &&
        !Send(place->first, entry, *request, donors, now)) {
      request->answer.set_verdict(wire::Fetch::VERDICT_GONE);
    }
    if (request && request->open()) {
      next_tick_ = std::min(next_tick_, (place++)->second.due);
    } else {
      place = open_.erase(place);
    }
  }
}

bool Fetcher::Send(uint64_t ticket, Entry& entry, const Request& request,
                   std::span<const uint64_t> donors, absl::Time now) {
  if (const uint64_t silent = std::exchange(entry.donor, 0); silent != 0 && now >= entry.due) {
    unresponsive_.insert(silent);
    window_ = std::max(kLeastWindow, window_ - 1);
  }
  const uint64_t wanted = request.question.worker();
  // The list of donors is short for a moment while a roster is being formed.
  const bool lost = unresponsive_.contains(wanted) && std::ranges::count(donors, wanted) == 0 &&
                    wanted != keeper_ && wanted != kTheShard;
  if (wanted != 0 && (lost || !entry.refused.empty())) return false;
  const uint64_t donor = wanted != 0 ? wanted : LeastBusy(donors, entry.refused);
  if (donor == 0 && !donors.empty()) return false;
  std::optional<uint32_t> shard = donor > kTheShard ? NextShard() : std::nullopt;
  if (donor == kTheShard && session_.IsUp(request.question.shard()))
    shard = request.question.shard();
  if (!shard) {
    entry.due = now + kPause;
    return true;
  }
  Message message;
  wire::Fetch& question = *message.header.mutable_fetch() = request.question;
  question.set_worker(donor);
  question.set_ticket(ticket);
  message.SetPayload(request.note);
  session_.Post(*shard, std::move(message));
  entry.donor = donor;
  entry.shard = *shard;
  entry.sent_at = now;
  entry.due = now + Patience() * std::min(++entry.tries, 8);
  return true;
}

uint64_t Fetcher::LeastBusy(std::span<const uint64_t> donors,
                            const std::set<uint64_t>& refused) const {
  uint64_t best = 0;
  std::pair<bool, int64_t> least;
  for (size_t i = 0; i < donors.size(); ++i) {
    const uint64_t donor = donors[(last_ticket_ + i) % donors.size()];
    if (refused.contains(donor)) continue;
    const auto is_with = [&](const auto& entry) { return entry.second.donor == donor; };
    const std::pair<bool, int64_t> load = {unresponsive_.contains(donor),
                                           std::ranges::count_if(open_, is_with)};
    if (best == 0 || load < least) std::tie(best, least) = std::pair(donor, load);
  }
  return best;
}

std::optional<uint32_t> Fetcher::NextShard() {
  for (uint32_t i = 0; i < num_shards_; ++i) {
    last_shard_ = (last_shard_ + 1) % num_shards_;
    if (session_.IsUp(last_shard_)) return last_shard_;
  }
  return std::nullopt;
}

absl::Duration Fetcher::Patience() const { return std::max(kLeastPatience, 4 * usual_delay_); }

void Fetcher::NoteDelay(absl::Duration delay) {
  least_delay_ = std::min(least_delay_, delay);
  usual_delay_ += (delay - usual_delay_) / 8;
  window_ += delay <= least_delay_ + queueing_ ? 1 : -0.25;
  window_ = std::clamp(window_, kLeastWindow, kMostWindow);
}

}  // namespace thresher
