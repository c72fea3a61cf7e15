#include "worker/options/compression.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/job/limits.h"
#include "common/wire/codec.h"
#include "common/wire/elias_fano.h"
#include "worker/methods/trim.h"

namespace thresher {
namespace {

struct Format {
  double most_compression;
  uint32_t grain;
  WireType wire;
};

// The best for the bytes, by the sweep in docs/results/quality.md. Where one of kDense fits, it is
// better.
constexpr std::array kSparse = {
    Format{50, 4, WireType::kInt4},
    Format{INFINITY, 4, WireType::kInt2},
};
constexpr std::array kDense = {WireType::kBFloat16, WireType::kInt8, WireType::kInt4};

// Bounds for headers, with ZeroMQ's framing. Each message up also has the job's names.
constexpr uint64_t kHeaderBytes = 56;
constexpr uint64_t kReportBytes = 280;
constexpr uint64_t kReplicaStatusBytes = 20;
constexpr uint64_t kPacingBytes = 48;
constexpr uint64_t kEarlySelectionBytes =
    8;  // Half of them, since only every other message has one.
constexpr uint64_t kRosterBytes = 12;
// Names count as at least this long, so that a new name or run does not change the density.
constexpr size_t kUsualNameBytes = 64;

uint64_t IndexBytes(uint64_t count, uint64_t size) {
  return EliasFanoLayout(std::min(count, size), {0, size}).size_bytes();
}

struct Bytes {
  uint64_t payloads = 0;
  uint64_t headers = 0;
};

// The most that a worker sends and receives in a step of `trim`, once it has joined and warmed up.
// The job's name and run together have `name_bytes`.
Bytes MostBytes(const JobShape& shape, size_t name_bytes) {
  const uint64_t shards = shape.num_shards();
  const uint64_t k = shape.TargetCount(UINT64_MAX);
  const uint64_t values = SizeOf(shape.wire(), k * shape.grain());
  // At each shard a block may be part full, and a code may end within a byte.
  Bytes bytes = {2 * values, 2 * shards * BlockBytes(shape.wire())};
  uint64_t pairs_of_messages = shards + values / (kChunkBytes / 2);
  if (!shape.dense()) {
    const trim::Quota quota(shape, k);
    const uint64_t picks = std::min(quota.sent, shape.num_grains());
    bytes.payloads += IndexBytes(picks, shape.num_grains()) + IndexBytes(k, shape.num_grains()) +
                      BytesForBits(picks * (16 - quota.key_shift));
    bytes.headers += kReportBytes;
    pairs_of_messages += shards;
  }
  bytes.headers += pairs_of_messages * (2 * kHeaderBytes + std::max(name_bytes, kUsualNameBytes));
  return bytes;
}

// A spec with nothing in it that does not bear on the bytes. Tensors that are a whole number of
// grains are joined, since a shape takes a pass over them.
wire::JobSpec Outline(const wire::JobSpec& spec) {
  wire::JobSpec outline;
  // The fewer the workers, the more each picks.
  outline.set_world_size(spec.has_elasticity() ? std::max(2U, spec.elasticity().min_workers())
                                               : spec.world_size());
  if (spec.replication().own_pace()) outline.set_world_size(1);  // One may do nearly all the work.
  *outline.mutable_servers() = spec.servers();
  wire::Tensor& joined = *outline.add_tensors();
  for (const wire::Tensor& tensor : spec.tensors()) {
    wire::Tensor& entry = tensor.size() % kMaxGrain == 0 ? joined : *outline.add_tensors();
    entry.set_size(entry.size() + tensor.size());
  }
  return outline;
}

}  // namespace

bool MeetCompression(wire::JobSpec& spec, size_t name_bytes) {
  // An exchange has the bytes of all the steps until the next.
  const double compression = spec.compression() / std::max(1U, spec.replication().every());
  if (spec.has_replication())
    name_bytes = std::max(name_bytes, kUsualNameBytes) + kReplicaStatusBytes + kEarlySelectionBytes;
  if (spec.has_elasticity()) name_bytes = std::max(name_bytes, kUsualNameBytes) + kRosterBytes;
  if (spec.replication().own_pace()) name_bytes += kPacingBytes;
  wire::JobSpec trial = Outline(spec);
  const auto fits = [&](double density, bool with_headers) {
    trial.set_density(density);
    const JobShape shape("", trial);
    const Bytes bytes = MostBytes(shape, name_bytes);
    return static_cast<double>(bytes.payloads + (with_headers ? bytes.headers : 0)) <=
           kDenseBytesPerValue * static_cast<double>(shape.num_values()) / compression;
  };
  const auto highest_density = [&](bool with_headers) {
    double low = 0x1p-40;
    double high = 1;
    // Geometrically, and with exactly specified operations, so that all machines agree.
    for (int i = 0; i < 16; ++i) {
      const double middle = std::sqrt(low * high);
      (fits(middle, with_headers) ? low : high) = middle;
    }
    return low;
  };
  for (const WireType wire : kDense) {
    trial.set_wire(ToWire(wire));
    if (!fits(1, /*with_headers=*/true)) continue;
    spec.set_density(1);
    spec.set_wire(trial.wire());
    return true;
  }
  const Format& format = *std::ranges::find_if(
      kSparse, [&](const Format& each) { return compression <= each.most_compression; });
  for (wire::JobSpec* each : {&trial, &spec}) {
    each->set_grain(format.grain);
    each->set_wire(ToWire(format.wire));
  }
  const double density = highest_density(/*with_headers=*/true);
  const double bare_density = highest_density(/*with_headers=*/false);
  const bool met = fits(density, /*with_headers=*/true) && density >= bare_density / 10;
  spec.set_density(met ? density : bare_density);
  return met;
}

void SetSteeredFormat(ClientOptions& options) {
  options.compression = 0;
  options.density = kHighestSteeredDensity;
  options.grain = static_cast<int>(kSparse.back().grain);
  options.wire = kSparse.back().wire;
}

wire::JobSpec SpecFor(uint64_t num_values, uint32_t world_size, uint32_t num_shards,
                      double compression) {
  wire::JobSpec spec;
  spec.set_world_size(world_size);
  for (uint32_t shard = 0; shard < num_shards; ++shard) spec.add_servers();
  spec.add_tensors()->set_size(num_values);
  spec.set_compression(compression);
  MeetCompression(spec, 0);
  return spec;
}

}  // namespace thresher
