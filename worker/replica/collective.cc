#include "worker/replica/collective.h"

#include <algorithm>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"

namespace thresher {
namespace {

constexpr auto kCompare = wire::Collective::PURPOSE_COMPARE;
constexpr auto kCopy = wire::Collective::PURPOSE_COPY;
constexpr auto kMean = wire::Collective::PURPOSE_MEAN;

// Each round waits for a round trip. Where that may matter, rounds are sized to last two seconds.
uint64_t WishedBytes(uint64_t round_bytes, absl::Duration time) {
  if (time < absl::Milliseconds(100)) return round_bytes;
  return static_cast<uint64_t>(2 * static_cast<double>(round_bytes) / absl::ToDoubleSeconds(time));
}

absl::Status BadResult(size_t shard, absl::string_view flaw) {
  return Blame(absl::InternalError(absl::StrFormat("the result of shard %d %s", shard, flaw)),
               {.cause = Cause::kProtocol, .shard = static_cast<int>(shard)});
}

}  // namespace

ByteStream ByteStream::InPlace(std::span<std::byte> bytes) {
  const auto read = [bytes](uint64_t offset, std::span<std::byte> out) {
    std::ranges::copy(bytes.subspan(offset, out.size()), out.begin());
    return absl::OkStatus();
  };
  const auto write = [bytes](uint64_t offset, std::span<const std::byte> part) {
    std::ranges::copy(part, bytes.subspan(offset).begin());
    return absl::OkStatus();
  };
  return {bytes.size(), read, write};
}

Collective Collective::Compare(const wire::ReplicaStatus& own) {
  Collective made(kCompare, {});
  *made.header_.mutable_replica_status() = own;
  return made;
}

Collective Collective::Copy(uint32_t source, ByteStream bytes) {
  Collective made(kCopy, std::move(bytes));
  made.header_.set_source(source);
  return made;
}

Collective Collective::Mean(DType dtype, bool abstains, ByteStream bytes, float samples,
                            float skipped) {
  Collective made(kMean, std::move(bytes));
  made.header_.set_dtype(static_cast<uint32_t>(dtype));
  made.header_.set_abstains(abstains);
  made.header_.set_samples(samples);
  made.header_.set_skipped(skipped);
  return made;
}

absl::StatusOr<bool> Collective::Advance(Worker& worker, absl::Time now) {
  const bool in_round = !parts_.empty();
  if (in_round && worker.waiting()) return false;
  if (in_round) THRESHER_RETURN_IF_ERROR(TakeResults(worker, now));
  if (done_bytes_ == bytes_.size_bytes && (in_round || !is(kCompare))) return true;
  THRESHER_RETURN_IF_ERROR(StartRound(worker, now));
  return false;
}

// The source of a copy gets nothing back, and so sends the next part while the others receive this.
absl::Status Collective::StartRound(Worker& worker, absl::Time now) {
  const Config& place = worker.place();
  const uint32_t shards = place.shape.num_shards();
  gives_ = is(kMean) ? !header_.abstains() : is(kCopy) && header_.source() == place.rank;
  const uint64_t unit = is(kMean) ? SizeOf(static_cast<DType>(header_.dtype())) : 1;
  // For a mean, a shard holds a part from every rank.
  const uint64_t givers = is(kMean) ? place.shape.world_size() : 1;
  const uint64_t part_bytes = round_bytes_ / sizeof(float) / givers * sizeof(float);
  header_.set_next_bytes(std::min(wished_bytes_, kMaxCollectiveBytes * givers / shards));
  round_began_ = now;
  const uint64_t units = std::min(shards * part_bytes, bytes_.size_bytes - done_bytes_) / unit;
  std::vector<Message> messages(shards);
  for (uint32_t shard = 0; shard < shards; ++shard) {
    const auto [first, last] = EvenPart(units, shards, shard);
    const Range part =
        parts_.emplace_back(Range{done_bytes_ + first * unit, done_bytes_ + last * unit});
    header_.set_size_bytes(part.size());
    *messages[shard].header.mutable_collective() = header_;
    if (!gives_) continue;
    std::vector<uint8_t> payload(part.size());
    THRESHER_RETURN_IF_ERROR(bytes_.read(part.begin, std::as_writable_bytes(std::span(payload))));
    messages[shard].SetPayload(Payload(std::move(payload)));
  }
  return worker.StartCollective(std::move(messages), now);
}

absl::Status Collective::TakeResults(Worker& worker, absl::Time now) {
  const std::vector<Range> parts = std::exchange(parts_, {});
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Message> results, worker.FinishCollective());
  done_bytes_ = parts.back().end;
  wished_bytes_ = WishedBytes(round_bytes_, now - round_began_);
  round_bytes_ = UINT64_MAX;
  for (const Message& each : results) {
    round_bytes_ = std::clamp(each.header.result().next_bytes(), kCollectiveBytes, round_bytes_);
  }
  if (is(kCompare)) {
    const JobShape& shape = worker.place().shape;
    const wire::Result& result = results[shape.lead_shard()].header.result();
    joint_status_ = result.replica_status();
    if (result.has_replica_status() && joint_status_.first() < shape.world_size()) {
      return absl::OkStatus();
    }
    return BadResult(shape.lead_shard(), "does not say how the ranks stand");
  }
  if (is(kCopy) && gives_) return absl::OkStatus();
  for (size_t shard = 0; shard < parts.size(); ++shard) {
    const Payload& payload = results[shard].payload;
    if (payload.size() != parts[shard].size()) return BadResult(shard, "has the wrong size");
    THRESHER_RETURN_IF_ERROR(bytes_.write(parts[shard].begin, std::as_bytes(payload.bytes())));
  }
  return absl::OkStatus();
}

}  // namespace thresher
