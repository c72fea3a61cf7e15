// A message between a worker and a shard, apart from how it travels.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "common/wire/payload.h"
#include "proto/wire.pb.h"

namespace thresher {

// Processes of different versions refuse each other. Raise it whenever a message changes.
inline constexpr uint32_t kProtocolVersion = 2;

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

// What those who still need `rank` are told once it has said `bye`.
absl::Status DepartureError(uint32_t rank, const wire::Bye& bye);

// `text` cut to kMaxReasonBytes, with '?' for whatever is not a visible UTF-8 character.
std::string CleanReason(absl::string_view text);

// Cuts each list of ranks to kMaxListedRanks.
void Abridge(wire::Waiting& waiting);

// The awaited ranks in words, as in "ranks 1, 2 (not joined)", or "" if there are none.
std::string DescribeAwaited(const wire::Waiting& waiting);

Payload Serialise(const google::protobuf::MessageLite& message);
bool Parse(const Payload& payload, google::protobuf::MessageLite& message);

}  // namespace thresher
