// A message between a worker and a shard, apart from how it travels.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "proto/wire.pb.h"

namespace thresher {

inline constexpr uint32_t kProtocolVersion = 1;

// Immutable bytes, shared between copies: a reply to n workers exists once, and a message is kept
// for resending while the transport is still sending it. Aligned for any value type.
class Payload {
 public:
  Payload() = default;
  explicit Payload(std::vector<uint8_t> bytes)
      : bytes_(std::make_shared<const std::vector<uint8_t>>(std::move(bytes))) {}

  std::span<const uint8_t> bytes() const { return bytes_ ? *bytes_ : std::span<const uint8_t>(); }
  size_t size() const { return bytes().size(); }

  // The same bytes. `companion` lives for as long as any copy of the result does.
  Payload Holding(std::shared_ptr<const void> companion) const;

 private:
  std::shared_ptr<const std::vector<uint8_t>> bytes_;
};

struct Message {
  Message() { header.set_version(kProtocolVersion); }

  void SetPayload(Payload bytes) {
    payload = std::move(bytes);
    header.set_payload_bytes(payload.size());
  }

  wire::Header header;
  Payload payload;
};

Message MakeRefusal(const absl::Status& error);
absl::Status RefusalError(const wire::Refusal& refusal);

// `text` cut to kMaxReasonBytes, with '?' for each byte that is not printable ASCII.
std::string CleanReason(absl::string_view text);

// Cuts each list of ranks to kMaxListedRanks.
void Abridge(wire::Waiting& waiting);

// Each group of ranks with its state, or "" if there are none.
std::string DescribeAwaited(const wire::Waiting& waiting);

Payload Serialise(const google::protobuf::MessageLite& message);
bool Parse(const Payload& payload, google::protobuf::MessageLite& message);

}  // namespace thresher
