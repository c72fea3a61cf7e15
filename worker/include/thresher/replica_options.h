// The settings of a replica.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "thresher/handover.h"
#include "thresher/model.h"
#include "thresher/notes.h"
#include "thresher/options.h"
#include "thresher/site.h"

namespace thresher {

enum class Send : uint8_t {
  kUpdates,    // The change of the weights, now and then. Any optimizer stays as it is.
  kGradients,  // In every step. The weights stay equal, and the optimizer wants
               // <thresher/recipe.h>.
};

enum class Pace : uint8_t {
  kLockstep,  // All workers take the same steps, and a run can be repeated bit for bit.
  kOwn,       // No worker waits for another, or for the link. See docs/reference/pace.md.
};

// As `compression` for updates: the lead shard sets the density that the links afford. It is the
// default at the workers' own pace.
inline constexpr double kAutoCompression = -std::numeric_limits<double>::infinity();

// `compression` counts the optimizer's steps, and `density` and `warmup_steps` count exchanges.
struct ReplicaOptions : ClientOptions {
  // `compression` applies unless a density, grain, wire, method or topology is given. Setting it to
  // 0, and giving none of those, sends every value in fp32.
  ReplicaOptions() { compression.SetDefault(200); }
  // See ClientOptions::FromEnv.
  static absl::StatusOr<ReplicaOptions> FromEnv();
  static absl::StatusOr<ReplicaOptions> ElasticFromEnv();

  // ---- The same on every rank.

  Send send = Send::kUpdates;
  // Lines that the ranks only compare.
  std::vector<std::string> layout;

  // ---- Likewise, and only for updates.

  // The default is kOwn for an elastic job that gives neither `every` nor `delay`.
  Option<Pace> pace = Option<Pace>::Default(Pace::kLockstep);
  // The steps from one exchange to the next. At the workers' own pace, the least.
  Option<int> every = Option<int>::Default(2);
  // The steps from the start of an exchange to its result, which hide it. At most `every`, and by
  // default half of that, rounded up.
  std::optional<int> delay;
  // How many round trips an exchange takes. With 1, each exchange carries the picks for the next,
  // which costs a little of the model's quality. The default is 1, unless the density is above 0.5
  // or `delay` is from 2 to `every` - 1. Only the method `trim`, through servers, can take 1.
  std::optional<int> round_trips;
  // The share of its unsent change that a worker keeps in its weights, from 0 to 1. With a delay,
  // the default rises with the density, and reaches 1 where every value is sent.
  Option<double> look_ahead = Option<double>::Default(0.65);

  // The outer step is automatic, and suits any optimizer and density: see
  // docs/internals/arithmetic.md. Giving any of the next three turns that off. The shared weights
  // then follow the mean change by SGD, with this rate and Nesterov's momentum.
  Option<double> outer_lr = Option<double>::Default(1);
  Option<double> outer_momentum = Option<double>::Default(0);
  // In place of `outer_momentum`: the shared weights also move by this many times their mean step
  // over about the last 100 steps. It is 0.7 in the automatic step.
  Option<double> trend = Option<double>::Default(0);
  // Whether the shards lengthen the mean where the workers' changes differ. It is on in the
  // automatic step, and needs shards that sum values.
  Option<bool> scale_outer_lr = Option<bool>::Default(false);
  // The share of its unsent change that a worker drops at each exchange. It is 0.015 in the
  // automatic step, which is longer to make up for that.
  Option<double> decay = Option<double>::Default(0);

  // ---- This rank's own.

  // For a worker of several processes. `rank` and `world_size` then count sites.
  SiteOptions site;
  // How many samples each step trains on, which weighs this worker against the others. With 0 it
  // counts as much as the one with the most.
  double samples = 0;
  // Unless it is 0: the most that the exchanges may carry in a second, each way. It needs
  // Pace::kOwn or kAutoCompression.
  double max_megabits = 0;
  // For weights on a device: keeps the replica's arrays in pinned host memory.
  bool offload = false;
  // With gradients: whether the weights are compared with the others', every 99 steps.
  bool check_replicas = true;
  // The same on every rank. Keeps the weights as they are at first, also if they differ from the
  // other workers'. Call LoadState or Restart before the first step. It spares a resumed job a copy
  // of the model.
  bool starts_later = false;
  // The same on every rank. Whether AfterStep syncs by itself when all workers have edited their
  // weights. A program whose syncs also merge the rest of a model turns this off.
  bool syncs_edits = true;
  Notes notes;
  // With `elastic`.
  Handover handover;
  // When the program asked to join, if that was before Create. See `elastic`.
  std::optional<absl::Time> started;
  Model model;
};

// From "updates" or "gradients".
absl::StatusOr<Send> ParseSend(const std::string& name);
const char* NameOf(Send send);
// From "own" or "lockstep".
absl::StatusOr<Pace> ParsePace(const std::string& name);
const char* NameOf(Pace pace);

}  // namespace thresher
