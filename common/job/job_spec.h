// What the ranks of a job agree on, and what follows from it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/job/stripes.h"
#include "proto/wire.pb.h"
#include "thresher/buffer.h"

namespace thresher {

// Checks everything that does not depend on the method. Messages use the client's option names.
absl::Status Validate(const wire::JobSpec& spec);

absl::Status ValidateGrain(int64_t grain);
absl::Status ValidateHeartbeatTimeout(absl::Duration timeout);

wire::ValueType ToWire(WireType type);
// Nothing for a type that this release does not know.
std::optional<WireType> FromWire(wire::ValueType type);
// As in the option `wire`.
const char* NameOf(WireType type);

// Checks a job name or a run id, which may be empty. `field` names it in the message.
absl::Status ValidateName(absl::string_view field, const std::string& name);

// After how much silence a process counts as dead. Leaves time for the news to arrive within the
// job's heartbeat timeout.
absl::Duration SilenceLimit(const wire::JobSpec& spec);

// The fewest digits that tell `value` from every other double.
std::string Shortest(double value);

struct Difference {
  std::string field;
  std::string first;
  std::string second;
};
std::optional<Difference> FirstDifference(const wire::JobSpec& first, const wire::JobSpec& second);

uint32_t LeadShard(const std::string& job, uint32_t num_shards);

// The sizes, counts and roles that follow from a valid spec. Workers and shards derive the same.
class JobShape {
 public:
  JobShape(const std::string& name, const wire::JobSpec& spec);

  uint32_t world_size() const { return world_size_; }
  uint32_t num_slices() const { return num_slices_; }
  // Every size and count here is that of one slice.
  uint64_t num_values() const { return num_values_; }
  // Indices, partitions and stripes count grains. Each tensor begins a new one.
  uint32_t grain() const { return grain_; }
  uint64_t num_grains() const { return stripes_.vector_size(); }
  // For reports. A tensor's last grain counts whole.
  uint64_t ValuesIn(uint64_t grains) const { return std::min(grains * grain_, num_values_); }
  const Stripes& stripes() const { return stripes_; }
  uint32_t num_shards() const { return stripes_.num_shards(); }
  uint32_t lead_shard() const { return lead_shard_; }
  WireType wire() const { return wire_; }

  // Whether every value is sent, with no picking round and no plan.
  bool dense() const { return density_ == 1; }

  bool picks() const { return picking_ != wire::Scheme::PICKING_NONE; }
  bool partitioned() const { return picking_ == wire::Scheme::PICKING_PARTITIONED; }
  // Whether the lead shard runs a controller, which sets each step's plan.
  bool steered() const { return steered_; }
  wire::Scheme::Summing summing() const { return summing_; }
  // Unless it is 0, the shards lengthen the means of a round of that density, to make up for decay.
  float Stretch(double density, double dominance) const;
  bool own_pace() const { return own_pace_; }
  // Whether the lead shard sets each round's density, up to the spec's.
  bool steers_density() const { return steers_density_; }
  // Whether a round's picks make the next round's selection, so that values need not wait for one.
  bool picks_early() const { return picks_early_; }
  // Only a sum of values at the shards leaves idle ranks out of its divisor. This factor makes up
  // for the other sums, given how many ranks were not idle.
  float GainOfMean(int workers) const {
    if (summing_ == wire::Scheme::SUMMING_VALUES || workers == 0) return 1;
    return static_cast<float>(world_size()) / static_cast<float>(workers);
  }

  // How many of the vector's grains the shard serves.
  uint64_t ShardSize(uint32_t shard) const;

  // The shard through which messages reach `rank`. Where each node has the same number of
  // consecutive ranks and one shard, that is the rank's own node's.
  uint32_t HomeShard(uint32_t rank) const { return rank * num_shards() / world_size_; }

  // The partition that `rank` owns at `step`. In every n steps from 0 it owns each one once.
  uint32_t OwnedPartition(uint32_t rank, uint64_t step) const;

  // Over the warm-up the density falls geometrically to the job's own. If the lead shard sets the
  // density, `steered` is what it has set.
  double Density(uint64_t step, double steered = 0) const;
  // How many of `size` values the step's density selects. At least one.
  uint64_t CountIn(uint64_t size, uint64_t step) const;
  // k at `step`, in whole grains. At least one.
  uint64_t TargetCount(uint64_t step, double steered = 0) const;

 private:
  uint32_t world_size_;
  uint32_t num_slices_;
  uint64_t num_values_;
  uint32_t grain_;
  Stripes stripes_;
  uint32_t lead_shard_;
  WireType wire_;
  wire::Scheme::Picking picking_;
  wire::Scheme::Summing summing_;
  bool shuffle_owners_;
  bool steered_;
  std::optional<double> decay_;  // That the lengthened means make up for, if they are lengthened.
  bool own_pace_;
  bool steers_density_;
  bool picks_early_;
  double density_;
  double warmup_density_;
  uint64_t warmup_steps_;
};

}  // namespace thresher
