#include <algorithm>
#include <future>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "cli/commands.h"
#include "common/net/clock.h"
#include "common/net/congestion.h"
#include "common/net/key_text.h"
#include "common/status.h"
#include "common/wire/chunk_bytes.h"
#include "common/wire/message.h"
#include "thresher/client.h"
#include "worker/io/inquirer.h"

namespace thresher::cli {
namespace {

using Json = nlohmann::ordered_json;

// Looks at one shard. Each stage returns what it found, or what to fix.
class Examination {
 public:
  Examination(const Endpoint& shard, const CheckSettings& settings)
      : shard_(shard),
        timeout_(absl::Seconds(settings.timeout_seconds)),
        inquirer_(shard, timeout_) {
    options_.servers = {shard.address.ToString()};
    options_.key = settings.access.key;
    if (shard.encrypted()) options_.server_keys = FormatPublicKey(shard.server_key);
    options_.job = "doctor";
    options_.method = "dense";
    options_.wire = WireType::kFloat32;
    options_.timeout = timeout_;
  }

  // Stops at the first stage that fails.
  Json Run() {
    report_ = {{"address", shard_.address.ToString()}, {"ok", true}, {"stages", Json::array()}};
    for (const auto& [name, stage] : {std::pair("name", &Examination::Name),
                                      {"connection", &Examination::Connection},
                                      {"key", &Examination::Key},
                                      {"version", &Examination::Version},
                                      {"sum", &Examination::Sum},
                                      {"round trip", &Examination::RoundTrip},
                                      {"bandwidth", &Examination::Bandwidth}}) {
      const Finding finding = (this->*stage)();
      report_["ok"] = finding.ok();
      report_["stages"].push_back(
          {{"stage", name},
           {"ok", finding.ok()},
           {"detail", finding.ok() ? *finding : std::string(finding.status().message())}});
      if (!finding.ok()) break;
    }
    return report_;
  }

 private:
  using Finding = absl::StatusOr<std::string>;

  Finding Name() {
    const absl::StatusOr<Address> address = shard_.address.Resolve();
    if (address.ok()) return address->host;
    return Invalid("%s; check its spelling, and this machine's DNS", address.status().message());
  }

  Finding Connection() {
    stage_ = inquirer_.Connect();
    if (stage_ == LinkStage::kUnreachable) {
      return absl::UnavailableError(
          "nothing takes connections there; start `thresher serve`, with a --listen address that "
          "this machine can reach, and check the firewall");
    }
    if (stage_ == LinkStage::kGreeting) return absl::UnavailableError(shard_.Diagnose(stage_));
    const std::optional<std::string> mechanism = inquirer_.AskMechanism();
    // Between two ends that both lack keys, a failed handshake has another cause.
    const bool open_to_us = stage_ == LinkStage::kUp || shard_.encrypted();
    if (mechanism == "CURVE" || (mechanism == "NULL" && open_to_us)) return "accepted";
    return absl::UnavailableError(
        "what answers there is not a thresher shard; give the port of its --listen address");
  }

  Finding Key() {
    if (stage_ != LinkStage::kUp) return absl::UnavailableError(shard_.Diagnose(stage_));
    if (!shard_.encrypted()) return "none; traffic is not encrypted";
    return absl::StrCat("encrypted; client ", Fingerprint(shard_.public_key), " is allowed");
  }

  Finding Version() {
    THRESHER_ASSIGN_OR_RETURN(const wire::ShardStatus status, inquirer_.Ask());
    return absl::StrCat("thresher ", CleanReason(status.release()), ", protocol ",
                        kProtocolVersion);
  }

  Finding Sum() {
    options_.world_size = 2;
    options_.run = absl::StrCat(std::random_device()());
    ClientOptions second = options_;
    second.rank = 1;
    std::future<absl::StatusOr<absl::Duration>> other =
        std::async(std::launch::async, TimeSums, second, 1000, 2);
    THRESHER_RETURN_IF_ERROR(TimeSums(options_, 1000, 2).status());
    THRESHER_RETURN_IF_ERROR(other.get().status());
    return "right, for 2 workers";
  }

