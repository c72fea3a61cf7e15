#include "worker/replica/options.h"

#include <algorithm>
#include <cmath>

#include "common/status.h"
#include "worker/options/compression.h"
#include "worker/options/defaults.h"
#include "worker/replica/model_tensors.h"

namespace thresher {
namespace {

// A result's part in the trend falls by a factor of e in about this many steps.
constexpr double kTrendSteps = 100;
// The trend adds at most this many times a result, so it cannot move what has stopped changing.
constexpr double kTrendReach = 2;

absl::Status CheckForGradients(const ReplicaOptions& options) {
  if (options.delay.value_or(0) != 0) {
    return Invalid("delay is %d, and gradients that come late ruin training; send updates",
                   *options.delay);
  }
  const char* given = nullptr;
  if (options.outer_momentum != 0) given = "outer_momentum";
  if (options.round_trips.value_or(2) != 2) given = "round_trips";
  if (options.decay != 0) given = "decay";
  if (options.trend != 0) given = "trend";
  if (options.outer_lr != 1) given = "outer_lr";
  if (options.scale_outer_lr) given = "scale_outer_lr";
  if (options.look_ahead.given() && options.look_ahead != 0) given = "look_ahead";
  if (options.every.given() && options.every != 1) given = "every";
  if (options.pace == Pace::kOwn) given = "pace own";
  if (given == nullptr) return absl::OkStatus();
  return Invalid("%s is for updates, and send is gradients", given);
}

absl::Status CheckPace(const ReplicaOptions& options) {
  THRESHER_RETURN_IF_ERROR(CheckSamples(options.samples));
  if (!(options.max_megabits >= 0 && std::isfinite(options.max_megabits))) {
    return Invalid("max_megabits is %g; expected a rate above 0", options.max_megabits);
  }
  if (options.pace != Pace::kOwn) {
    if (options.max_megabits == 0 || options.compression == kAutoCompression)
      return absl::OkStatus();
    return Invalid("max_megabits needs pace own or compression auto, or nothing can yield to it");
  }
  if (options.delay) return Invalid("delay is for pace lockstep, and pace is own");
  if (std::cmp_greater(*options.every, kMaxStepsAhead / 2)) {
    return Invalid("every is %d; at pace own the limit is %d", *options.every, kMaxStepsAhead / 2);
  }
  return absl::OkStatus();
}

absl::Status DescribeUpdates(const ReplicaOptions& options, wire::Replication& out) {
  if (options.every < 1) return Invalid("every is %d; expected 1 or more steps", *options.every);
  const bool own_pace = options.pace == Pace::kOwn;
  const int delay =
      own_pace ? *options.every : options.delay.value_or(options.every - options.every / 2);
  if (delay < 0 || delay > options.every) {
    return Invalid("delay is %d; expected 0 to %d, which is `every`", delay, *options.every);
  }
  if (!(options.look_ahead >= 0 && options.look_ahead <= 1)) {
    return Invalid("look_ahead is %g; expected 0 to 1", *options.look_ahead);
  }
  if (!(options.outer_lr > 0 && std::isfinite(static_cast<float>(options.outer_lr)))) {
    return Invalid("outer_lr is %g; expected a rate above 0", *options.outer_lr);
  }
  if (!(options.outer_momentum >= 0 && options.outer_momentum < 1)) {
    return Invalid("outer_momentum is %g; expected at least 0, and below 1",
                   *options.outer_momentum);
  }
  if (!(options.trend >= 0 && options.trend <= 100)) {
    return Invalid("trend is %g; expected 0 to 100", *options.trend);
  }
  if (options.trend > 0 && options.outer_momentum > 0) {
    return Invalid("trend and outer_momentum are two kinds of momentum; give only one");
  }
  if (!(options.decay >= 0 && options.decay <= 1)) {
    return Invalid("decay is %g; expected 0 to 1", *options.decay);
  }
  if (options.max_grad_norm != 0) {
    return Invalid("max_grad_norm needs the gradients, and send is updates; clip before each step");
  }
  out.set_every(static_cast<uint32_t>(options.every));
  out.set_delay(static_cast<uint32_t>(delay));
  out.set_look_ahead(options.look_ahead);
  out.set_outer_lr(options.outer_lr);
  out.set_scales_outer_lr(options.scale_outer_lr);
  out.set_outer_momentum(options.outer_momentum);
  out.set_trend(options.trend);
  out.set_decay(options.decay);
  out.set_automatic(HasAutomaticStep(options));
  out.set_own_pace(own_pace);
  if (options.compression == kAutoCompression) out.set_first_density(kFirstSteeredDensity);
  return absl::OkStatus();
}

// It goes by the options alone, and never by timings, so that a run can be repeated bit for bit.
absl::StatusOr<bool> PicksEarly(std::optional<int> round_trips, const Config& config) {
  const wire::JobSpec& spec = config.spec;
  if (round_trips.value_or(1) != 1 && round_trips != 2) {
    return Invalid("round_trips is %d; expected 1 or 2", *round_trips);
  }
  if (spec.replication().sends_gradients() || config.shape.dense()) return false;
  if (spec.method() != "trim" || spec.mesh()) {
    if (round_trips != 1) return false;
    return Invalid("round_trips is 1, which needs the method trim and the topology servers");
  }
  if (round_trips) return round_trips == 1;
  return TakesOneTrip(spec.replication().every(), spec.replication().delay(), spec.density());
}

wire::ModelTensor ToWire(const ModelTensor& tensor) {
  wire::ModelTensor sent;
  for (const std::string& key : tensor.keys) sent.add_keys(key);
  sent.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  sent.mutable_strides()->Add(tensor.strides.begin(), tensor.strides.end());
  sent.set_dtype(tensor.dtype);
  sent.set_size_bytes(tensor.size_bytes);
  sent.set_place_in_notes(tensor.place_in_notes);
  return sent;
}

absl::Status DescribeModel(const Model& model, const std::vector<Weights>& weights,
                           wire::Replication& out) {
  if (!model.untrained.empty() && !(model.fingerprints && model.read && model.write)) {
    return Invalid("model lists untrained tensors, and so needs fingerprints, read and write");
  }
  for (const auto& [name, buffer, part] : weights) {
    const auto found = model.trained.find(name);
    wire::ModelTensor& tensor = *out.add_model() =
        ToWire(found != model.trained.end() ? found->second : ModelTensor{{name}, {buffer.size}});
    tensor.set_dtype(NameInFiles(buffer.dtype));
    tensor.set_size_bytes(buffer.size * SizeOf(buffer.dtype));
    if (!IsDense(tensor, buffer.size)) {
      return Invalid("the shape and strides of tensor %s do not fit its %d values", Quote(name),
                     buffer.size);
    }
  }
  for (const ModelTensor& tensor : model.untrained) {
    if (!tensor.strides.empty()) return Invalid("an untrained tensor cannot have strides");
    *out.add_model() = ToWire(tensor);
  }
  return absl::OkStatus();
}

const char* NameOf(DType dtype) {
  if (dtype == DType::kFloat32) return "fp32";
  return dtype == DType::kBFloat16 ? "bf16" : "fp16";
}

}  // namespace

absl::StatusOr<Send> ParseSend(const std::string& name) {
  for (const Send send : {Send::kUpdates, Send::kGradients}) {
    if (name == NameOf(send)) return send;
  }
  return Invalid("send is %s; expected updates or gradients", Quote(name));
}

const char* NameOf(Send send) { return send == Send::kUpdates ? "updates" : "gradients"; }

absl::StatusOr<Pace> ParsePace(const std::string& name) {
  for (const Pace pace : {Pace::kOwn, Pace::kLockstep}) {
    if (name == NameOf(pace)) return pace;
  }
  return Invalid("pace is %s; expected own or lockstep", Quote(name));
}

const char* NameOf(Pace pace) { return pace == Pace::kOwn ? "own" : "lockstep"; }

absl::Status CheckSamples(double samples) {
  if (samples >= 0 && std::isfinite(static_cast<float>(samples))) return absl::OkStatus();
  return Invalid("samples is %g; expected a number above 0", samples);
}

absl::StatusOr<wire::Replication> ReplicationOf(const ReplicaOptions& options) {
  THRESHER_RETURN_IF_ERROR(CheckPace(options));
  wire::Replication replication;
  replication.set_sends_gradients(options.send == Send::kGradients);
  THRESHER_RETURN_IF_ERROR(replication.sends_gradients() ? CheckForGradients(options)
                                                         : DescribeUpdates(options, replication));
  return replication;
}

absl::StatusOr<Config> ReplicaConfig(const ReplicaOptions& given,
                                     const std::vector<Weights>& weights) {
  const ReplicaOptions options = WithDefaults(given);
  THRESHER_ASSIGN_OR_RETURN(wire::Replication replication, ReplicationOf(options));
  for (const std::string& line : options.layout) replication.add_layout(line);
  if (options.layout.empty()) replication.add_layout("plain arrays");
  std::vector<Tensor> tensors;
  std::optional<DType> dtype;
  for (const auto& [name, buffer, part] : weights) {
    tensors.push_back({name, buffer.size});
    if (buffer.size == 0 || std::exchange(dtype, buffer.dtype) == buffer.dtype) continue;
    replication.add_layout(absl::StrCat(NameOf(buffer.dtype), " from ", name, " on"));
  }
  THRESHER_RETURN_IF_ERROR(DescribeModel(options.model, weights, replication));
  THRESHER_ASSIGN_OR_RETURN(Config config,
                            Config::Create(options, std::move(tensors), &replication));
  config.offload = options.offload;
  wire::Replication& settled = *config.spec.mutable_replication();
  // About the density's share of the unsent change is under way during a delay. If every value is
  // sent, that is all of it, and none may be dropped.
  if (settled.delay() > 0 && (!options.look_ahead.given() || config.shape.dense())) {
    settled.set_look_ahead(std::lerp(*options.look_ahead, 1.0, config.spec.density()));
  }
  THRESHER_ASSIGN_OR_RETURN(const bool early, PicksEarly(options.round_trips, config));
  settled.set_picks_early(early);
  config.shape = JobShape(config.job, config.spec);
  return config;
}

float AdvanceRate(uint64_t num_steady, uint64_t num_turned) {
  // Two changes in a row that have a correlation of ρ differ in sign with a probability of q =
  // acos(ρ) / π, and ρ / (1 - ρ) times the second is still to come. This is about a third of that.
  const double q =
      static_cast<double>(num_turned + 1) / static_cast<double>(num_steady + num_turned + 2);
  return static_cast<float>(
      std::clamp<double>(0.07 * (1 / (q * q) - 4), kLeastAdvanceRate, kMostAdvanceRate));
}

float StrengthOfStep(const Config& config, const wire::ReplicaStatus& all) {
  const float dominance = all.pacing().dominance();
  return config.spec.replication().automatic() && dominance > 0 ? std::max(0.0F, 1 - dominance) : 1;
}

double StepsBetweenSends(const Config& config, const wire::ReplicaStatus& all) {
  const wire::Pacing& pacing = all.pacing();
  const double density =
      pacing.round_density() > 0 ? pacing.round_density() : config.spec.density();
  return std::max(config.spec.replication().every(), pacing.round_steps()) / density;
}

Sharing ForResult(Sharing arrays, const Config& config, int workers,
                  const wire::ReplicaStatus& all) {
  const wire::Replication& options = config.spec.replication();
  const double rate = options.outer_lr() * config.shape.GainOfMean(workers);
  const auto step = [](auto... each) { return OuterStep{static_cast<float>(each)...}; };
  if (all.waiting()) {
    arrays.momentum = {};
    arrays.step = step(rate);
  } else if (options.trend() > 0) {
    const double trend = options.trend() * StrengthOfStep(config, all);
    // An average value is selected once in `span` times kTrendSteps. Over all the later times, m
    // adds up to 1 / span times a result.
    const double span = StepsBetweenSends(config, all) / kTrendSteps;
    // If that wait is long, this share of the trend would come too late. The automatic step drops
    // it, since a longer step makes training swing where workers agree. Others give it at once.
    const double late = span * span / ((1 + span) * (1 + span));
    const double at_once = options.automatic() ? 0 : late;
    arrays.step = step(rate * (1 + trend * at_once), 1 / (1 + span),
                       rate * trend * (1 - late) * span, rate * trend * kTrendReach);
  } else {
    const double momentum = options.outer_momentum();
    arrays.step = step(rate * (1 + momentum), momentum, rate * momentum);
  }
  return arrays;
}

}  // namespace thresher
