#include "common/job/job_spec.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/hash.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/wire/codec.h"

namespace thresher {
namespace {

absl::Status ValidateServers(const wire::JobSpec& spec) {
  if (spec.servers().empty() || spec.servers_size() > int{kMaxShards}) {
    return Invalid("servers lists %d shards; expected 1 to %d", spec.servers_size(), kMaxShards);
  }
  absl::flat_hash_set<absl::string_view> seen;
  for (const std::string& server : spec.servers()) {
    if (!seen.insert(server).second) return Invalid("servers lists %s twice", Quote(server));
  }
  return absl::OkStatus();
}

absl::Status ValidateTensors(const wire::JobSpec& spec) {
  if (spec.tensors_size() > int{kMaxTensors}) {
    return Invalid("there are %d tensors; the limit is %d", spec.tensors_size(), kMaxTensors);
  }
  absl::flat_hash_set<absl::string_view> seen;
  uint64_t total = 0;
  for (const wire::Tensor& tensor : spec.tensors()) {
    if (tensor.name().empty() || tensor.name().size() > kMaxTensorNameBytes) {
      return Invalid("the name of tensor %d has %d bytes; expected 1 to %d", seen.size(),
                     tensor.name().size(), kMaxTensorNameBytes);
    }
    if (!seen.insert(tensor.name()).second) {
      return Invalid("two tensors are named %s", Quote(tensor.name()));
    }
    if (tensor.size() > kMaxVectorSize - total) {
      return Invalid("tensor %s, of %d values, takes the vector past the limit of %d",
                     Quote(tensor.name()), tensor.size(), kMaxVectorSize);
    }
    total += tensor.size();
  }
  if (spec.ByteSizeLong() > kMaxSpecBytes) {
    return Invalid("the tensors' names take %d bytes; the limit is %d", spec.ByteSizeLong(),
                   kMaxSpecBytes);
  }
  if (total == 0) return Invalid("tensors hold no values; expected at least one");
  return absl::OkStatus();
}

absl::Status ValidateScheme(const wire::Scheme& scheme) {
  const bool picks = scheme.picking() != wire::Scheme::PICKING_NONE;
  if (wire::Scheme::Picking_IsValid(scheme.picking()) &&
      wire::Scheme::Summing_IsValid(scheme.summing()) &&
      (picks ? scheme.summing() != wire::Scheme::SUMMING_PAIRS : !scheme.steered())) {
    return absl::OkStatus();
  }
  return Invalid("this release knows no rounds with picking %d and summing %d", scheme.picking(),
                 scheme.summing());
}

// Whether the shards sum the values, and the ranks need nothing else of each other.
bool SumsValues(const wire::JobSpec& spec) {
  return spec.method() != "spardl" && spec.method() != "deft" &&
         spec.scheme().summing() == wire::Scheme::SUMMING_VALUES;
}

absl::Status ValidateElasticity(const wire::JobSpec& spec) {
  for (const auto& [field, count] : {std::pair("min_workers", spec.elasticity().min_workers()),
                                     {"world_size", spec.world_size()}}) {
    if (count >= 1 && count <= kMaxElasticWorkers) continue;
    return Invalid("%s is %d; an elastic job has 1 to %d workers", field, count,
                   kMaxElasticWorkers);
  }
  // These sum or plan in a way that only the whole of one roster can finish.
  if (spec.mesh()) return Invalid("an elastic job needs topology servers, and topology is mesh");
  if (!SumsValues(spec)) {
    return Invalid("method %s cannot be elastic; use trim", Quote(spec.method()));
  }
  return absl::OkStatus();
}

absl::Status ValidateDensity(absl::string_view field, double density) {
  if (density > 0 && density <= 1) return absl::OkStatus();
  return Invalid("%s is %s; expected a fraction above 0 and at most 1", field, Shortest(density));
}

std::string LayoutLine(const wire::JobSpec& spec, int i) {
  return i < spec.replication().layout_size() ? Quote(spec.replication().layout(i)) : "none";
}

std::optional<double> DecayOf(const wire::Replication& options) {
  if (!options.scales_outer_lr()) return std::nullopt;
  return options.automatic() ? options.decay() : 0;
}

std::string DescribeCompression(const wire::JobSpec& spec) {
  if (spec.replication().first_density() > 0) return "auto";
  return spec.compression() == 0 ? "none" : Shortest(spec.compression());
}

// Every field but the tensors, as a user would write it.
std::vector<std::pair<std::string, std::string>> Describe(const wire::JobSpec& spec) {
  const std::map<std::string, std::string> options(spec.method_options().begin(),
                                                   spec.method_options().end());
  const wire::Replication& replica = spec.replication();
  const char* const send = replica.sends_gradients() ? "gradients" : "updates";
  const uint32_t grace = spec.elasticity().grace_ms();
  return {
      {"send", spec.has_replication() ? send : "none (it is not a replica)"},
      {"world_size",
       spec.has_elasticity() ? "any (it is elastic)" : absl::StrCat(spec.world_size())},
      {"min_workers", absl::StrCat(spec.elasticity().min_workers())},
      {"grace", grace == 0 ? "none" : absl::FormatDuration(absl::Milliseconds(grace))},
      {"the layout", LayoutLine(spec, 0)},
      {"pace", replica.own_pace() ? "own" : "lockstep"},
      {"every", absl::StrCat(replica.every())},
      {"delay", absl::StrCat(replica.delay())},
      {"look_ahead", Shortest(replica.look_ahead())},
      {"outer_lr", Shortest(replica.outer_lr())},
      {"scale_outer_lr", replica.scales_outer_lr() ? "true" : "false"},
      {"outer_momentum", Shortest(replica.outer_momentum())},
      {"trend", Shortest(replica.trend())},
      {"decay", Shortest(replica.decay())},
      {"the outer step", replica.automatic() ? "automatic" : "as given"},
      {"num_slices", absl::StrCat(std::max(1U, spec.num_slices()))},
      // Workers may know a single shard by different names. With several, the order matters.
      {"servers", spec.servers_size() == 1 ? "one" : Quote(absl::StrJoin(spec.servers(), ","))},
      {"method", Quote(spec.method())},
      {"method_options", Quote(absl::StrJoin(options, ",", absl::PairFormatter("=")))},
      {"compression", DescribeCompression(spec)},
      {"density", Shortest(spec.density())},
      {"grain", absl::StrCat(std::max(1U, spec.grain()))},
      {"wire", NameOf(FromWire(spec.wire()).value())},
      {"warmup_steps", absl::StrCat(spec.warmup_steps())},
      {"warmup_density", Shortest(spec.warmup_density())},
      {"topology", spec.mesh() ? "mesh" : "servers"},
      {"round_trips", replica.picks_early() ? "1" : "2"},
      {"heartbeat_timeout", absl::FormatDuration(absl::Milliseconds(spec.heartbeat_timeout_ms()))},
      {"the scheme of a round", Quote(spec.scheme().SerializeAsString())},
  };
}

std::string DescribeTensor(const wire::JobSpec& spec, int i) {
  if (i >= spec.tensors_size()) return absl::StrFormat("none (it has %d)", spec.tensors_size());
  return absl::StrFormat("%s of %d values", Quote(spec.tensors(i).name()), spec.tensors(i).size());
}

uint64_t CountGrains(const wire::JobSpec& spec, uint64_t grain) {
  uint64_t total = 0;
  for (const wire::Tensor& tensor : spec.tensors()) total += (tensor.size() + grain - 1) / grain;
  return total;
}

// A dense job picks nothing. Its grain is the wire type's block, so that no two tensors share a
// scale, and one that no rank has used stays zero.
uint32_t GrainOf(const wire::JobSpec& spec) {
  if (spec.density() < 1) return std::max(1U, spec.grain());
  return static_cast<uint32_t>(BlockValues(FromWire(spec.wire()).value()));
}

uint64_t CountAt(double density, uint64_t vector_size) {
  return std::max<uint64_t>(1, static_cast<uint64_t>(density * static_cast<double>(vector_size)));
}

// base^exponent for an exponent in [0, 1]. Every machine must get the same k, and std::pow is not
// exactly specified, while square roots and products are.
double Power(double base, double exponent) {
  double result = 1;
  for (int bit = 0; bit <= 32; ++bit) {
    if (exponent >= 1) {
      result *= base;
      exponent -= 1;
    }
    base = std::sqrt(base);
    exponent *= 2;
  }
  return result;
}

}  // namespace

absl::Status Validate(const wire::JobSpec& spec) {
  if (spec.world_size() < 1 || spec.world_size() > kMaxWorkers) {
    return Invalid("world_size is %d; expected 1 to %d", spec.world_size(), kMaxWorkers);
  }
  if (spec.num_slices() > kMaxSlices) {
    return Invalid("num_slices is %d; expected 1 to %d", spec.num_slices(), kMaxSlices);
  }
  if (!FromWire(spec.wire())) {
    return Invalid("wire is type %d; expected bf16, fp32, int8, int4 or int2", spec.wire());
  }
  if (spec.grain() != 0) THRESHER_RETURN_IF_ERROR(ValidateGrain(spec.grain()));
  if (spec.scheme().summing() != wire::Scheme::SUMMING_VALUES && IsNarrow(*FromWire(spec.wire()))) {
    return Invalid("only values at a shared selection can be narrow");
  }
  if (spec.scheme().summing() == wire::Scheme::SUMMING_PAIRS && spec.grain() > 1) {
    return Invalid("pairs cannot be grains");
  }
  THRESHER_RETURN_IF_ERROR(ValidateDensity("density", spec.density()));
  THRESHER_RETURN_IF_ERROR(ValidateDensity("warmup_density", spec.warmup_density()));
  THRESHER_RETURN_IF_ERROR(
      ValidateHeartbeatTimeout(absl::Milliseconds(spec.heartbeat_timeout_ms())));
  THRESHER_RETURN_IF_ERROR(ValidateScheme(spec.scheme()));
  if (spec.num_slices() > 1 && (spec.has_elasticity() || spec.has_replication())) {
    return Invalid(
        "num_slices is for clients of a fixed job; several processes are one replica "
        "by the option site");
  }
  if (spec.has_elasticity()) THRESHER_RETURN_IF_ERROR(ValidateElasticity(spec));
  if (spec.replication().own_pace() && (spec.mesh() || !SumsValues(spec))) {
    return Invalid("pace own needs topology servers, and a method that sums there, such as trim");
  }
  THRESHER_RETURN_IF_ERROR(ValidateServers(spec));
  return ValidateTensors(spec);
}

absl::Status ValidateGrain(int64_t grain) {
  if (grain > 0 && grain <= kMaxGrain && std::has_single_bit(static_cast<uint64_t>(grain))) {
    return absl::OkStatus();
  }
  return Invalid("grain is %d; expected a power of two from 1 to %d", grain, kMaxGrain);
}

absl::Status ValidateHeartbeatTimeout(absl::Duration timeout) {
  if (timeout >= absl::Milliseconds(kMinHeartbeatMilliseconds) &&
      timeout <= absl::Milliseconds(kMaxHeartbeatMilliseconds)) {
    return absl::OkStatus();
  }
  return Invalid("heartbeat_timeout is %s; expected 1s to 24h", absl::FormatDuration(timeout));
}

wire::ValueType ToWire(WireType type) {
  switch (type) {
    case WireType::kBFloat16: return wire::VALUE_TYPE_BF16;
    case WireType::kFloat32: return wire::VALUE_TYPE_FP32;
    case WireType::kInt8: return wire::VALUE_TYPE_INT8;
    case WireType::kInt4: return wire::VALUE_TYPE_INT4;
    case WireType::kInt2: return wire::VALUE_TYPE_INT2;
  }
  return wire::VALUE_TYPE_UNSPECIFIED;  // Which Validate refuses.
}

std::optional<WireType> FromWire(wire::ValueType type) {
  switch (type) {
    case wire::VALUE_TYPE_BF16: return WireType::kBFloat16;
    case wire::VALUE_TYPE_FP32: return WireType::kFloat32;
    case wire::VALUE_TYPE_INT8: return WireType::kInt8;
    case wire::VALUE_TYPE_INT4: return WireType::kInt4;
    case wire::VALUE_TYPE_INT2: return WireType::kInt2;
    // No default, so that the compiler asks for each new type.
    case wire::VALUE_TYPE_UNSPECIFIED:
    case wire::ValueType_INT_MIN_SENTINEL_DO_NOT_USE_:
    case wire::ValueType_INT_MAX_SENTINEL_DO_NOT_USE_: break;
  }
  return std::nullopt;
}

const char* NameOf(WireType type) {
  switch (type) {
    case WireType::kBFloat16: return "bf16";
    case WireType::kFloat32: return "fp32";
    case WireType::kInt8: return "int8";
    case WireType::kInt4: return "int4";
    case WireType::kInt2: return "int2";
  }
  __builtin_unreachable();
}

absl::Status ValidateName(absl::string_view field, const std::string& name) {
  // Names are shown in logs and metrics.
  if (WithoutUrlKeys(name) != name) return Invalid("%s is a URL; expected a name", field);
  if (name.size() > kMaxJobNameBytes) {
    return Invalid("%s has %d bytes; the limit is %d", field, name.size(), kMaxJobNameBytes);
  }
  if (!std::all_of(name.begin(), name.end(), absl::ascii_isprint)) {
    return Invalid("%s is %s; expected printable ASCII", field, Quote(name));
  }
  return absl::OkStatus();
}

absl::Duration SilenceLimit(const wire::JobSpec& spec) {
  const absl::Duration timeout = absl::Milliseconds(spec.heartbeat_timeout_ms());
  return std::min(0.8 * timeout, timeout - absl::Milliseconds(400));
}

std::string Shortest(double value) {
  std::string text(32, '\0');
  const char* end = std::to_chars(text.data(), text.data() + text.size(), value).ptr;
  text.resize(static_cast<size_t>(end - text.data()));
  return text;
}

std::optional<Difference> FirstDifference(const wire::JobSpec& first, const wire::JobSpec& second) {
  const auto firsts = Describe(first);
  const auto seconds = Describe(second);
  for (size_t i = 0; i < firsts.size(); ++i) {
    if (firsts[i] != seconds[i]) {
      return Difference{firsts[i].first, firsts[i].second, seconds[i].second};
    }
  }
  const int shared = std::min(first.tensors_size(), second.tensors_size());
  int i = 0;
  while (i < shared && first.tensors(i).name() == second.tensors(i).name() &&
         first.tensors(i).size() == second.tensors(i).size()) {
    ++i;
  }
  if (i < first.tensors_size() || i < second.tensors_size()) {
    return Difference{absl::StrFormat("tensors[%d]", i), DescribeTensor(first, i),
                      DescribeTensor(second, i)};
  }
  const auto& lines = first.replication().layout();
  const auto [own, other] = std::ranges::mismatch(lines, second.replication().layout());
  if (own == lines.end() && other == second.replication().layout().end()) return std::nullopt;
  const auto line = static_cast<int>(own - lines.begin());
  return Difference{"the layout", LayoutLine(first, line), LayoutLine(second, line)};
}

uint32_t LeadShard(const std::string& job, uint32_t num_shards) {
  return static_cast<uint32_t>(HashText(job) % num_shards);
}

JobShape::JobShape(const std::string& name, const wire::JobSpec& spec)
    : world_size_(spec.world_size()),
      num_slices_(std::max(1U, spec.num_slices())),
      num_values_(CountGrains(spec, 1)),
      grain_(GrainOf(spec)),
      stripes_(CountGrains(spec, grain_), static_cast<uint32_t>(spec.servers_size()),
               CountAt(spec.density(), num_values_) / grain_, grain_),
      lead_shard_(LeadShard(name, stripes_.num_shards())),
      wire_(FromWire(spec.wire()).value()),
      picking_(spec.scheme().picking()),
      summing_(spec.scheme().summing()),
      shuffle_owners_(spec.scheme().shuffle_owners()),
      steered_(spec.scheme().steered()),
      decay_(DecayOf(spec.replication())),
      own_pace_(spec.replication().own_pace()),
      steers_density_(spec.replication().first_density() > 0),
      picks_early_(spec.replication().picks_early()),
      density_(spec.density()),
      warmup_density_(spec.warmup_density()),
      warmup_steps_(spec.warmup_steps()) {}

uint64_t JobShape::ShardSize(uint32_t shard) const {
  return summing_ == wire::Scheme::SUMMING_PAIRS ? Block(num_grains(), num_shards(), shard).size()
                                                 : stripes_.ShardSize(shard);
}

uint32_t JobShape::OwnedPartition(uint32_t rank, uint64_t step) const {
  // With a fixed period, a tensor that each rank uses on a schedule of the same period can lie for
  // ever in the partition of a rank that has no gradient for it.
  const uint64_t lap = step / world_size_;
  const uint64_t shift = shuffle_owners_ && lap > 0 ? Mix(lap) % world_size_ : 0;
  return static_cast<uint32_t>((step % world_size_ + shift + rank) % world_size_);
}

// An average value waits for 1 / density - 1 exchanges, and decays meanwhile. The automatic step
// makes up for only part of that, since the values that matter most wait least.
float JobShape::Stretch(double density, double dominance) const {
  if (!decay_) return 0;
  const double lost = *decay_ * (1 - dominance) * (1 / density - 1);
  return lost > 0 ? static_cast<float>(std::min(std::sqrt(1 + 2.5 * lost), 2.5)) : 1;
}

double JobShape::Density(uint64_t step, double steered) const {
  if (steers_density_ && steered > 0) return std::min(steered, density_);
  if (step >= warmup_steps_ || warmup_density_ <= density_) return density_;
  const double done = static_cast<double>(step) / static_cast<double>(warmup_steps_);
  return warmup_density_ * Power(density_ / warmup_density_, done);
}

uint64_t JobShape::CountIn(uint64_t size, uint64_t step) const {
  return CountAt(Density(step), size);
}

uint64_t JobShape::TargetCount(uint64_t step, double steered) const {
  if (dense()) return num_grains();
  return std::max<uint64_t>(1, CountAt(Density(step, steered), num_values_) / grain_);
}

}  // namespace thresher
