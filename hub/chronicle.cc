#include "hub/chronicle.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "common/job/position.h"
#include "hub/job_json.h"
#include "hub/keeper/keeper.h"
#include "thresher/version.h"
#include "worker/state/array_file.h"

namespace thresher {
namespace {

using Event = wire::JobHistory::Event;
using Json = nlohmann::ordered_json;
using Point = wire::JobHistory::Point;

constexpr FileKind kHistory = {{'T', 'H', 'R', 'S', 'H', 'I', 'S', 'T'}, 1, "history"};
constexpr const char* kExtension = ".history";
constexpr int kMostPoints = 512;
constexpr int kMostEvents = 64;
// Beside those that have workers, or that the keeper holds.
constexpr size_t kMostPastJobs = 32;

double Seconds(absl::Time time) { return absl::ToDoubleSeconds(time - absl::UnixEpoch()); }

void AddEvent(wire::JobHistory& history, Event event) {
  event.set_step(history.status().step());
  if (history.events_size() == kMostEvents) history.mutable_events()->DeleteSubrange(0, 1);
  *history.add_events() = std::move(event);
}

Event EventAt(absl::Time now, Event::Kind kind, wire::Drop cause = wire::DROP_NONE) {
  Event event;
  event.set_time(Seconds(now));
  event.set_kind(kind);
  event.set_cause(cause);
  return event;
}

// Each two points become the later one, with the means of both.
void Thin(wire::JobHistory& history) {
  google::protobuf::RepeatedPtrField<Point> kept;
  for (int i = 0; i + 1 < history.points_size(); i += 2) {
    const Point& first = history.points(i);
    Point& both = *kept.Add() = history.points(i + 1);
    LoggedMeans logged;
    for (const Point* point : {&first, &std::as_const(both)}) {
      for (const wire::Logged& each : point->logged())
        logged.Add(each.name(), each.mean(), each.count());
    }
    UpdateLogged(logged.Take(), *both.mutable_logged());
    both.set_bytes_per_second((first.bytes_per_second() + both.bytes_per_second()) / 2);
  }
  *history.mutable_points() = std::move(kept);
  history.set_thinnings(history.thinnings() + 1);
}

Json ForPage(const wire::JobHistory& history) {
  constexpr std::array kKinds = {"joined", "dropped", "stopped", "finished"};
  Json job = ToJson(history.status());
  job["history"] = job["events"] = Json::array();
  for (const Point& point : history.points()) {
    job["history"].push_back({{"time", point.time()},
                              {"step", point.step()},
                              {"workers", point.workers()},
                              {"density", point.density()},
                              {"bytes_per_second", point.bytes_per_second()},
                              {"logged", ToJson(point.logged())}});
  }
  for (const Event& event : history.events()) {
    job["events"].push_back(
        {{"time", event.time()},
         {"step", event.step()},
         {"kind", kKinds[static_cast<size_t>(event.kind()) % kKinds.size()]},
         {"member", event.member()},
         {"cause", event.cause() == wire::DROP_NONE ? "" : NameOf(event.cause())}});
  }
  return job;
}

}  // namespace

Chronicle::Chronicle(std::string directory, Log log)
    : directory_(std::move(directory)), log_(std::move(log)) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory_, error), end; entry != end;
       entry.increment(error)) {
    if (entry->path().extension() != kExtension) continue;
    wire::JobHistory history;
    const absl::Status status = ReadArrayFile(entry->path(), kHistory, history, [] {
                                  return std::vector<uint64_t>();
                                }).status();
    if (!status.ok()) {
      log_.Warn(absl::StrCat(status.message(), "; the page begins that job anew"));
      continue;
    }
    history.mutable_status()->set_deserted(true);
    const Key key = {history.status().name(), history.status().run()};
    jobs_[key].history = std::move(history);
  }
}

