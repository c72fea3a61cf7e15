#include "hub/keeper/keeper.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/net/clock.h"
#include "common/net/key_text.h"
#include "common/net/sockets.h"
#include "common/status.h"
#include "worker/io/follower_link.h"
#include "worker/io/random_id.h"

namespace thresher {
namespace {

constexpr const char* kExtension = ".job";
// A job stays in memory for this long after its last worker or follower, in case more come.
constexpr absl::Duration kLinger = absl::Seconds(30);
constexpr absl::Duration kLongestUnreachable = absl::Seconds(15);

}  // namespace

std::string FileStemOf(const JobId& job, const std::string& run) {
  std::string stem = job.name.substr(0, 40);
  std::ranges::replace_if(
      stem, [](char c) { return !absl::ascii_isalnum(static_cast<unsigned char>(c)); }, '_');
  const uint64_t hash = Mix(Mix(HashText(job.client)) ^ HashText(job.name)) ^ HashText(run);
  return absl::StrFormat("%s-%016x", stem, hash);
}

// The thread, the sockets and the clock around a KeptJob.
class Keeper::Runner {
 public:
  Runner(const wire::KeptJobHeader& job, std::vector<Endpoint> servers, const std::string& path,
         wire::KeptFigures figures, Room& room, const Log& log)
      : figures_(std::move(figures)),
        job_(job),
        path_(path),
        disk_(Journal(path, job), room),
        thread_(&Runner::Run, this, std::move(servers), log) {}
  ~Runner() {
    Stop();
    thread_.join();
  }

  void NoteWanted() { wanted_at_ = absl::ToUnixMillis(MonotonicNow()); }
  // Neither waits. A write that is under way can bring the file back, so Forget deletes it again.
  void Stop() { stopping_ = true; }
  void Forget() { stopping_ = forgotten_ = true; }
  bool forgotten() const { return forgotten_; }
  bool over() const { return over_; }
  wire::KeptFigures figures() {
    const std::scoped_lock lock(mutex_);
    return figures_;
  }

 private:
  void Run(const std::vector<Endpoint>& servers, const Log& log) {
    BlockSignals();
    // Made and freed on this thread, since that takes long for a large model.
    std::optional<KeptJob> job;
    try {
      job.emplace(Subscription::Target{job_.name(), job_.run(),
                                       static_cast<uint32_t>(servers.size()), job_.client()},
                  RandomId(), disk_, log);
      Keep(*job, servers, log);
    } catch (const std::exception& error) {  // Memory or descriptors have run out.
      SetError(absl::StrCat("the keeper has failed: ", error.what()), log);
      for (const absl::Time end = MonotonicNow() + kLinger; !stopping_ && MonotonicNow() < end;)
        absl::SleepFor(absl::Milliseconds(20));
    }
    disk_.Wait();
    job.reset();
    if (forgotten_) unlink(path_.c_str());
    over_ = true;
  }

  void Keep(KeptJob& job, const std::vector<Endpoint>& servers, const Log& log) {
    FollowerLink link(servers, /*embedded=*/true);
    Subscription& subscription = job.subscription();
    absl::Time reached_at = MonotonicNow();
    while (!stopping_ &&
           (MonotonicNow() < absl::FromUnixMillis(wanted_at_) + kLinger || job.unsaved())) {
      link.Receive([&](uint32_t shard, const Message& message) {
        job.Handle(shard, message, MonotonicNow());
      });
      job.Tick(MonotonicNow());
      if (forgotten_) break;
      link.Send(subscription);
      const std::optional<uint32_t> down = subscription.FirstShardDown();
      if (!down) reached_at = MonotonicNow();
      if (!down || MonotonicNow() < reached_at + kLongestUnreachable) {
        Publish(job);
      } else {
        SetError(
            absl::StrCat(
                "the keeper cannot reach shard ", servers[*down].address.ToString(),
                "; it needs the address that the workers have, and all shards need the same key"),
            log);
      }
      link.Await(subscription.next_tick());
    }
    subscription.Leave();
    link.Send(subscription);
    disk_.Wait();
    job.TakeOutcome(MonotonicNow());
    if (!forgotten_) job.Tidy();
    disk_.Wait();
    job.TakeOutcome(MonotonicNow());
    Publish(job);
  }

