// The layout of every state file: a header and arrays of floats, with a version and a checksum.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/state.pb.h"
#include "thresher/state.h"
#include "worker/state/checked_file.h"

namespace thresher {

absl::Status WriteArrayFile(const std::string& path, const FileKind& kind,
                            const google::protobuf::MessageLite& header,
                            std::span<const std::span<const float>> arrays);

// Fills in `header`, and then asks for the arrays' sizes.
absl::StatusOr<std::vector<std::vector<float>>> ReadArrayFile(
    const std::string& path, const FileKind& kind, google::protobuf::MessageLite& header,
    absl::FunctionRef<std::vector<uint64_t>()> sizes);

// All but the tensors.
wire::StateHeader HeaderOfProgress(const ClientState& state);
ClientState ProgressIn(const wire::StateHeader& header);

}  // namespace thresher
