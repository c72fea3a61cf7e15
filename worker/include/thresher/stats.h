// What one step did.
#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace thresher {

struct StepStats {
  // ---- The same on every rank.

  // Steps committed before this one. Skipped steps do not count.
  uint64_t step = 0;
  // Some rank's gradient held Inf or NaN. Every gradient is now NaN, and nothing else has changed.
  bool skipped = false;
  uint64_t selected = 0;  // Values averaged.
  uint64_t target = 0;    // The count aimed at.
  double density = 0;     // `selected` as a fraction of the vector.
  double threshold = 0;

  // ---- This rank's own.

  // How many values it found: in its partition at or above the threshold, or else its picks.
  uint64_t load = 0;
  // With max_grad_norm: the gradient's norm before clipping, without the loss scale.
  double gradient_norm = 0;
  // With topology=mesh: how many messages it sent to other ranks, one after another, and how many
  // indices and values they held.
  uint64_t mesh_rounds = 0;
  uint64_t mesh_words = 0;
  // Since the previous step, with headers and ZeroMQ's framing.
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
  // The time in Push and Wait, split into blocking on the network or on other ranks, and the rest.
  // Work in the background counts as busy, and waiting there does not count.
  absl::Duration blocked_time;
  absl::Duration busy_time;
  // The part of the busy time that it took to choose this rank's values.
  absl::Duration select_time;
  // How long the exchange went on in the background, and how long it held the program up.
  absl::Duration hidden_time;
  absl::Duration exposed_time;
  // For a replica that sends updates: the L2 norm of its weights less the shared weights when the
  // exchange began, relative to the norm of those.
  double distance = 0;

  // ---- Also the same on every rank.

  int workers = 0;  // How many the mean is over.
};

}  // namespace thresher
