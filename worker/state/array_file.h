// The layout of every state file: a header and arrays of floats, with a version and a checksum.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/state.pb.h"
#include "thresher/state.h"

namespace thresher {

struct FileKind {
  std::array<char, 8> magic;
  uint32_t version;  // That is written. Each one only adds to the last, so all can be read.
  const char* name;  // As in "it is not a ... file".
};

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
