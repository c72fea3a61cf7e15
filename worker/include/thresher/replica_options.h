// The settings of a replica.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "thresher/handover.h"
#include "thresher/notes.h"
#include "thresher/options.h"

namespace thresher {

enum class Send : uint8_t {
  kUpdates,    // The change of the weights, now and then. Any optimizer stays as it is.
  kGradients,  // In every step. The weights stay equal, and the optimizer wants
               // <thresher/recipe.h>.
};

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
  // Lines that the ranks only compare. The first says how a worker is made up.
  std::vector<std::string> layout;

  // ---- Likewise, and only for updates.

  // The steps from one exchange to the next.
  Option<int> every = Option<int>::Default(2);
  // The steps from the start of an exchange to its result, which hide it. At most `every`, and by
  // default half of that, rounded up.
  std::optional<int> delay;
  // The share of its unsent change that a worker keeps in its weights, from 0 to 1. With a
  // delay, the default rises to 1 between densities of 0.05 and 0.25.
  Option<double> look_ahead = Option<double>::Default(0.65);
  // The shared weights follow the mean change by SGD with this rate and Nesterov's momentum.
  Option<double> outer_lr = Option<double>::Default(1);
  Option<double> outer_momentum = Option<double>::Default(0);
  // Multiplies `outer_lr` by the square root of the number of workers, at most by 2, or by as
  // little as 1.5 with a delay and a high density. It is for Adam with a β1 of at most 0.7, and
  // ruins training at 0.9. Adam divides by the gradient's noise, which is larger for one worker's
  // batch than for all, so the mean step is shorter than a dense one.
  bool scale_outer_lr = false;
  // In place of `outer_momentum`: the shared weights also move by this many times their mean step
  // over about the last 100 steps. That speeds up what lasts and not what swings. It takes 2 more
  // bytes for each value. The default is 1, unless `outer_lr` or `outer_momentum` is given.
  Option<double> trend = Option<double>::Default(0);
  // The share of its unsent change that a worker drops at each exchange. Where a value waits for
  // dozens of exchanges, the defaults are 0.03 for this, 1.5 for `outer_lr` and 0.7 for `trend`.
  Option<double> decay = Option<double>::Default(0);

  // ---- This rank's own.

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
};

// From "updates" or "gradients".
absl::StatusOr<Send> ParseSend(const std::string& name);
const char* NameOf(Send send);

}  // namespace thresher
