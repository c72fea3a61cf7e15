#include "worker/io/asides.h"

#include <algorithm>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/status.h"

namespace thresher {
namespace {

absl::Status BadResult(uint32_t shard, absl::string_view flaw) {
  return Blame(absl::InternalError(absl::StrFormat("the result of shard %d %s", shard, flaw)),
               {.cause = Cause::kProtocol, .shard = static_cast<int>(shard)});
}

struct Place {
  uint32_t rank;
  uint32_t world_size;
};

Place PlaceOf(Driver& driver) {
  return driver.With([](Worker& worker) {
    return Place{worker.place().rank, worker.place().shape.world_size()};
  });
}

// Deals the bytes to the shards, at most `part_bytes` to each in a round. The source of a copy
// gets nothing back, and so sends the next part while the others receive this one.
absl::Status Stream(Driver& driver, wire::Aside aside, uint64_t part_bytes,
                    const ByteStream& bytes) {
  const Config& config = driver.worker().config();
  const uint32_t shards = config.shape.num_shards();
  const bool mean = aside.purpose() == wire::Aside::PURPOSE_MEAN;
  const bool gives = mean ? !aside.abstains() : aside.source() == PlaceOf(driver).rank;
  const uint64_t unit = mean ? SizeOf(static_cast<DType>(aside.dtype())) : 1;
  for (uint64_t begin = 0; begin < bytes.size_bytes; begin += shards * part_bytes) {
    const uint64_t units = std::min(shards * part_bytes, bytes.size_bytes - begin) / unit;
    std::vector<Message> messages(shards);
    std::vector<Range> parts;
    for (uint32_t shard = 0; shard < shards; ++shard) {
      const auto [first, last] = EvenPart(units, shards, shard);
      const Range part = parts.emplace_back(Range{begin + first * unit, begin + last * unit});
      aside.set_size_bytes(part.size());
      *messages[shard].header.mutable_aside() = aside;
      std::vector<uint8_t> payload(gives ? part.size() : 0);
      if (gives) {
        THRESHER_RETURN_IF_ERROR(
            bytes.read(part.begin, std::as_writable_bytes(std::span(payload))));
      }
      messages[shard].SetPayload(Payload(std::move(payload)));
    }
    THRESHER_ASSIGN_OR_RETURN(const auto results, driver.ExchangeAsides(std::move(messages)));
    for (uint32_t shard = 0; shard < shards && (mean || !gives); ++shard) {
      const Payload& payload = results[shard].payload;
      if (payload.size() != parts[shard].size()) return BadResult(shard, "has the wrong size");
      THRESHER_RETURN_IF_ERROR(bytes.write(parts[shard].begin, std::as_bytes(payload.bytes())));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<wire::Standing> Meet(Driver& driver, const wire::Standing& own) {
  const JobShape& shape = driver.worker().config().shape;
  const uint32_t world_size = PlaceOf(driver).world_size;
  std::vector<Message> messages(shape.num_shards());
  for (Message& message : messages) *message.header.mutable_aside()->mutable_standing() = own;
  THRESHER_ASSIGN_OR_RETURN(const auto results, driver.ExchangeAsides(std::move(messages)));
  const wire::Result& result = results[shape.lead_shard()].header.result();
  if (!result.has_standing() || result.standing().first() >= world_size) {
    return BadResult(shape.lead_shard(), "does not say how the ranks stand");
  }
  return result.standing();
}

absl::Status CopyFrom(Driver& driver, uint32_t source, const ByteStream& bytes) {
  wire::Aside aside;
  aside.set_purpose(wire::Aside::PURPOSE_COPY);
  aside.set_source(source);
  return Stream(driver, aside, kAsideBytes, bytes);
}

absl::Status AverageStream(Driver& driver, DType dtype, bool abstains, const ByteStream& bytes) {
  wire::Aside aside;
  aside.set_purpose(wire::Aside::PURPOSE_MEAN);
  aside.set_dtype(static_cast<uint32_t>(dtype));
  aside.set_abstains(abstains);
  // A shard holds a part from every rank.
  const uint64_t part_words = kAsideBytes / sizeof(float) / PlaceOf(driver).world_size;
  return Stream(driver, aside, part_words * sizeof(float), bytes);
}

ByteStream InPlace(std::span<std::byte> bytes) {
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

}  // namespace thresher