  Finding RoundTrip() {
    std::vector<absl::Duration> times(9);
    for (absl::Duration& time : times) {
      const absl::Time start = MonotonicNow();
      THRESHER_RETURN_IF_ERROR(inquirer_.Ask().status());
      time = MonotonicNow() - start;
    }
    std::ranges::sort(times);
    round_trip_ = times[times.size() / 2];
    const double milliseconds = absl::ToDoubleMilliseconds(round_trip_);
    report_["round_trip_ms"] = milliseconds;
    if (milliseconds < 2 || !StartsSlowlyAfterPauses()) {
      return absl::StrFormat("%.2f ms", milliseconds);
    }
    return absl::StrFormat(
        "%.2f ms, and TCP here starts slowly after a pause, which can cost several round trips a "
        "step; at both ends, load the kernel module tcp_bbr or set "
        "net.ipv4.tcp_slow_start_after_idle=0",
        milliseconds);
  }

  // With ever larger sums, until one takes long beside the round trip, which is then left out.
  Finding Bandwidth() {
    options_.world_size = 1;
    options_.timeout = 4 * timeout_;
    const bool is_long = round_trip_ > absl::Milliseconds(10);
    const absl::Duration long_enough = std::max(absl::Milliseconds(250), 2 * round_trip_);
    double megabits = 0;
    absl::Duration time;
    for (uint64_t size = 1 << 14; size <= 1 << (is_long ? 24 : 22) && time < long_enough;
         size *= 4) {
      options_.run = absl::StrCat(std::random_device()());
      const absl::StatusOr<absl::Duration> best = TimeSums(options_, size, is_long ? 8 : 2);
      if (absl::IsResourceExhausted(best.status()) && megabits > 0) break;
      THRESHER_RETURN_IF_ERROR(best.status());
      time = std::max(*best - round_trip_, *best / 4);
      // The means come down while the values go up, a chunk behind them.
      const uint64_t size_bytes = 4 * size + ChunkBytes(4 * size);
      megabits = 8e-6 * static_cast<double>(size_bytes) / absl::ToDoubleSeconds(time);
    }
    report_["megabits_per_second"] = megabits;
    return absl::StrFormat("%.0f Mbit/s, both ways at once, with the sum", megabits);
  }

  // The time of the quickest of that many steps, all checked. On a long link TCP's windows take
  // some steps to grow, so it goes on until two in a row have gained little.
  static absl::StatusOr<absl::Duration> TimeSums(const ClientOptions& options, uint64_t size,
                                                 int most_steps) {
    THRESHER_ASSIGN_OR_RETURN(Client client, Client::Create(options, {{"values", size}}));
    std::vector<float> values(size);
    std::vector<float> expected(size);
    std::iota(expected.begin(), expected.end(), static_cast<float>(options.world_size - 1));
    absl::Duration best = absl::InfiniteDuration();
    for (int step = 0, gained_at = 0; step < most_steps && step <= gained_at + 2; ++step) {
      std::iota(values.begin(), values.end(), static_cast<float>(2 * options.rank));
      THRESHER_ASSIGN_OR_RETURN(const StepStats stats, client.AllReduce(Buffer::Of(values)));
      if (values != expected) return absl::DataLossError("the sum is wrong; replace this shard");
      const absl::Duration time = stats.blocked_time + stats.busy_time;
      if (time < 0.9 * best) gained_at = step;
      best = std::min(best, time);
    }
    return best;
  }

  const Endpoint& shard_;
  const absl::Duration timeout_;
  Inquirer inquirer_;
  ClientOptions options_;
  LinkStage stage_ = LinkStage::kUnreachable;
  absl::Duration round_trip_;
  Json report_;
};

void Print(const Json& report) {
  absl::PrintF("%s\n", report["address"].get<std::string>());
  for (const Json& stage : report["stages"]) {
    absl::PrintF("  %-6s %-11s %s\n", stage["ok"].get<bool>() ? "ok" : "FAILED",
                 stage["stage"].get<std::string>(), stage["detail"].get<std::string>());
  }
}

}  // namespace

absl::Status Doctor(const CheckSettings& settings) {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Endpoint> shards, EndpointsOf(settings.access));
  size_t num_failed = 0;
  for (const Endpoint& shard : shards) {
    const Json report = Examination(shard, settings).Run();
    settings.json ? static_cast<void>(absl::PrintF("%s\n", report.dump())) : Print(report);
    num_failed += report["ok"].get<bool>() ? 0U : 1U;
  }
  if (num_failed == 0) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("%d of %d shards failed a check", num_failed, shards.size()));
}

}  // namespace thresher::cli