void Chronicle::NoteStatus(const wire::ShardStatus& status, absl::Time now) {
  const std::scoped_lock lock(mutex_);
  std::map<Key, const wire::ShardStatus::Job*> listed;
  for (const wire::ShardStatus::Job& each : status.jobs()) {
    // A run that has started stands before one that is gathering under the same names.
    const wire::ShardStatus::Job*& chosen = listed[{each.name(), each.run()}];
    if (chosen == nullptr || (each.slice() == 0 && each.started())) chosen = &each;
    jobs_.try_emplace({each.name(), each.run()});
  }
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    auto& [key, job] = *next;
    const auto found = listed.find(key);
    const bool has_workers = found != listed.end() && !found->second->deserted();
    if (has_workers || job.has_workers) changed_.insert(key);
    if (found != listed.end()) {
      Update(job, *found->second, now);
    } else if (job.history.status().has_kept()) {  // The keeper has been told to forget it.
      changed_.insert(key);
      next = jobs_.erase(next);
      continue;
    }
    if (has_workers || job.has_workers) TakeEvents(key.first, job, has_workers, now);
    job.has_workers = has_workers;
    ++next;
  }
  events_.clear();
  DropOldest();
}

void Chronicle::TakeEvents(const std::string& name, Job& job, bool has_workers, absl::Time now) {
  const bool was_finished = std::ranges::any_of(job.history.events(), [](const Event& event) {
    return event.kind() == Event::KIND_FINISHED;
  });
  const auto [first, last] = events_.equal_range(name);
  for (auto event = first; event != last && !was_finished; ++event)
    AddEvent(job.history, event->second);
  events_.erase(first, last);
  if (!has_workers) NoteStop(job, now);
  if (job.history.status().finished() && !was_finished)
    AddEvent(job.history, EventAt(now, Event::KIND_FINISHED));
}

void Chronicle::NoteMember(const std::string& job, uint32_t member, wire::Drop why,
                           absl::Time now) {
  Event event =
      EventAt(now, why == wire::DROP_NONE ? Event::KIND_JOINED : Event::KIND_DROPPED, why);
  event.set_member(member);
  const std::scoped_lock lock(mutex_);
  events_.emplace(job, std::move(event));
}

std::string Chronicle::Render(absl::Time now) {
  std::vector<wire::JobHistory> all;
  {
    // The shard's thread waits for this lock, so the JSON is made without it.
    const std::scoped_lock lock(mutex_);
    for (const auto& [key, job] : jobs_) all.push_back(job.history);
  }
  std::ranges::stable_sort(all, std::greater(), [](const wire::JobHistory& each) {
    return each.status().deserted() ? each.seen_at() : HUGE_VAL;
  });
  Json page = {{"release", kVersion}, {"now", Seconds(now)}, {"jobs", Json::array()}};
  for (const wire::JobHistory& history : all) page["jobs"].push_back(ForPage(history));
  return page.dump();
}

void Chronicle::Save() {
  std::map<std::string, std::optional<wire::JobHistory>> files;
  {
    const std::scoped_lock lock(mutex_);
    for (const Key& key : std::exchange(changed_, {})) {
      const auto found = jobs_.find(key);
      files[PathOf(key)] =
          found != jobs_.end() ? std::optional(found->second.history) : std::nullopt;
    }
  }
  absl::Status status;
  for (const auto& [path, history] : files) {
    history ? status.Update(WriteArrayFile(path, kHistory, *history, {}))
            : void(unlink(path.c_str()));
  }
  if (!files.empty() && !std::exchange(is_failing_, !status.ok()) && !status.ok())
    log_.Warn(std::string(status.message()));
}