  void Publish(const KeptJob& job) {
    const std::scoped_lock lock(mutex_);
    if (job.loaded()) figures_ = job.figures();
  }

  void SetError(const std::string& error, const Log& log) {
    const std::scoped_lock lock(mutex_);
    if (figures_.error() != error) log.Warn(absl::StrCat("job ", Quote(job_.name()), ": ", error));
    figures_.set_error(error);
  }

  std::mutex mutex_;
  wire::KeptFigures figures_;
  std::atomic<int64_t> wanted_at_ = absl::ToUnixMillis(MonotonicNow());
  std::atomic<bool> forgotten_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> over_ = false;
  const wire::KeptJobHeader job_;
  const std::string path_;
  JobDisk disk_;
  std::thread thread_;
};

absl::StatusOr<std::unique_ptr<Keeper>> Keeper::Open(const std::string& directory,
                                                     uint64_t limit_bytes, Log log) {
  const std::string context = absl::StrCat("cannot keep jobs in ", Quote(directory));
  std::error_code error;
  // Models, and a hub's keys, are not for other users of the machine.
  if (std::filesystem::create_directories(directory, error)) chmod(directory.c_str(), S_IRWXU);
  if (error) return absl::ErrnoToStatus(error.value(), context);
  File lock = OpenFile(directory + "/lock", "ae");
  if (!lock) return absl::ErrnoToStatus(errno, context);
  if (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::UnavailableError(context + ": another thresher is using it");
  }
  if (limit_bytes == 0) limit_bytes = std::filesystem::space(directory, error).capacity / 2;
  std::unique_ptr<Keeper> keeper(
      new Keeper(directory, limit_bytes, std::move(lock), std::move(log)));
  keeper->FindJobs();
  return keeper;
}

Keeper::Keeper(const std::string& directory, uint64_t limit_bytes, File lock, Log log)
    : log_(std::move(log)), lock_(std::move(lock)), room_(directory, limit_bytes) {}

Keeper::~Keeper() {
  for (auto& [key, slot] : slots_) {
    if (slot.runner) slot.runner->Stop();
  }
}

absl::Status Keeper::Start(const std::string& address, const std::string& key) {
  Endpoint own;
  THRESHER_ASSIGN_OR_RETURN(own.address, Address::Parse(address));
  if (!key.empty()) {
    THRESHER_ASSIGN_OR_RETURN(own.secret_key, ReadSecretKey("key", key));
    own.public_key = own.server_key = PublicKeyOf(own.secret_key);
  }
  const std::scoped_lock lock(mutex_);
  own_shard_ = std::move(own);
  return absl::OkStatus();
}

void Keeper::Attend(const JobId& job, const std::string& run,
                    const std::shared_ptr<const wire::JobSpec>& spec, uint32_t shard) {
  const std::scoped_lock lock(mutex_);
  const Key key = {job, run};
  if (!own_shard_ || (!spec && !slots_.contains(key))) return;
  Slot& slot = slots_[key];
  if (slot.runner && slot.runner->forgotten()) {
    if (slot.runner->over()) slots_.erase(key);
    return;
  }
  if (spec) {
    std::vector<std::string> servers(spec->servers().begin(), spec->servers().end());
    servers[shard].clear();  // The keeper has its own way there.
    if (slot.runner && servers != slot.servers) slot.runner->Stop();
    slot.servers = std::move(servers);
    slot.shard = shard;
  }
  if (slot.runner && !slot.runner->over()) return slot.runner->NoteWanted();
  if (slot.runner) slot.figures = std::exchange(slot.runner, nullptr)->figures();
  absl::StatusOr<std::vector<Endpoint>> servers = EndpointsOf(slot);
  if (!servers.ok()) return slot.figures.set_error(std::string(servers.status().message()));
  wire::KeptJobHeader header;
  header.set_client(job.client);
  header.set_name(job.name);
  header.set_run(run);
  header.set_shard(slot.shard);
  slot.runner =
      std::make_unique<Runner>(header, *std::move(servers), PathOf(key), slot.figures, room_, log_);
}

std::vector<Archive::Entry> Keeper::List() {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry> entries;
  for (auto next = slots_.begin(); next != slots_.end();) {
    auto& [key, slot] = *next;
    const bool is_over = !slot.runner || slot.runner->over();
    if (slot.runner && !slot.runner->forgotten()) {
      slot.figures = slot.runner->figures();
      std::error_code error;
      const uint64_t size_bytes = std::filesystem::file_size(PathOf(key), error);
      slot.figures.set_size_bytes(error ? 0 : size_bytes);
    }
    if (is_over) slot.runner.reset();
    const bool has_file = slot.figures.size_bytes() > 0;
    if (has_file || !slot.figures.error().empty())
      entries.push_back({key.first, key.second, slot.figures});
    next = is_over && !has_file ? slots_.erase(next) : std::next(next);
  }
  return entries;
}

absl::Status Keeper::Remove(const JobId& job, const std::string& run) {
  const std::scoped_lock lock(mutex_);
  const auto found = slots_.find({job, run});
  if (found == slots_.end()) return absl::OkStatus();
  if (found->second.runner) found->second.runner->Forget();
  const std::string path = PathOf(found->first);
  if (unlink(path.c_str()) != 0 && errno != ENOENT)
    return absl::ErrnoToStatus(errno, "cannot delete " + Quote(path));
  found->second.figures = {};
  if (!found->second.runner) slots_.erase(found);
  log_.Info(absl::StrCat("job ", Quote(job.name), " is forgotten"));
  return absl::OkStatus();
}

std::string Keeper::PathOf(const Key& key) const {
  return absl::StrCat(room_.directory(), "/", FileStemOf(key.first, key.second), kExtension);
}

void Keeper::FindJobs() {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(room_.directory(), error), end; entry != end;
       entry.increment(error)) {
    const std::string path = entry->path();
    // A kill has left it half written.
    if (absl::StrContains(entry->path().filename().string(), ".job.") &&
        entry->path().extension() == ".tmp")
      unlink(path.c_str());
    if (entry->path().extension() != kExtension) continue;
    const absl::StatusOr<Journal::Summary> summary = Journal::Summarise(path);
    if (!summary.ok()) {
      log_.Warn(
          absl::StrCat("the keeper cannot read ", Quote(path), ": ", summary.status().message()));
      continue;
    }
    const auto& [job, last] = *summary;
    const Key key = {{job.client(), job.name()}, job.run()};
    if (entry->path().filename() != std::filesystem::path(PathOf(key)).filename()) {
      log_.Warn(absl::StrCat(Quote(path), " is not used, since that job belongs in ",
                             Quote(PathOf(key))));
      continue;
    }
    Slot& slot = slots_[key];
    slot.servers.assign(job.spec().servers().begin(), job.spec().servers().end());
    slot.shard = job.shard();
    if (slot.shard < slot.servers.size()) slot.servers[slot.shard].clear();
    slot.figures.set_step(last.step());
    slot.figures.set_finished(last.final_weights() != 0);
    slot.figures.set_size_bytes(entry->file_size(error));
    log_.Info(absl::StrFormat("job %s is kept at step %d%s", Quote(job.name()), last.step(),
                              slot.figures.finished() ? ", and has finished" : ""));
  }
}

absl::StatusOr<std::vector<Endpoint>> Keeper::EndpointsOf(const Slot& slot) const {
  std::vector<Endpoint> servers(slot.servers.size(), own_shard_.value_or(Endpoint()));
  for (size_t shard = 0; shard < servers.size(); ++shard) {
    if (shard == slot.shard) continue;
    THRESHER_ASSIGN_OR_RETURN(servers[shard].address, Address::Parse(slot.servers[shard]));
  }
  if (servers.empty()) return absl::DataLossError("its file names no shard");
  return servers;
}

}  // namespace thresher
