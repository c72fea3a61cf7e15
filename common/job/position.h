// How far an elastic job has got, and how its messages name a roster.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "common/hash.h"
#include "proto/roster.pb.h"

namespace thresher {

// Header.roster in an elastic job, for a message that belongs to no round.
inline constexpr uint32_t kNoRoster = 1;

// Fetch.worker for what a shard gives itself.
inline constexpr uint64_t kTheShard = 1;

// Header.roster for the rounds of the roster with that id.
inline uint32_t RosterTag(uint64_t id) { return static_cast<uint32_t>(id) | 2; }

struct Position {
  // For state from elsewhere, of which `fingerprint` tells one from another. Even at step 0 it is
  // ahead of a worker that has only just started.
  static Position Loaded(uint64_t step, uint64_t fingerprint, uint64_t job = 0,
                         uint64_t trained = 0) {
    return {step + 1, step, Mix(Mix(step) ^ fingerprint), job, trained};
  }

  bool operator==(const Position&) const = default;

  // Training counts first, since a sync adds rounds without any.
  auto progress() const { return std::tuple(trained, step, round); }
  bool IsBehind(const Position& other) const { return progress() < other.progress(); }
  // After a round of that roster, in the job with that id, which its ranks began after that many
  // steps of their optimizers.
  Position After(uint64_t roster, uint64_t job_id, bool skipped, uint64_t optimizer_steps) const {
    return {round + 1, skipped ? step : step + 1, Mix(history ^ roster), job_id,
            std::max(trained, optimizer_steps)};
  }

  uint64_t round = 0;
  uint64_t step = 0;  // Rounds that were not skipped.
  uint64_t history = 0;
  uint64_t job = 0;      // The id of the job that has trained these weights, or 0.
  uint64_t trained = 0;  // For replicas: the steps of the optimizer that these weights stand for.
};

inline wire::Position ToWire(const Position& position) {
  wire::Position sent;
  sent.set_round(position.round);
  sent.set_step(position.step);
  sent.set_history(position.history);
  sent.set_job(position.job);
  sent.set_trained(position.trained);
  return sent;
}

inline Position FromWire(const wire::Position& position) {
  return {position.round(), position.step(), position.history(), position.job(),
          position.trained()};
}

// As in the metrics' label `cause`.
inline const char* NameOf(wire::Drop drop) {
  switch (drop) {
    case wire::DROP_LEFT: return "left";
    case wire::DROP_FAILED: return "failed";
    case wire::DROP_DISCONNECTED: return "disconnected";
    case wire::DROP_SILENT: return "silent";
    case wire::DROP_CUT_OFF: return "cut_off";
    case wire::DROP_LATE: return "late";
    default: return "unknown";
  }
}

}  // namespace thresher
