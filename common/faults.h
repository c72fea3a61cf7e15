// Gives errors their cause, and carries it between processes.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "proto/wire.pb.h"
#include "thresher/errors.h"

namespace thresher {

// Returns `error` with `fault` attached, for CauseOf to find. OK stays OK.
absl::Status Blame(absl::Status error, const Fault& fault);
absl::Status BlameRank(absl::Status error, Cause cause, uint32_t rank);

// Blames an InvalidArgument error on `rank`, as a breach of the protocol. Others stay as they are.
absl::Status BlameSender(absl::Status error, size_t rank);

// What Blame has attached. Without that, CauseOf goes by the status code.
std::optional<Fault> AttachedFault(const absl::Status& error);

wire::Fault ToWire(const Fault& fault);
// A number that stands for no cause becomes kUnknown.
Fault FromWire(const wire::Fault& fault);

}  // namespace thresher
