#include <algorithm>
#include <cstdio>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <numeric>

#include "cli/commands.h"
#include "cli/cost_model.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "thresher/options.h"
#include "thresher/recipe.h"
#include "worker/options/compression.h"
#include "worker/replica/options.h"

namespace thresher::cli {
namespace {

// With updates, checks and fills in the options as a replica does.
absl::Status SetTiming(const PlanSettings& settings, Scenario& job) {
  THRESHER_ASSIGN_OR_RETURN(const Send send, ParseSend(settings.send));
  job.sends_updates = send == Send::kUpdates;
  if (!job.sends_updates) {
    return settings.every || settings.delay ? Invalid("--every and --delay need --send updates")
                                            : absl::OkStatus();
  }
  ReplicaOptions options;
  options.every = settings.every.value_or(options.every);
  options.delay = settings.delay;
  THRESHER_ASSIGN_OR_RETURN(const wire::Replication replication, ReplicationOf(options));
  job.every = replication.every();
  job.delay = replication.delay();
  return absl::OkStatus();
}

// A replica's weights hold its latest steps whole, and a share of older ones that it has not sent.
double StepsAhead(const Scenario& job) {
  if (!job.sends_updates) return 0;
  return job.every + job.delay + ReplicaOptions().look_ahead * job.every * (1 / job.density - 1);
}

absl::StatusOr<Scenario> ScenarioOf(const PlanSettings& settings) {
  struct Bound {
    const char* flag;
    double value;
    double least;
    double most;
  };
  const double shard_megabits = settings.shard_megabits.value_or(settings.megabits);
  for (const auto& [flag, value, least, most] : std::initializer_list<Bound>{
           {"parameters", settings.parameters, 1, kMaxVectorSize},
           {"compute-ms", settings.compute_ms.value_or(0), 0, 1e9},
           {"compression", settings.compression.value_or(1), 1, kMaxCompression},
           {"megabits", settings.megabits, 1e-3, 1e9},
           {"shard-megabits", shard_megabits, 1e-3, 1e9},
           {"round-trip-ms", settings.round_trip_ms, 0, 1e9},
           {"density", settings.density.value_or(1), 1e-12, 1},
           {"memory-gbps", settings.memory_gbps, 1e-3, 1e9}}) {
    if (value >= least && value <= most) continue;
    return Invalid("--%s is %g; expected %g to %g", flag, value, least, most);
  }
  THRESHER_ASSIGN_OR_RETURN(const WireType wire, ParseWireType(settings.wire.value_or("bf16")));
  THRESHER_RETURN_IF_ERROR(ValidateGrain(settings.grain.value_or(1)));
  Scenario job = {.parameters = settings.parameters,
                  .compute_seconds = settings.compute_ms.value_or(0) / 1e3,
                  .workers = settings.workers,
                  .density = settings.density.value_or(1),
                  .grain = static_cast<uint32_t>(settings.grain.value_or(1)),
                  .wire = wire,
                  .link_rate = settings.megabits * 1e6 / 8,
                  .shard_link_rate = shard_megabits * 1e6 / 8,
                  .round_trip_seconds = settings.round_trip_ms / 1e3,
                  .memory_rate = settings.memory_gbps * 1e9};
  THRESHER_RETURN_IF_ERROR(SetTiming(settings, job));
  if (settings.density) return job;
  const double compression = settings.compression.value_or(
      job.sends_updates ? *ReplicaOptions().compression : kHookCompression);
  const uint32_t shards = settings.shards == kEmbedded ? job.workers : settings.shards;
  const wire::JobSpec spec = SpecFor(static_cast<uint64_t>(job.parameters), job.workers,
                                     std::min(shards, kMaxShards), compression / job.every);
  job.density = spec.density();
  // A grain or a wire type alone changes how the values travel, and not how many do.
  if (settings.grain || settings.wire) return job;
  job.grain = std::max(1U, spec.grain());
  job.wire = FromWire(spec.wire()).value();
  return job;
}

// The density is the one that the lead shard would settle on, unless the settings give another.
absl::Status ForecastOwnPace(PlanSettings settings) {
  if (!settings.compute_ms || settings.delay) {
    return Invalid("--speeds needs --compute-ms, and cannot have --delay");
  }
  const double fastest = std::ranges::max(settings.speeds);
  const double total = std::reduce(settings.speeds.begin(), settings.speeds.end());
  *settings.compute_ms /= fastest;
  settings.workers = static_cast<uint32_t>(settings.speeds.size());
  settings.send = "updates";
  settings.delay = settings.every.value_or(ReplicaOptions().every);
  settings.shards = std::max(1U, settings.shards);
  const bool is_auto = !settings.compression && !settings.density;
  THRESHER_ASSIGN_OR_RETURN(Scenario job, ScenarioOf(settings));
  if (is_auto) job = WithSteeredDensity(job, settings.shards);
  const double round_steps = RoundSteps(job, settings.shards);
  const double job_speed = 1 / StepSecondsAtOwnPace(job, settings.shards);
  nlohmann::ordered_json ranks;
  std::string lines;
  for (const double speed : settings.speeds) {
    const double own = job_speed * speed / fastest;
    absl::StrAppendFormat(&lines, "rank %-3d              %.3g steps/s, %.0f%% of the work\n",
                          ranks.size(), own, 100 * speed / total);
    ranks.push_back({{"steps_per_second", own}, {"share", speed / total}});
  }
  const double megabits = 8e-6 * ExchangeBytes(job) / 2 * job_speed / round_steps;
  const double speed_up = job_speed * job.compute_seconds * total / fastest;
  if (settings.json) {
    const nlohmann::ordered_json all = {{"density", job.density},
                                        {"round_steps", round_steps},
                                        {"megabits", megabits},
                                        {"speed_up", speed_up},
                                        {"ranks", ranks}};
    absl::PrintF("%s\n", all.dump());
    return absl::OkStatus();
  }
  absl::PrintF(
      "setting               density %.3g, grain %d, %s\n"
      "a round               %.0f of the fastest worker's steps\n"
      "traffic               about %.3g Mbit/s each way, on the fastest worker's link\n"
      "samples in a second   %.2f times those of the fastest worker alone\n%s",
      job.density, job.grain, NameOf(job.wire), round_steps, megabits, speed_up, lines);
  return absl::OkStatus();
}

}  // namespace

absl::Status Forecast(const PlanSettings& settings) {
  if (!settings.speeds.empty()) return ForecastOwnPace(settings);
  THRESHER_ASSIGN_OR_RETURN(const Scenario job, ScenarioOf(settings));
  const double exchange_ms = 1e3 * ExchangeSeconds(job, settings.shards);
  const double hidden = 1e3 * HiddenSeconds(job, settings.shards) / exchange_ms;
  const double step_ms = 1e3 * StepSeconds(job, settings.shards);
  const double bytes = ExchangeBytes(job) / job.every;
  const double ring_ms = 1e3 * AllReduceStepSeconds(job, 4);
  const double half_ring_ms = 1e3 * AllReduceStepSeconds(job, 2);
  const double extra = ExtraSteps(job);
  const double to_loss = half_ring_ms / (step_ms * (1 + extra));
  const uint32_t needed = ShardsNeeded(job);
  if (!settings.compute_ms) {
    absl::FPrintF(settings.json ? stderr : stdout,
                  "No --compute-ms was given, so this compares the exchanges alone, and overstates "
                  "the speed-up.\n");
  }
  if (settings.json) {
    absl::PrintF(R"({"exchange_ms": %.3f, "step_ms": %.3f, "all_reduce_step_ms": %.3f, )"
                 R"("speed_up": %.3f, "all_reduce_16_bit_step_ms": %.3f, "speed_up_16_bit": %.3f, )"
                 R"("extra_steps": %.3f, "speed_up_to_loss": %.3f, "density": %g, "grain": %d, )"
                 R"("wire": "%s", "bytes_per_worker": %.0f, "shards_needed": %d, )"
                 R"("hidden": %.3f, "steps_ahead": %.1f})"
                 "\n",
                 exchange_ms, step_ms, ring_ms, ring_ms / step_ms, half_ring_ms,
                 half_ring_ms / step_ms, extra, to_loss, job.density, job.grain, NameOf(job.wire),
                 bytes, needed, hidden, StepsAhead(job));
    return absl::OkStatus();
  }
  absl::PrintF(
      "setting               density %.3g, grain %d, %s\n"
      "step with thresher    %.1f ms, of which the exchange takes %.1f, with %s\n"
      "step with all-reduce  %.1f ms in fp32 and %.1f in 16 bits, overlapped with backward\n"
      "speed-up              %.2f over fp32 and %.2f over 16 bits, for a step\n"
      "extra steps           about %.0f%%, to reach the loss of dense training\n"
      "speed-up to the loss  %.2f over 16 bits\n"
      "traffic               %.2f MB for a worker and step\n"
      "shards needed         %d, if they are not embedded\n",
      job.density, job.grain, NameOf(job.wire), step_ms, step_ms - 1e3 * job.compute_seconds,
      settings.shards == kEmbedded ? "embedded shards" : absl::StrCat("--shards ", settings.shards),
      ring_ms, half_ring_ms, ring_ms / step_ms, half_ring_ms / step_ms, 100 * extra, to_loss,
      bytes / 1e6, needed);
  if (job.sends_updates) {
    absl::PrintF(
        "hidden                %.0f%% of an exchange of %.1f ms, every %d steps, with a delay of "
        "%d\n"
        "replicas              up to about %.0f steps' change from the shared weights\n",
        100 * hidden, exchange_ms, job.every, job.delay, StepsAhead(job));
  }
  if (to_loss <= 1) absl::PrintF("Plain all-reduce would win, in 16 bits.\n");
  return absl::OkStatus();
}

}  // namespace thresher::cli
