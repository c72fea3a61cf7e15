#include "worker/io/follower.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/faults.h"
#include "common/net/clock.h"
#include "common/net/sockets.h"
#include "common/status.h"
#include "worker/io/driver.h"
#include "worker/io/inquirer.h"
#include "worker/io/random_id.h"
#include "worker/replica/model_tensors.h"
#include "worker/replica/progress_log.h"

namespace thresher {
namespace {

// A job's workers find a restarted shard well within this. After it, the job counts as gone.
constexpr absl::Duration kLongestAbsence = absl::Seconds(3);
constexpr absl::Duration kLongestConnect = absl::Seconds(10);
// A copy that is whole is not held back for longer, though the job is ahead of it.
constexpr absl::Duration kLongestCatchUp = absl::Seconds(2);

absl::Status NoSuchJob(const std::string& text) {
  return Blame(absl::NotFoundError(text), {Cause::kNoSuchJob});
}

absl::Status CheckInterrupt(const std::function<bool()>& interrupted) {
  return interrupted && interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
}

bool HasModel(const wire::ShardStatus::Job& job) { return !job.deserted() || job.has_kept(); }

// Whether waiting would bring the mirror no further.
bool IsLevel(const Mirror& mirror, const Subscription& subscription) {
  return !mirror.cursor() || mirror.up_to_date() ||
         (subscription.donors().empty() && !subscription.update()->kept());
}

std::string ListOthers(std::span<const wire::ShardStatus> shards, const std::string& job) {
  std::set<std::string> others;
  for (const wire::ShardStatus& shard : shards) {
    for (const wire::ShardStatus::Job& each : shard.jobs()) {
      if (each.name() != job && HasModel(each) && others.size() < kMaxListedRanks)
        others.insert(Quote(each.name()));
    }
  }
  return others.empty() ? "there is no job here" : "there are only " + absl::StrJoin(others, ", ");
}

// Returns the run of the job that the options stand for.
absl::StatusOr<std::string> ChooseRun(std::span<const wire::ShardStatus> shards,
                                      const std::string& job, const std::string& run) {
  std::set<std::string> live;
  std::set<std::string> all;
  bool has_finished = false;
  for (const wire::ShardStatus& shard : shards) {
    for (const wire::ShardStatus::Job& each : shard.jobs()) {
      if (each.name() != job || (!run.empty() && each.run() != run)) continue;
      if (each.deserted() && !each.kept().error().empty() && each.kept().step() == 0) {
        return absl::DataLossError(CleanReason(each.kept().error()));
      }
      has_finished |= each.finished();
      if (HasModel(each)) all.insert(each.run());
      if (!each.deserted()) live.insert(each.run());
    }
  }
  if (live.size() == 1) return *live.begin();
  if (all.size() == 1 || all.contains(run)) return all.contains(run) ? run : *all.begin();
  const auto quoted = [](std::string* out, const std::string& text) { *out += Quote(text); };
  if (!all.empty())
    return Invalid("it has the runs %s; give one as run", absl::StrJoin(all, ", ", quoted));
  if (has_finished) return NoSuchJob("it has finished, and no keeper holds its model");
  return NoSuchJob(absl::StrCat("it does not exist; ", ListOthers(shards, job)));
}

absl::StatusOr<std::string> FindRun(std::span<const Endpoint> servers,
                                    const ClientOptions& options) {
  const absl::Time deadline = MonotonicNow() + std::min(options.timeout, kLongestAbsence);
  while (true) {
    std::vector<wire::ShardStatus> shards;
    for (const Endpoint& server : servers) {
      THRESHER_RETURN_IF_ERROR(CheckInterrupt(options.interrupted));
      absl::StatusOr<wire::ShardStatus> status =
          Inquirer(server, std::min(options.timeout, kLongestConnect)).ConnectAndAsk();
      THRESHER_RETURN_IF_ERROR(WithContext(status.status(), server.address.ToString()));
      shards.push_back(*std::move(status));
    }
    absl::StatusOr<std::string> run = ChooseRun(shards, options.job, options.run);
    if (!absl::IsNotFound(run.status()) || MonotonicNow() >= deadline) return run;
    absl::SleepFor(absl::Milliseconds(250));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Follower>> Follower::Connect(const ClientOptions& given) try {
  ClientOptions options = given;
  absl::StripAsciiWhitespace(&options.job);
  absl::StripAsciiWhitespace(&options.run);
  if (options.job.empty()) return Invalid("job is empty; expected a name");
  THRESHER_RETURN_IF_ERROR(ValidateName("job", options.job));
  if (options.timeout <= absl::ZeroDuration()) return Invalid("timeout is not above 0");
  THRESHER_ASSIGN_OR_RETURN(const Access access,
                            ResolveAccess(options.url, {absl::StrJoin(options.servers, ","),
                                                        options.key, options.server_keys}));
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Endpoint> servers, EndpointsOf(access));
  const std::string context = absl::StrCat("job ", Quote(options.job));
  const absl::StatusOr<std::string> run = FindRun(servers, options);
  THRESHER_RETURN_IF_ERROR(WithContext(run.status(), context));
  const auto num_shards = static_cast<uint32_t>(servers.size());
  std::unique_ptr<Follower> made(new Follower(options, servers, {options.job, *run, num_shards}));
  // A keeper finds out that its file is damaged only when it reads all of it, so this looks again.
  const absl::Time deadline = MonotonicNow() + options.timeout;
  for (bool has_config = false; !has_config;) {
    const absl::Time look_at = MonotonicNow() + absl::Seconds(1);
    absl::Status status;
    const auto is_over = [&](absl::Time now) {
      has_config = made->config_.has_value();
      if (!has_config && now >= deadline) status = made->TimedOut();
      return has_config || now >= look_at;
    };
    status.Update(made->Await(is_over));
    if (status.ok() && !has_config) status = FindRun(servers, options).status();
    THRESHER_RETURN_IF_ERROR(WithContext(status, context));
  }
  return made;
} catch (const zmq::error_t& error) {
  return Driver::SocketError(error);
}

Follower::Follower(const ClientOptions& options, std::vector<Endpoint> servers,
                   Subscription::Target target)
    : log_(options.logger),
      timeout_(options.timeout),
      interrupted_(options.interrupted),
      link_(std::move(servers), /*embedded=*/false),
      subscription_(std::move(target), RandomId()),
      thread_(&Follower::Run, this) {}

Follower::~Follower() {
  stopping_ = true;
  thread_.join();
}

void Follower::Start(Mirror::Options options) {
  const std::scoped_lock lock(mutex_);
  options_ = std::move(options);
  mirror_.reset();
  spec_hash_ = 0;
}

absl::StatusOr<bool> Follower::Refresh(absl::FunctionRef<absl::Status(Mirror&)> read,
                                       absl::FunctionRef<absl::Status(const Mirror&)> watch) {
  const std::string context = absl::StrCat("job ", Quote(config().job));
  ProgressLog progress(log_, context + ": getting the model");
  const absl::Time began = MonotonicNow();
  absl::Time present_at = began;
  std::optional<uint64_t> serial;
  bool has_asked = false;
  std::optional<absl::Status> outcome;
  const auto is_over = [&](absl::Time now) {
    if (!serial) serial = subscription_.Hurry();
    const wire::FollowUpdate* update = subscription_.update();
    const bool is_fresh = update != nullptr && update->serial() >= *serial;
    if (update == nullptr || update->spec() != 0) present_at = now;
    if (mirror_ && is_fresh && !std::exchange(has_asked, true)) mirror_->AskForNewer();
    if (!mirror_) return now > present_at + kLongestAbsence;
    if (!mirror_->ready()) {
      progress.Report(mirror_->done_bytes(), mirror_->size_bytes(), now);
      if (const absl::Status status = watch(*mirror_); !status.ok()) outcome = status;
      return outcome || now > present_at + kLongestAbsence;
    }
    const bool is_level = is_fresh && IsLevel(*mirror_, subscription_);
    if (!is_level && now < began + kLongestCatchUp && !options_->once) return false;
    finished_ = is_fresh && update->final_weights() != 0 && mirror_->up_to_date();
    outcome = read(*mirror_);
    return true;
  };
  THRESHER_RETURN_IF_ERROR(WithContext(Await(is_over), context));
  THRESHER_RETURN_IF_ERROR(outcome.value_or(absl::OkStatus()));
  return outcome.has_value();
}

uint64_t Follower::received_bytes() const {
  const std::scoped_lock lock(mutex_);
  return subscription_.fetcher().fetched_bytes();
}

void Follower::Run() {
  BlockSignals();
  absl::Status status;
  try {
    while (!stopping_ && (status = Turn()).ok()) continue;
    const std::scoped_lock lock(mutex_);
    subscription_.Leave();
    link_.Send(subscription_);
  } catch (const zmq::error_t& error) {
    status = Driver::SocketError(error);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("there is not enough memory for a copy of its model");
  }
  const std::scoped_lock lock(mutex_);
  failure_ = status;
}

absl::Status Follower::Turn() {
  while (num_waiting_ > 0) std::this_thread::yield();
  std::unique_lock lock(mutex_);
  absl::Status status;
  link_.Receive([&](uint32_t shard, const Message& message) {
    status.Update(subscription_.Handle(shard, message, MonotonicNow()));
  });
  THRESHER_RETURN_IF_ERROR(status);
  const wire::JobSpec* spec = subscription_.spec();
  if (spec != nullptr && std::exchange(spec_hash_, subscription_.update()->spec()) != spec_hash_) {
    THRESHER_ASSIGN_OR_RETURN(Config config, ConfigOfSpec(subscription_.target().job, *spec));
    if (config.shape.num_shards() != subscription_.target().num_shards) {
      return Invalid("it has %d shards, and servers lists %d", config.shape.num_shards(),
                     subscription_.target().num_shards);
    }
    if (!config_) config_.emplace(config);
    THRESHER_RETURN_IF_ERROR(
        WithContext(CheckSameModel(config_->spec, *spec), "it has begun anew with another model"));
    if (options_ && (!mirror_ || FirstDifference(mirror_->config().spec, *spec))) {
      // The program may have had other tensors from the last mirror.
      if (mirror_) options_->fingerprints.clear();
      mirror_.emplace(std::move(config), subscription_, *options_);
    }
  }
  wire::Follow own;
  own.set_spec(spec_hash_);
  if (mirror_ && spec != nullptr) mirror_->Advance(MonotonicNow());
  if (const auto cursor = mirror_ ? mirror_->cursor() : std::nullopt)
    *own.mutable_cursor() = ToWire(*cursor);
  subscription_.Tick(
      std::move(own), [] { return Payload(); }, MonotonicNow());
  link_.Send(subscription_);
  const absl::Time next = subscription_.next_tick();
  lock.unlock();
  link_.Await(next);
  return absl::OkStatus();
}

absl::Status Follower::Await(absl::FunctionRef<bool(absl::Time)> is_over) {
  absl::Time deadline = absl::InfinitePast();
  for (std::optional<uint64_t> done_bytes;; absl::SleepFor(absl::Milliseconds(5))) {
    THRESHER_RETURN_IF_ERROR(CheckInterrupt(interrupted_));
    ++num_waiting_;
    const std::scoped_lock lock(mutex_);
    --num_waiting_;
    THRESHER_RETURN_IF_ERROR(failure_);
    const absl::Time now = MonotonicNow();
    if (is_over(now)) return absl::OkStatus();
    // A copy that keeps starting anew is not getting on, and neither are answers without a model.
    const uint64_t done = mirror_ ? mirror_->done_bytes() / kFetchBytes : 0;
    if (!done_bytes || done > *done_bytes) {
      done_bytes = done;
      deadline = now + timeout_;
    }
    if (now >= deadline) return TimedOut();
  }
}

absl::Status Follower::TimedOut() const {
  const wire::FollowUpdate* update = subscription_.update();
  const char* cause = "its workers give their model only between their steps, and none has";
  if (update == nullptr) {
    cause = "its lead shard has stopped answering";
  } else if (update->spec() == 0) {
    cause = "it has not begun, or has gone";
  } else if (update->kept()) {
    cause = "its keeper has yet to get all of the model from the workers";
  }
  return Blame(absl::DeadlineExceededError(
                   absl::StrCat("timed out after ", absl::FormatDuration(timeout_), ": ", cause)),
               {update == nullptr ? Cause::kShardUnreachable : Cause::kRankLate});
}

}  // namespace thresher