void Chronicle::Update(Job& job, const wire::ShardStatus::Job& status, absl::Time now) {
  // The name has been used again.
  if (job.history.status().finished() && !status.finished() && !status.deserted() &&
      !status.kept().finished())
    job = {};
  wire::ShardStatus::Job& own = *job.history.mutable_status();
  if (status.deserted() && !own.name().empty()) {
    own.set_finished(own.finished() || status.finished());
    own.set_step(status.finished() ? status.step() : std::max(own.step(), status.step()));
    UpdateLogged(status.logged(), *own.mutable_logged());
    status.has_kept() ? void(*own.mutable_kept() = status.kept()) : own.clear_kept();
    return;
  }
  const wire::ShardStatus::Job before = std::exchange(own, status);
  own.set_finished(status.finished() || status.kept().finished());
  // Between two rosters, and for a worker that has come after the end, a job has no figures.
  if (own.step() == 0 || (own.finished() && before.finished())) own.set_step(before.step());
  if (own.density() == 0) own.set_density(before.density());
  *own.mutable_logged() = before.logged();
  UpdateLogged(status.logged(), *own.mutable_logged());
  job.history.set_seen_at(Seconds(now));
  if (!job.has_workers) job.counted_from = now;
  if (status.deserted() || before.finished() || status.step() == 0) return;
  for (const wire::Logged& each : status.logged()) {
    const auto is_same = [&](const wire::Logged& old) {
      return old.SerializeAsString() == each.SerializeAsString();
    };
    if (std::ranges::none_of(before.logged(), is_same))
      job.logged.Add(each.name(), each.mean(), each.count());
  }
  // Each roster counts its bytes from 0.
  const uint64_t bytes = status.received_bytes() + status.sent_bytes();
  const uint64_t bytes_before = before.received_bytes() + before.sent_bytes();
  if (job.has_workers) job.bytes += bytes >= bytes_before ? bytes - bytes_before : bytes;
  const absl::Duration interval =
      absl::Seconds(std::ldexp(1, static_cast<int>(job.history.thinnings())));
  if (now >= job.counted_from + interval - absl::Milliseconds(200) || own.finished())
    AddPoint(job, now);
}

void Chronicle::AddPoint(Job& job, absl::Time now) {
  const wire::ShardStatus::Job& status = job.history.status();
  const double seconds = absl::ToDoubleSeconds(now - std::exchange(job.counted_from, now));
  if (job.history.points_size() >= kMostPoints) Thin(job.history);
  Point& point = *job.history.add_points();
  point.set_time(Seconds(now));
  point.set_step(status.step());
  point.set_workers(status.world_size());
  point.set_density(static_cast<float>(status.density()));
  point.set_bytes_per_second(static_cast<float>(static_cast<double>(std::exchange(job.bytes, 0)) /
                                                std::max(seconds, 0.1)));
  UpdateLogged(job.logged.Take(), *point.mutable_logged());
}

// The shard does not know whether a fixed job has finished, only whether all its ranks have left in
// good order.
void Chronicle::NoteStop(Job& job, absl::Time now) {
  wire::ShardStatus::Job& status = *job.history.mutable_status();
  wire::Drop cause = wire::DROP_NONE;
  uint32_t num_left = 0;
  const auto& events = job.history.events();
  for (auto event = events.rbegin(); event != events.rend() && event->kind() == Event::KIND_DROPPED;
       ++event) {
    event->cause() == wire::DROP_LEFT ? void(++num_left) : void(cause = event->cause());
  }
  if (!status.has_membership() && cause == wire::DROP_NONE &&
      num_left >= std::min<uint32_t>(status.world_size(), kMostEvents)) {
    status.set_finished(status.started());
  }
  if (!status.finished()) AddEvent(job.history, EventAt(now, Event::KIND_STOPPED, cause));
  status.set_deserted(true);
  status.set_world_size(0);
  status.clear_members();
  status.clear_waiting();
  if (!status.has_membership()) return;
  status.mutable_membership()->clear_members();
  status.mutable_membership()->clear_joining();
  status.mutable_membership()->clear_waiting();
}

void Chronicle::DropOldest() {
  std::multimap<double, Key, std::greater<>> past;
  for (const auto& [key, job] : jobs_) {
    if (!job.has_workers && !job.history.status().has_kept())
      past.emplace(job.history.seen_at(), key);
  }
  for (size_t place = 0; const auto& [time, key] : past) {
    if (++place <= kMostPastJobs) continue;
    jobs_.erase(key);
    changed_.insert(key);
  }
}

std::string Chronicle::PathOf(const Key& key) const {
  return absl::StrCat(directory_, "/", FileStemOf({"", key.first}, key.second), kExtension);
}

}  // namespace thresher
